//! The gate: a read-only OCI registry that serves the published version of each declared plugin,
//! and of each resource that follows a tag.
//!
//! It faces a network. So it has a router of its own, no request makes it fetch anything, and all
//! that it learns of a plugin is a `GateEntry`.

mod login;
mod refusal;
mod route;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use larder_cache::{Digest, Store};
use larder_controller::{Controller, GateResource};
use larder_credentials::{LoginHash, Secrets};
use larder_fetcher::ModuleImage;
use larder_plugins::{GateEntry, GateModule, Plugins, Supervisor};
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use self::{
    login::{GateLogin, require_one_of},
    refusal::Refusal,
    route::{Content, Route, TAG},
};
use super::{AppState, Certificate, api_types::GateStatus, metrics::Metrics, module_bytes};
use crate::config::{Address, GateConfig};

/// The values of the metric's label `result`.
pub(super) const RESULTS: [&str; 8] =
    ["manifest", "blob", "file", "other", "unauthorized", "not_found", "no_release", "invalid"];

pub(crate) struct Gate {
    address: Address,
    /// `None` lets anyone pull.
    login: Option<Arc<GateLogin>>,
    pub(crate) certificate: Option<Arc<Certificate>>,
    /// Bounds the pulls that wait before their login is accepted.
    early_pulls: Semaphore,
}

impl Gate {
    /// `address` is the one that the listener is bound to. This blocks.
    pub(crate) fn new(
        config: GateConfig,
        address: Address,
        secrets: &Secrets,
    ) -> Result<Self, larder_credentials::Error> {
        let certificate =
            config.certificate.map(|it| Certificate::open(it, secrets)).transpose()?;
        let login = config.login_secret.map(|name| Arc::new(GateLogin::new(name, secrets.clone())));
        Ok(Self { address, login, certificate, early_pulls: Semaphore::new(MAX_EARLY_PULLS) })
    }

    pub(crate) fn follow_login(&self, tasks: &Supervisor) {
        if let Some(login) = self.login.clone() {
            tasks.spawn("follows the gate's login", login.follow());
        }
    }

    /// Whether only this host can connect.
    pub(crate) fn is_local(&self) -> bool {
        self.address.is_local()
    }

    /// Why the gate can serve nobody.
    pub(super) fn problem(&self) -> Option<String> {
        let of_login = self.login.as_ref().and_then(|login| login.problem());
        of_login.or_else(|| self.certificate.as_ref()?.problem())
    }

    pub(super) fn status(&self) -> GateStatus {
        GateStatus { listen: self.address.to_string(), error: self.problem() }
    }

    /// A mesh may see a new resource or Secret before this replica does, and pulls at once. An unknown
    /// name and a wrong login wait alike, so the time does not tell which names exist.
    async fn await_resource(&self, may_pull: impl Fn() -> bool) {
        let Ok(_permit) = self.early_pulls.try_acquire() else { return };
        let deadline = Instant::now() + MAX_WATCH_LAG;
        while !may_pull() && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// A resource's own `logins` take the place of the gate's, which every tenant may know.
    fn check_login(
        &self,
        headers: &HeaderMap,
        logins: Option<&[LoginHash]>,
    ) -> Result<(), Refusal> {
        match (logins, &self.login) {
            (Some(logins), _) => require_one_of(logins, headers),
            (None, Some(login)) => login.check(headers),
            (None, None) => Ok(()),
        }
    }
}

/// All that the gate's requests can reach. It has no fetcher.
struct GateState {
    gate: Arc<Gate>,
    plugins: Arc<Plugins>,
    store: Store,
    controller: Option<Arc<Controller>>,
    metrics: Arc<Metrics>,
}

pub(crate) fn router(gate: Arc<Gate>, app: &AppState) -> Router {
    Router::new().fallback(handle).with_state(Arc::new(GateState {
        gate,
        plugins: app.plugins.clone(),
        store: app.fetcher.store().clone(),
        controller: app.controller.clone(),
        metrics: app.metrics.clone(),
    }))
}

async fn handle(State(state): State<Arc<GateState>>, request: Request) -> Response {
    let (result, mut response) = match answer(&state, &request.into_parts().0).await {
        Ok(answer) => answer,
        Err(refusal) => (refusal.result(), refusal.into_response()),
    };
    state.metrics.on_gate_request(result);
    response.headers_mut().insert(API_VERSION.clone(), HeaderValue::from_static("registry/2.0"));
    response
}

/// Returns the response, and its label for the metric.
async fn answer(state: &GateState, request: &Parts) -> Result<(&'static str, Response), Refusal> {
    let (gate, route) = (&state.gate, Route::parse(request.uri.path()));
    let name = match route {
        Ok(Route::Plugin(name, _)) => name,
        _ => "",
    };
    // The login is checked before anything is said about the name, and again after any wait.
    let look_up = || {
        let found = find(state, name);
        gate.check_login(&request.headers, found.as_ref().and_then(|it| it.logins.as_deref()))
            .map(|()| found)
    };
    if name.contains('/') && state.controller.is_some() {
        gate.await_resource(|| matches!(look_up(), Ok(Some(_)))).await;
    }
    let found = settled(look_up).await?;
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Err(Refusal::ReadOnly);
    }
    match route? {
        Route::Base => Ok(("other", Json(json!({})).into_response())),
        Route::Plugin(_, content) => {
            let GateResource { store, entry, .. } = found.ok_or(Refusal::UnknownName)?;
            serve(&store, name, &entry, content, request).await
        }
    }
}

