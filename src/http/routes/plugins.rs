//! `/v1/plugins` and `/v1/status`.

use std::{fmt::Display, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, RawQuery, State, rejection::PathRejection},
    http::StatusCode,
    routing::{get, post},
};
use larder_fetcher::Code;

use super::{Sidecar, routes::Shared};
use crate::{
    plugins::{Overview, Release, Status},
    wire::Problem,
};

type Name = Result<Path<String>, PathRejection>;

pub(super) fn routes() -> Router<Arc<Sidecar>> {
    Router::new()
        .route("/v1/status", get(async |State(sidecar): Shared| Json(overview(&sidecar))))
        .route("/v1/plugins", get(async |State(sidecar): Shared| Json(overview(&sidecar).plugins)))
        .route(
            "/v1/plugins/{name}",
            get(async |State(sidecar): Shared, name: Name| find(&sidecar, &name)),
        )
        .route("/v1/plugins/{name}/refresh", post(refresh))
        .route("/v1/plugins/{name}/rollback", post(roll_back))
        .route("/v1/plugins/{name}/promote", post(promote))
        .route("/v1/plugins/{name}/history", get(history))
}

pub(super) fn overview(sidecar: &Sidecar) -> Overview {
    let (reloaded, (mut plugins, removed)) =
        (sidecar.reloaded.lock().clone(), sidecar.plugins.statuses());
    plugins.iter_mut().for_each(|status| status.config_error.clone_from(&reloaded.error));
    Overview {
        ready: sidecar.plugins.is_ready(),
        config_error: reloaded.error,
        restart_needed: reloaded.restart_needed,
        plugins,
        removed,
        undeclared: sidecar.plugins.undeclared(),
        upstream: sidecar.relay.as_ref().map(|relay| relay.status()),
    }
}

async fn refresh(
    State(sidecar): Shared,
    name: Name,
    RawQuery(query): RawQuery,
) -> Result<Json<Status>, Problem> {
    let force = match query.as_deref().unwrap_or_default() {
        "" | "force=false" => false,
        "force" | "force=true" => true,
        _ => return Err(Problem::new(Code::InvalidRequest, "the only parameter is force=true")),
    };
    let plugin = find(&sidecar, &name)?;
    let _place = sidecar.refreshes.try_acquire().map_err(|_| {
        Problem::new(Code::Unavailable, "too many refreshes are waiting; try again later")
    })?;
    sidecar.plugins.refresh(&plugin.name, force).await;
    find(&sidecar, &name)
}

async fn roll_back(
    State(sidecar): Shared,
    name: Name,
    RawQuery(query): RawQuery,
) -> Result<Json<Status>, Problem> {
    let invalid = |problem: &dyn Display| Problem::new(Code::InvalidRequest, problem);
    let query = query.unwrap_or_default();
    // A parameter that is misspelt or empty must not become a rollback by one version.
    let to = match &url::form_urlencoded::parse(query.as_bytes()).collect::<Vec<_>>()[..] {
        [] => None,
        [(name, digest)] if name == "to" => Some(digest.parse().map_err(|it| invalid(&it))?),
        _ => return Err(invalid(&"the only parameter is to=DIGEST")),
    };
    sidecar.plugins.roll_back(&find(&sidecar, &name)?.name, to).await.map_err(conflict)?;
    find(&sidecar, &name)
}

async fn promote(State(sidecar): Shared, name: Name) -> Result<Json<Status>, Problem> {
    sidecar.plugins.promote(&find(&sidecar, &name)?.name).await.map_err(conflict)?;
    find(&sidecar, &name)
}

async fn history(State(sidecar): Shared, name: Name) -> Result<Json<Vec<Release>>, Problem> {
    Ok(Json(find(&sidecar, &name)?.releases.to_vec()))
}

fn conflict(detail: String) -> Problem {
    Problem::with_status(StatusCode::CONFLICT, Code::InvalidRequest, detail)
}

fn find(sidecar: &Sidecar, name: &Name) -> Result<Json<Status>, Problem> {
    let status = name.as_ref().ok().and_then(|Path(name)| sidecar.plugins.status(name));
    let status = status.ok_or_else(|| {
        Problem::new(
            Code::NotFound,
            "no plugin of that name is declared; `larder status` lists them",
        )
    })?;
    Ok(Json(Status { config_error: sidecar.reloaded.lock().error.clone(), ..status }))
}
