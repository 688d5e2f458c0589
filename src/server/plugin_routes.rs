//! `/v1/plugins` and `/v1/status`.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, RawQuery, State, rejection::PathRejection},
    http::StatusCode,
    routing::{get, post},
};
use larder_fetcher::Code;

use super::{Sidecar, routes::Shared};
use crate::{
    plugins::{Overview, Status},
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
        upstream: sidecar.relay.as_ref().map(|relay| relay.status()),
    }
}

async fn refresh(
    State(sidecar): Shared,
    name: Name,
    RawQuery(query): RawQuery,
) -> Result<Json<Status>, Problem> {
    let forgives = match query.as_deref().unwrap_or_default() {
        "" | "force=false" => false,
        "force" | "force=true" => true,
        _ => return Err(Problem::new(Code::InvalidRequest, "the only parameter is force=true")),
    };
    let plugin = find(&sidecar, &name)?;
    let _place = sidecar.refreshes.try_acquire().map_err(|_| {
        Problem::new(Code::Unavailable, "too many refreshes are waiting; try again later")
    })?;
    sidecar.plugins.refresh(&plugin.name, forgives).await;
    find(&sidecar, &name)
}

async fn roll_back(State(sidecar): Shared, name: Name) -> Result<Json<Status>, Problem> {
    // The driver decides, since the status may be a moment behind Envoy's files.
    let is_done = sidecar.plugins.roll_back(&find(&sidecar, &name)?.name).await;
    let status = find(&sidecar, &name)?;
    let obstacle = if is_done {
        return Ok(status);
    } else if status.previous.is_none() {
        "there is no previous version to go back to"
    } else {
        "the previous version has gone from the cache, and has not been pulled again yet"
    };
    let detail = format!("{obstacle}; change the url, or use denyDigests");
    Err(Problem::with_status(StatusCode::CONFLICT, Code::InvalidRequest, detail))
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