/// A declared plugin's name has no slash, and a resource's is `namespace/name`.
fn find(state: &GateState, name: &str) -> Option<GateResource> {
    match name.contains('/') {
        true => state.controller.as_ref()?.gate_resource(name),
        false => {
            let (entry, store) = (state.plugins.gate_entry(name)?, state.store.clone());
            Some(GateResource { entry, store, logins: None })
        }
    }
}

/// Istio and Envoy Gateway never try again. So a pull that comes during a plugin's first attempt
/// waits for it, though for less than their own timeout.
async fn settled(
    look_up: impl Fn() -> Result<Option<GateResource>, Refusal>,
) -> Result<Option<GateResource>, Refusal> {
    let deadline = Instant::now() + MAX_WAIT;
    loop {
        match look_up() {
            Ok(Some(found)) if found.entry.is_pending && Instant::now() < deadline => {
                sleep(POLL_INTERVAL).await
            }
            settled => return settled,
        }
    }
}

async fn serve(
    store: &Store,
    name: &str,
    entry: &GateEntry,
    content: Content,
    request: &Parts,
) -> Result<(&'static str, Response), Refusal> {
    let current = || entry.offer.current.ok_or_else(|| Refusal::no_release(entry));
    let mut saved = entry.offer.saved.iter().copied();
    let send = async |module: GateModule| {
        let module = (module.digest, module.size);
        // No shared cache may keep a module that is denied later, or that needs a login.
        let response = module_bytes::respond(store, module, &request.headers, "private, no-cache");
        let response = response.await.map_err(|problem| {
            tracing::warn!(plugin = name, error = problem.detail, "the gate cannot read a module");
            Refusal::Unreadable
        })?;
        match response.status() {
            StatusCode::RANGE_NOT_SATISFIABLE => Err(Refusal::BadRange(module.1)),
            _ => Ok(with_digest(module.0, response)),
        }
    };
    Ok(match content {
        Content::CurrentManifest => ("manifest", manifest(current()?)),
        Content::Manifest(digest) => (
            "manifest",
            manifest(saved.find(|it| it.image == digest).ok_or(Refusal::UnknownManifest)?),
        ),
        Content::Blob(digest) if digest == Digest::of(ModuleImage::CONFIG) => {
            let headers = [(header::CONTENT_TYPE, "application/octet-stream")];
            ("other", with_digest(digest, (headers, ModuleImage::CONFIG)))
        }
        Content::Blob(digest) => {
            ("blob", send(entry.offer.find(digest).ok_or(Refusal::UnknownBlob)?).await?)
        }
        Content::File => ("file", send(current()?).await?),
        Content::Tags => {
            let is_listed =
                entry.offer.current.is_some() && route::page_has_tag(request.uri.query());
            let tags = Vec::from_iter(is_listed.then_some(TAG));
            ("other", Json(json!({"name": name, "tags": tags})).into_response())
        }
    })
}

fn manifest(module: GateModule) -> Response {
    let ModuleImage { manifest, digest, .. } = ModuleImage::new(module.digest, module.size);
    let headers = [
        (header::CONTENT_TYPE, ModuleImage::MEDIA_TYPE),
        (header::CACHE_CONTROL, "private, no-cache"),
    ];
    with_digest(digest, (headers, manifest))
}

fn with_digest(digest: Digest, response: impl IntoResponse) -> Response {
    ([(CONTENT_DIGEST.clone(), digest.to_string())], response).into_response()
}

static API_VERSION: HeaderName = HeaderName::from_static("docker-distribution-api-version");
static CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");
/// Istio gives a whole pull 30 seconds.
const MAX_WAIT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_WATCH_LAG: Duration = Duration::from_secs(2);
const MAX_EARLY_PULLS: usize = 256;
