//! The routes that find one module, by its URL or by its digest.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, RawQuery, State, rejection::PathRejection},
    http::HeaderMap,
    response::Response,
};
use larder_cache::Digest;
use larder_fetcher::{Answer, Code, Source};

use super::query;
use crate::http::{
    AppState,
    api_types::{Lookup, Problem},
    module_bytes,
};

/// `/v1/lookup` describes the module at a URL.
pub(super) async fn lookup(
    State(state): State<Arc<AppState>>,
    RawQuery(query): RawQuery,
) -> Result<Json<Lookup>, Problem> {
    let (source, answer) = fetch(&state, query.as_deref()).await?;
    Ok(Json(Lookup::new(&source, &answer)))
}

/// `/v1/module` sends the bytes of the module at a URL.
pub(super) async fn module_by_url(
    State(state): State<Arc<AppState>>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let (_, answer) = fetch(&state, query.as_deref()).await?;
    module_bytes::respond(
        state.fetcher.store(),
        (answer.module.digest, answer.module.size),
        &headers,
        "no-cache",
    )
    .await
}

/// `/v1/modules/{digest}` sends the bytes of a cached module.
pub(super) async fn module_by_digest(
    State(state): State<Arc<AppState>>,
    digest: Result<Path<Digest>, PathRejection>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let Path(digest) = digest.map_err(|_| {
        Problem::new(Code::InvalidRequest, "a module is named as sha256: and 64 hex digits")
    })?;
    let module = state.fetcher.module(digest).await?;
    module_bytes::respond(
        state.fetcher.store(),
        (digest, module.size),
        &headers,
        "max-age=31536000, immutable",
    )
    .await
}

/// Fetches the module that the query names, and counts and logs the outcome.
async fn fetch(state: &AppState, query: Option<&str>) -> Result<(Source, Answer), Problem> {
    let result = async {
        let request = query::parse(query.unwrap_or_default())?;
        match state.fetcher.fetch(&request).await {
            Ok(answer) => Ok((request.source, answer)),
            Err(error) => Err(Problem::from(error).with_url(request.source)),
        }
    };
    let result = result.await;
    state.metrics.on_lookup(result.as_ref().ok().map(|(_, answer)| answer.outcome));
    match &result {
        Ok((source, answer)) => tracing::debug!(url = %source, outcome = %answer.outcome, "lookup"),
        Err(problem) => tracing::debug!(url = problem.url, code = problem.code, "lookup failed"),
    }
    result
}
