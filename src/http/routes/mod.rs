//! Builds the routers of the API and of the probe listener, and answers the probes and `/metrics`.

mod cross_site;
mod lookup;
mod module_list;
mod plugins;
mod query;
mod status_page;

use std::sync::{Arc, atomic::Ordering};

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header},
    middleware::map_request,
    response::{IntoResponse, Response},
    routing::get,
};
use larder_fetcher::Code;

use crate::http::{AppState, api_types::Problem, blocking::run_blocking};

pub(crate) fn api(state: Arc<AppState>) -> Router {
    let routes = Router::new()
        .route("/v1/lookup", get(lookup::lookup))
        .route("/v1/module", get(lookup::module_by_url))
        .route("/v1/modules", get(module_list::list))
        .route("/v1/modules/{digest}", get(lookup::module_by_digest))
        .route("/", get(status_page::status_page))
        .merge(plugins::routes());
    with_probes(routes, state).layer(map_request(cross_site::refuse))
}

pub(crate) fn probes(state: Arc<AppState>) -> Router {
    with_probes(Router::new(), state)
}

fn with_probes(routes: Router<Arc<AppState>>, state: Arc<AppState>) -> Router {
    routes
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .fallback(async || Problem::new(Code::NotFound, "there is no such route on this listener"))
        .method_not_allowed_fallback(async || {
            Problem::with_status(
                StatusCode::METHOD_NOT_ALLOWED,
                Code::InvalidRequest,
                "use GET or HEAD, or POST for refresh, rollback and promote",
            )
        })
        .with_state(state)
}

async fn readiness(State(state): State<Arc<AppState>>) -> Result<&'static str, Problem> {
    if state.is_stopping.load(Ordering::Relaxed) {
        return Err(Problem::new(Code::Unavailable, "the sidecar is shutting down"));
    }
    state
        .unready_reason()
        .map_or(Ok("ready\n"), |reason| Err(Problem::new(Code::Unavailable, reason)))
}

async fn metrics(State(state): State<Arc<AppState>>) -> Result<Response, Problem> {
    // Concurrent scrapes wait here, so that they take only one of the blocking threads.
    static SCRAPE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let lock = SCRAPE.lock().await;
    let text = run_blocking(move || {
        let _lock = lock;
        state.metrics.render(&state)
    })
    .await?;
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    )
        .into_response())
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, [(header::CONTENT_TYPE, "application/problem+json")], Json(self)).into_response()
    }
}
