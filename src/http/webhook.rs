//! The admission webhook, which the API server calls before it stores a resource.

use std::{path::PathBuf, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::to_bytes,
    extract::{Request, State},
    http::{Method, StatusCode},
};
use larder_cache::Digest;
use larder_controller::Controller;
use larder_credentials::{SecretValue, Secrets};
use larder_fetcher::Code;
use serde_json::Value;
use tokio::{sync::Semaphore, time::timeout};

use super::{AppState, Certificate, api_types::Problem};
use crate::config::WebhookConfig;

pub(crate) struct Webhook {
    controller: Arc<Controller>,
    pub(crate) certificate: Arc<Certificate>,
    token_file: Option<PathBuf>,
    /// Each body that is being read takes a permit, which bounds their memory.
    bodies: Semaphore,
}

impl Webhook {
    /// This blocks.
    pub(crate) fn new(
        config: WebhookConfig,
        controller: Arc<Controller>,
        secrets: &Secrets,
    ) -> Result<Self, larder_credentials::Error> {
        let certificate = Certificate::open(config.certificate, secrets)?;
        Ok(Self {
            controller,
            certificate,
            token_file: config.token_file,
            bodies: Semaphore::new(MAX_BODIES),
        })
    }

    /// The API server proves nothing about itself by default. So a secret in the path keeps others
    /// from having a plugin run with a namespace's login.
    async fn is_own_path(&self, path: &str) -> Result<bool, Problem> {
        let Some(file) = self.token_file.clone() else { return Ok(path == "/validate") };
        let Some(offered) = path.strip_prefix("/validate/") else { return Ok(false) };
        let token = SecretValue::read(file).await.ok();
        let token = token.as_ref().and_then(|token| str::from_utf8(token.expose()).ok());
        match token
            .map(|token| token.trim_start_matches('\u{feff}').trim())
            .filter(|it| it.len() >= MIN_TOKEN)
        {
            // Hashes are compared, so that the time taken says nothing about the token.
            Some(token) => Ok(Digest::of(token) == Digest::of(offered)),
            None => {
                let problem =
                    "controller.webhook.tokenFile cannot be read, or has fewer than 16 characters";
                Err(Problem::new(Code::Unavailable, problem))
            }
        }
    }
}

pub(crate) fn router(webhook: Arc<Webhook>, state: Arc<AppState>) -> Router {
    Router::new().fallback(validate).with_state((webhook, state))
}

async fn validate(
    State((webhook, state)): State<(Arc<Webhook>, Arc<AppState>)>,
    request: Request,
) -> Result<Json<Value>, Problem> {
    let (request, body) = request.into_parts();
    if request.method != Method::POST || !webhook.is_own_path(request.uri.path()).await? {
        let detail = "the webhook takes POST /validate, followed by its token if it has one";
        return Err(Problem::with_status(StatusCode::UNAUTHORIZED, Code::AccessDenied, detail));
    }
    let (started, time_limit) = (tokio::time::Instant::now(), time_limit(request.uri.query()));
    let invalid = |detail: &str| Problem::new(Code::InvalidRequest, detail);
    let read = async {
        let _permit = webhook.bodies.acquire().await;
        let body = to_bytes(body, MAX_BODY)
            .await
            .map_err(|_| invalid("the body is cut short, or over 7 MiB"))?;
        let parsed = tokio::task::spawn_blocking(move || serde_json::from_slice(&body).ok()).await;
        parsed.ok().flatten().ok_or_else(|| invalid("the body is no AdmissionReview"))
    };
    let review =
        timeout(time_limit, read).await.map_err(|_| invalid("the body came too slowly"))??;
    let outcome =
        webhook.controller.review(review, time_limit.saturating_sub(started.elapsed())).await;
    state.metrics.on_review(outcome.result());
    Ok(Json(outcome.to_json()))
}

/// The API server names its timeout in the query, rounded up to a second. The answer must be back
/// before then.
fn time_limit(query: Option<&str>) -> Duration {
    let named = query.unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("timeout="));
    let named = named.and_then(|text| humantime::parse_duration(text).ok());
    named.unwrap_or(DEFAULT_TIMEOUT).min(MAX_TIMEOUT).mul_f64(0.7)
}

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TIMEOUT: Duration = Duration::from_secs(30);
/// A review holds two objects, each of at most 3 MiB.
const MAX_BODY: usize = 7 << 20;
const MAX_BODIES: usize = 4;
const MIN_TOKEN: usize = 16;
