//! Brings back a plugin's modules when their files are damaged or removed.

use larder_cache::{Digest, Module};
use larder_fetcher::{Code, Fetcher, Policy, Request, Source};
use tokio::task::spawn_blocking;

use super::{Declaration, Failure, version::Version};

/// What came of a look at some versions' modules.
#[derive(Default)]
pub(super) struct Repairs {
    pub(super) restored: Vec<Module>,
    /// The ids of the versions whose modules are still missing, each with the reason.
    pub(super) failed: Vec<(Digest, Failure)>,
}

pub(super) async fn repair(
    fetcher: Fetcher,
    declaration: Option<Declaration>,
    versions: Vec<Version>,
) -> Repairs {
    let mut repairs = Repairs::default();
    for version in versions {
        if version.path.is_some() && is_cached(&fetcher, &version).await {
            continue;
        }
        let pulled = match request_for(&version, declaration.as_ref()) {
            Some(request) => fetcher.fetch(&request).await.map_err(Failure::from),
            None => Err(lost(&version)),
        };
        match pulled {
            Ok(answer) => repairs.restored.push(answer.module),
            Err(failure) => repairs.failed.push((version.id(), failure)),
        }
    }
    repairs
}

/// Fails if Envoy could not load the version's module.
pub(super) async fn check_loadable(fetcher: &Fetcher, version: &Version) -> Result<(), Failure> {
    if !is_cached(fetcher, version).await {
        return Err(lost(version));
    }
    match fetcher.module(version.module).await {
        Err(error) if error.code() == Code::IncompatibleModule => Err(error.into()),
        _ => Ok(()),
    }
}

pub(super) fn lost(version: &Version) -> Failure {
    let detail = format!("{} has gone from the cache, and is being pulled again", version.module);
    Failure::new(Code::NotCached, detail)
}

/// A disk that fails to answer is no proof of a loss.
pub(super) async fn is_cached(fetcher: &Fetcher, version: &Version) -> bool {
    let (store, module) = (fetcher.store().clone(), version.module);
    !matches!(spawn_blocking(move || store.module(&module)).await, Ok(Ok(None)))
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
    request.pin = Some(version.module);
    request.policy = declared.and_then(|it| it.policy).filter(|policy| *policy == Policy::Never);
    request.secret = declared.and_then(|it| it.secret.clone());
    request.secret_contents = declared.and_then(|it| it.secret_contents.clone());
    Some(request)
}
