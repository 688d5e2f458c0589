use std::{
    fmt::Display,
    sync::{Arc, atomic::Ordering},
};

use axum::{
    Json, Router,
    extract::{Path, Request, State, rejection::PathRejection},
    http::{HeaderMap, HeaderValue, StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::get,
};
use larder_cache::Digest;
use larder_fetcher::Code;

use super::{
    Sidecar, module_bytes, module_list, page, plugin_routes,
    recent::{Question, Reply},
};
use crate::wire::Problem;

pub(super) type Shared = State<Arc<Sidecar>>;

pub(super) fn api(sidecar: Arc<Sidecar>) -> Router {
    let routes = Router::new()
        .route("/v1/lookup", get(lookup))
        .route("/v1/module", get(module_by_url))
        .route("/v1/modules", get(module_list::list))
        .route("/v1/modules/{digest}", get(module_by_digest))
        .route("/", get(page::page))
        .merge(plugin_routes::routes());
    with_probes(routes, sidecar)
}

pub(super) fn probes(sidecar: Arc<Sidecar>) -> Router {
    with_probes(Router::new(), sidecar)
}

fn with_probes(routes: Router<Arc<Sidecar>>, sidecar: Arc<Sidecar>) -> Router {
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
        .with_state(sidecar)
}

async fn lookup(State(sidecar): Shared, uri: Uri) -> Result<Response, Problem> {
    let (question, reply) = fetch(&sidecar, uri.query()).await?;
    let json = question.json(&reply).map_err(|error| Problem::new(Code::Unavailable, error))?;
    let kind = HeaderValue::from_static("application/json");
    Ok(([(header::CONTENT_TYPE, kind)], json).into_response())
}

async fn module_by_url(State(sidecar): Shared, request: Request) -> Result<Response, Problem> {
    let (request, _) = request.into_parts();
    let (_, reply) = fetch(&sidecar, request.uri.query()).await?;
    module_bytes::respond(&sidecar.bodies, &reply.answer.module, &request.headers, "no-cache").await
}

async fn module_by_digest(
    State(sidecar): Shared,
    digest: Result<Path<Digest>, PathRejection>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let Path(digest) = digest.map_err(|_| {
        Problem::new(Code::InvalidRequest, "a module is named as sha256: and 64 hex digits")
    })?;
    module_bytes::respond(
        &sidecar.bodies,
        &sidecar.fetcher.module(digest).await?,
        &headers,
        "max-age=31536000, immutable",
    )
    .await
}

async fn readiness(State(sidecar): Shared) -> Result<&'static str, Problem> {
    if sidecar.stopping.load(Ordering::Relaxed) {
        return Err(Problem::new(Code::Unavailable, "the sidecar is shutting down"));
    }
    if !sidecar.plugins.is_ready() {
        let detail =
            "a declared plugin is pending, or fails closed and has failed; see `larder status`";
        return Err(Problem::new(Code::Unavailable, detail));
    }
    Ok("ready\n")
}

async fn metrics(State(sidecar): Shared) -> Result<Response, Problem> {
    // Scrapes queue here, where they take none of the blocking threads that hits need.
    static SCRAPE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let turn = SCRAPE.lock().await;
    let text = blocking(move || {
        let _turn = turn;
        sidecar.metrics.render(
            &sidecar.fetcher,
            &sidecar.secrets,
            &plugin_routes::overview(&sidecar),
        )
    })
    .await?;
    Ok((
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        text,
    )
        .into_response())
}

async fn fetch(
    sidecar: &Sidecar,
    query: Option<&str>,
) -> Result<(Arc<Question>, Arc<Reply>), Problem> {
    let result = async {
        let question = sidecar.recent.parse(query.unwrap_or_default())?;
        match question.ask(&sidecar.fetcher).await {
            Ok(reply) => Ok((question, reply)),
            Err(error) => Err(Problem::from(error).about(question.request.source.clone())),
        }
    };
    let result = result.await;
    sidecar.metrics.looked_up(result.as_ref().ok().map(|(_, reply)| reply.answer.outcome));
    match &result {
        Ok((question, reply)) => {
            tracing::debug!(url = %question.request.source, outcome = %reply.answer.outcome, "lookup")
        }
        Err(problem) => tracing::debug!(url = problem.url, code = problem.code, "lookup failed"),
    }
    result
}

/// Reads from the cache off the runtime.
pub(super) async fn blocking<T: Send + 'static, E: Display + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Problem> {
    let failed = |error: &dyn Display| {
        Problem::new(Code::Unavailable, format_args!("reading the cache: {error}"))
    };
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| failed(&error))?
        .map_err(|error| failed(&error))
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, [(header::CONTENT_TYPE, "application/problem+json")], Json(self)).into_response()
    }
}
