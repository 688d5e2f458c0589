//! Brings back a plugin's modules when their files are damaged or removed.

use std::{sync::Arc, time::Duration};

use larder_cache::Module;
use larder_fetcher::{Code, Policy, Request, Source};
use tokio::{task::spawn_blocking, time::sleep};

use super::{Declaration, Failure, Shared, version::Version};
use crate::supervisor::joined;

/// What came of a look at some versions' modules.
#[derive(Default)]
pub(super) struct Repairs {
    pub(super) restored: Vec<Module>,
    /// The versions whose modules are still missing, each with the reason.
    pub(super) failed: Vec<(Version, Failure)>,
}

/// The `spare` versions are pulled only into free room, or they would evict each other for ever.
pub(super) async fn repair(
    shared: Arc<Shared>,
    declaration: Option<Declaration>,
    needed: Vec<Version>,
    spare: Vec<Version>,
) -> Repairs {
    let mut repairs = Repairs::default();
    let versions =
        needed.into_iter().map(|it| (it, true)).chain(spare.into_iter().map(|it| (it, false)));
    for (version, is_needed) in versions {
        let is_cached = is_cached(&shared, &version).await;
        if version.path.is_some() && is_cached {
            continue;
        }
        let may_pull = is_needed || is_cached || has_free_room(&shared, version.size).await;
        let pulled = match request_for(&version, declaration.as_ref()).filter(|_| may_pull) {
            Some(request) => shared.fetcher.fetch(&request).await.map_err(Failure::from),
            None => Err(lost(&version)),
        };
        match pulled {
            Ok(answer) => repairs.restored.push(answer.module),
            Err(failure) => repairs.failed.push((version, failure)),
        }
    }
    repairs
}

pub(super) async fn restore_directories(shared: Arc<Shared>) {
    let mut last_error = None;
    loop {
        sleep(REPAIR_INTERVAL).await;
        let shared = shared.clone();
        let restored = joined(spawn_blocking(move || shared.restore_directories()).await);
        let error = restored.and_then(Result::err).map(|error| format!("{error:#}"));
        if error.is_some() && error != last_error {
            tracing::warn!(error, "cannot restore stateDir or envoy.dir");
        }
        last_error = error;
    }
}

/// Fails if Envoy could not load the version's module. A disk that fails to answer is no proof of that.
pub(super) async fn check_loadable(shared: &Arc<Shared>, version: &Version) -> Result<(), Failure> {
    let (shared, digest, lost) = (shared.clone(), version.module, lost(version));
    let check = move || match shared.store.module(&digest) {
        Ok(Some(module)) => shared.fetcher.misfit(&module).ok()?.map(Failure::from),
        Ok(None) => Some(lost),
        Err(_) => None,
    };
    joined(spawn_blocking(check).await).flatten().map_or(Ok(()), Err)
}

pub(super) fn lost(version: &Version) -> Failure {
    let detail = format!("{} has gone from the cache, and is being pulled again", version.module);
    Failure::new(Code::NotCached, detail)
}

/// A disk that fails to answer is no proof of a loss.
pub(super) async fn is_cached(shared: &Shared, version: &Version) -> bool {
    let (store, module) = (shared.store.clone(), version.module);
    !matches!(spawn_blocking(move || store.module(&module)).await, Ok(Ok(None)))
}

async fn has_free_room(shared: &Shared, bytes: u64) -> bool {
    let store = shared.store.clone();
    joined(spawn_blocking(move || store.has_free_room(bytes)).await) == Some(true)
}

/// By digest where there is one, since the tag may have moved on.
pub(super) fn request_for(version: &Version, declaration: Option<&Declaration>) -> Option<Request> {
    let declared = declaration.map(|declaration| &declaration.wanted.request);
    // Only the declaration knows a URL's password and query.
    let choices = declaration.into_iter().flat_map(|it| it.fallback.iter().chain([&it.wanted]));
    let same = choices.map(|it| &it.request.source).find(|it| it.to_string() == version.url);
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
