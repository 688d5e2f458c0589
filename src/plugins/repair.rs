//! Brings back a plugin's modules when their files are damaged or removed.

use larder_fetcher::{Fetcher, Policy, Request, Source};
use tokio::task::spawn_blocking;

use super::{Declaration, memory::Version};

/// What became of the running version's file.
#[derive(PartialEq)]
pub(super) enum Repair {
    Unneeded,
    Done,
    Failed,
}

pub(super) async fn repair(
    fetcher: Fetcher,
    declaration: Option<Declaration>,
    versions: Vec<Version>,
) -> Repair {
    let mut outcomes = Vec::new();
    for version in &versions {
        outcomes.push(if is_cached(&fetcher, version).await {
            Repair::Unneeded
        } else if let Some(request) = request_for(version, declaration.as_ref())
            && fetcher.fetch(&request).await.is_ok()
        {
            Repair::Done
        } else {
            Repair::Failed
        });
    }
    outcomes.into_iter().next().unwrap_or(Repair::Unneeded)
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
