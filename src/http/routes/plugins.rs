//! Serves `/v1/status` and the routes under `/v1/plugins`.

use std::{fmt::Display, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, RawQuery, State, rejection::PathRejection},
    http::StatusCode,
    routing::{get, post},
};
use larder_fetcher::Code;
use larder_plugins::{Plugins, Release, Status};

use crate::http::{AppState, api_types::Problem};

type PluginName = Result<Path<String>, PathRejection>;

pub(super) fn routes() -> Router<Arc<AppState>> {
    Router::new()
        .route("/v1/status", get(async |State(state): State<Arc<AppState>>| Json(state.overview())))
        .route(
            "/v1/plugins",
            get(async |State(state): State<Arc<AppState>>| Json(state.overview().plugins)),
        )
        .route(
            "/v1/plugins/{name}",
            get(async |State(state): State<Arc<AppState>>, name: PluginName| {
                status_of(&state, &name)
            }),
        )
        .route("/v1/plugins/{name}/refresh", post(refresh))
        .route("/v1/plugins/{name}/rollback", post(roll_back))
        .route("/v1/plugins/{name}/promote", post(promote))
        .route("/v1/plugins/{name}/history", get(history))
}

async fn refresh(
    State(state): State<Arc<AppState>>,
    name: PluginName,
    RawQuery(query): RawQuery,
) -> Result<Json<Status>, Problem> {
    let force = match query.as_deref().unwrap_or_default() {
        "" | "force=false" => false,
        "force" | "force=true" => true,
        _ => return Err(Problem::new(Code::InvalidRequest, "the only parameter is force=true")),
    };
    let (plugins, key) = find(&state, &name)?;
    let _permit = state.refresh_permits.try_acquire().map_err(|_| {
        Problem::new(Code::Unavailable, "too many refreshes are waiting; try again later")
    })?;
    plugins.refresh(&key, force).await;
    status_of(&state, &name)
}

async fn roll_back(
    State(state): State<Arc<AppState>>,
    name: PluginName,
    RawQuery(query): RawQuery,
) -> Result<Json<Status>, Problem> {
    let invalid = |problem: &dyn Display| Problem::new(Code::InvalidRequest, problem);
    let query = query.unwrap_or_default();
    // A parameter that is misspelt or empty must not become a rollback by one version.
    let to = match &url::form_urlencoded::parse(query.as_bytes()).collect::<Vec<_>>()[..] {
        [] => None,
        [(name, digest)] if name == "to" => Some(digest.parse().map_err(|error| invalid(&error))?),
        _ => return Err(invalid(&"the only parameter is to=DIGEST")),
    };
    state.plugins.roll_back(&own_plugin(&state, &name, "hold")?, to).await.map_err(conflict)?;
    status_of(&state, &name)
}

async fn promote(
    State(state): State<Arc<AppState>>,
    name: PluginName,
) -> Result<Json<Status>, Problem> {
    state.plugins.promote(&own_plugin(&state, &name, "promote")?).await.map_err(conflict)?;
    status_of(&state, &name)
}

async fn history(
    State(state): State<Arc<AppState>>,
    name: PluginName,
) -> Result<Json<Vec<Release>>, Problem> {
    Ok(Json(status_of(&state, &name)?.releases.to_vec()))
}

fn conflict(detail: String) -> Problem {
    Problem::with_status(StatusCode::CONFLICT, Code::InvalidRequest, detail)
}

/// Returns the plugins that have the named one, and its name among them. For a resource, those are
/// its namespace's.
fn find(state: &AppState, name: &PluginName) -> Result<(Arc<Plugins>, String), Problem> {
    let Path(name) = name.as_ref().map_err(|_| unknown())?;
    let own = state.plugins.status(name).map(|_| (state.plugins.clone(), name.clone()));
    own.or_else(|| state.controller.as_ref()?.find_plugin(name)).ok_or_else(unknown)
}

/// All replicas must agree on a resource's version, so only its `annotation` can change that.
fn own_plugin(state: &AppState, name: &PluginName, annotation: &str) -> Result<String, Problem> {
    match find(state, name)? {
        (plugins, name) if Arc::ptr_eq(&plugins, &state.plugins) => Ok(name),
        _ => Err(conflict(format!(
            "this is a resource; if it follows a tag, set its annotation wasm-larder/{annotation} to the \
             module's digest, and otherwise edit its url"
        ))),
    }
}

fn status_of(state: &AppState, name: &PluginName) -> Result<Json<Status>, Problem> {
    let (plugins, key) = find(state, name)?;
    let mut status = plugins.status(&key).ok_or_else(unknown)?;
    status.name = name.as_ref().map_or(key, |Path(name)| name.clone());
    status.config_error.clone_from(&state.reload_status.lock().error);
    Ok(Json(status))
}

fn unknown() -> Problem {
    Problem::new(Code::NotFound, "no plugin of that name is declared; `larder status` lists them")
}
