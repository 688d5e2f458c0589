//! Pulls a plugin's modules again when their files are damaged or removed, and restores deleted
//! directories.

use std::{sync::Arc, time::Duration};

use larder_cache::Module;
use larder_fetcher::{Code, Policy, Request, Source};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{ReconcileContext, Reconciler};
use crate::{
    machine::Event,
    model::{Failure, PluginSpec, Version},
    supervisor::propagate_panic,
    text::error_text,
};

impl Reconciler {
    /// Tells the machine which modules are back, and delays the next repair if some are not.
    pub(super) async fn on_repairs(&mut self, Repairs { restored, failed }: Repairs) -> Event {
        let now = Instant::now();
        for module in restored {
            self.machine.handle(Event::Restored(module.digest, module.path), now);
        }
        let (latest, mut event) =
            (self.machine.saved_state().latest().map(Version::id), Event::Tick);
        for (version, failure) in failed {
            self.repair_older_at = now + AFTER_FAILED_OLDER_REPAIR;
            if Some(version.id()) == latest {
                (self.repair_at, event) = (now + AFTER_FAILED_REPAIR, Event::RepairFailed);
            }
            if failure.has_code(Code::UntrustedModule) {
                self.machine.handle(Event::Untrusted(version.id(), failure), now);
            }
        }
        event
    }

    pub(super) fn repair_now(&mut self) {
        (self.repair_at, self.repair_older_at) = (Instant::now(), Instant::now());
    }

    /// Returns a future that pulls the saved versions' missing modules again.
    pub(super) fn repair(&mut self) -> impl Future<Output = Repairs> + use<> {
        let (saved_state, awaited) = (self.machine.saved_state(), self.awaited_version.take());
        let needed =
            saved_state.latest().into_iter().chain(awaited.and_then(|id| saved_state.version(id)));
        let older =
            saved_state.versions.iter().filter(|version| !version.record.is_rolled_back).skip(1);
        // A registry may have deleted an old release for good, so those are asked for less often.
        let older = older.filter(|_| self.repair_older_at <= Instant::now());
        let spec = self.machine.spec().cloned();
        pull_missing(
            self.context.clone(),
            spec,
            needed.cloned().collect(),
            older.cloned().collect(),
        )
    }
}

/// The result of checking some versions' modules.
#[derive(Default)]
pub(super) struct Repairs {
    restored: Vec<Module>,
    /// The versions whose modules are still missing, each with the reason.
    failed: Vec<(Version, Failure)>,
}

/// Pulls the modules of these versions that are missing from the cache. The `spare` versions are
/// pulled only if the cache has free room, or they would evict each other for ever.
async fn pull_missing(
    context: Arc<ReconcileContext>,
    spec: Option<PluginSpec>,
    needed: Vec<Version>,
    spare: Vec<Version>,
) -> Repairs {
    let mut repairs = Repairs::default();
    let versions =
        needed.into_iter().map(|it| (it, true)).chain(spare.into_iter().map(|it| (it, false)));
    for (version, is_needed) in versions {
        let is_cached = is_cached(&context, &version).await;
        if version.path.is_some() && is_cached {
            continue;
        }
        let may_pull = is_needed || is_cached || has_free_room(&context, version.size).await;
        let pulled = match request_for(&version, spec.as_ref()).filter(|_| may_pull) {
            Some(request) => Box::pin(context.fetcher.fetch(&request)).await.map_err(Failure::from),
            None => Err(module_missing(&version)),
        };
        match pulled {
            Ok(answer) => repairs.restored.push(answer.module),
            Err(failure) => repairs.failed.push((version, failure)),
        }
    }
    repairs
}

/// Recreates `stateDir` and `envoy.dir` whenever they are deleted. Each plugin restores its own
/// files.
pub(crate) async fn restore_directories(context: Arc<ReconcileContext>) {
    let mut last_error = None;
    loop {
        sleep(REPAIR_INTERVAL).await;
        let context = context.clone();
        let restore = move || {
            context.envoy_dir.as_ref().map(|dir| dir.ensure()).transpose()?;
            context.state_dir.restore()
        };
        let restored = propagate_panic(spawn_blocking(restore).await);
        let error = restored.and_then(Result::err).map(|error| error_text(&error));
        if error.is_some() && error != last_error {
            tracing::warn!(error, "cannot restore stateDir or envoy.dir");
        }
        last_error = error;
    }
}

/// Fails if Envoy could not load the version's module. An I/O error does not prove that, so it
/// passes.
pub(super) async fn check_loadable(
    context: &Arc<ReconcileContext>,
    version: &Version,
) -> Result<(), Failure> {
    let (context, digest, missing) = (context.clone(), version.module, module_missing(version));
    let check = move || match context.store.module(&digest) {
        Ok(Some(module)) => context.fetcher.admission_error(&module).ok()?.map(Failure::from),
        Ok(None) => Some(missing),
        Err(_) => None,
    };
    propagate_panic(spawn_blocking(check).await).flatten().map_or(Ok(()), Err)
}

pub(super) fn module_missing(version: &Version) -> Failure {
    let detail = format!("{} has gone from the cache, and is being pulled again", version.module);
    Failure::new(Code::NotCached, detail)
}

/// An I/O error does not prove that the module is gone, so it counts as cached.
pub(super) async fn is_cached(context: &ReconcileContext, version: &Version) -> bool {
    let (store, module) = (context.store.clone(), version.module);
    !matches!(spawn_blocking(move || store.module(&module)).await, Ok(Ok(None)))
}

async fn has_free_room(context: &ReconcileContext, bytes: u64) -> bool {
    let store = context.store.clone();
    propagate_panic(spawn_blocking(move || store.has_free_room(bytes)).await) == Some(true)
}

/// A request for exactly this version. It goes by digest where there is one, because the tag may
/// have moved on.
pub(super) fn request_for(version: &Version, spec: Option<&PluginSpec>) -> Option<Request> {
    let declared = spec.map(|spec| &spec.wanted.request);
    // Only the spec knows a URL's password and query.
    let module_specs = spec.into_iter().flat_map(|it| it.module_specs());
    let same = module_specs.map(|it| &it.request.source).find(|it| it.to_string() == version.url);
    let source = same
        .cloned()
        .or_else(|| version.url.parse().ok().filter(|it: &Source| !it.is_redacted()))?;
    let by_digest = version.subjects().first().and_then(|digest| source.at(*digest));
    let mut request = Request::new(by_digest.unwrap_or(source));
    (request.pin, request.takes_lease) = (Some(version.module), false);
    request.policy = declared.and_then(|it| it.policy).filter(|policy| *policy == Policy::Never);
    request.secret = declared.and_then(|it| it.secret.clone());
    request.secret_contents = declared.and_then(|it| it.secret_contents.clone());
    Some(request)
}

pub(super) const REPAIR_INTERVAL: Duration = Duration::from_secs(10);
/// This is as long as the longest back-off of an attempt.
const AFTER_FAILED_REPAIR: Duration = Duration::from_secs(30);
const AFTER_FAILED_OLDER_REPAIR: Duration = Duration::from_secs(300);
