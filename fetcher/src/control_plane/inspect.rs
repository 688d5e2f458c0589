//! Gathers the manifests and the packaging of a module, from the cache or else from its source.

use larder_cache::{Packaging, Provenance, Store};

use super::rules::Selection;
use crate::{
    error::{Code, Error, RetryHint},
    pull::Pull,
    request::{Answer, Location, Outcome, Policy, Reference, Request},
    sources::{
        SourcePull, http,
        oci::{RegistrySession, try_endpoints},
    },
    unpack::{LayerRole, ModuleSearch},
};

/// The answer's provenance, with the manifest that its tag names now. A cached pin is a hit
/// wherever the tag points, but a control plane follows the tag. So the registry is asked, unless
/// the tag's own record matches and the policy is not `Always`.
pub(super) async fn with_current_manifest<'a>(
    pull: &'a SourcePull<'a>,
    answer: &Answer,
) -> Result<Provenance, Error> {
    let (request, mut provenance) = (pull.request, pull.provenance(answer).await?);
    let is_hit_by_pin = answer.outcome == Outcome::Hit && request.pin.is_some();
    let reference = request.source.reference().filter(|it| is_hit_by_pin && it.digest.is_none());
    let Some(reference) = reference.filter(|_| pull.context.may_ask(request)) else {
        return Ok(provenance);
    };
    let name = request.source.name().clone();
    let own = pull.with_store(move |store| Ok(store.entry(&name))).await?;
    if request.effective_policy() != Policy::Always
        && own.is_some_and(|own| own.manifest == answer.manifest)
    {
        return Ok(provenance);
    }
    match outermost_manifest(pull, reference).await {
        Ok(text) if provenance.manifests.first() != Some(&text) => {
            provenance.manifests = vec![text]
        }
        Err(error) if !may_go_unchecked(pull, &error) => return Err(error),
        _ => {}
    }
    Ok(provenance)
}

/// The manifests of an image whose pull failed: from the registry, or from the cache if the policy
/// forbids a request.
pub(super) async fn manifests_after_failure<'a>(pull: &'a SourcePull<'a>) -> Option<Provenance> {
    let reference = pull.request.source.reference()?;
    if !pull.context.may_ask(pull.request) {
        let name = pull.request.source.name().clone();
        let read = move |store: &Store| {
            Ok(store.entry(&name).and_then(|entry| store.provenance(&name, &entry)))
        };
        return pull.with_store(read).await.ok().flatten();
    }
    let mut provenance = Provenance::default();
    provenance.manifests.push(outermost_manifest(pull, reference).await.ok()?);
    Some(provenance)
}

async fn outermost_manifest<'a>(
    pull: &'a SourcePull<'a>,
    reference: &Reference,
) -> Result<String, Error> {
    let get = |mut session: RegistrySession<'a>| async move { session.outermost_manifest().await };
    try_endpoints(pull, reference, get).await.map_err(|error| error.during("fetching the manifest"))
}

/// Downloads the layer or the file again, for a record that does not say how it was packed.
pub(super) async fn read_packaging<'a>(
    pull: &'a SourcePull<'a>,
    answer: &Answer,
    selection: Option<&Selection>,
) -> Result<Option<Packaging>, Error> {
    let may_ask = || match &answer.failure {
        Some(outage) => Err(outage.clone()),
        None if pull.context.may_ask(pull.request) => Ok(()),
        None => Err(Error::new(
            Code::NotCached,
            "offline or the policy Never forbids asking the source",
        )),
    };
    let lock_key = pull.request.source.name().key();
    match (&pull.request.source.location, selection) {
        (Location::Registry(reference), Some(&Selection::ArchiveLayer { digest, size })) => {
            may_ask()?;
            let reader =
                &ModuleSearch::new(&pull.context.store).reader(LayerRole::Layer(String::new()));
            let get = |mut session: RegistrySession<'a>| async move {
                session.blob(digest, size, reader.clone()).await
            };
            let layer = pull.with_download_permit(try_endpoints(pull, reference, get)).await?;
            // Dropping the files that were staged from it blocks.
            let packaging = pull.with_store(move |_| Ok({ layer }.packaging)).await?;
            let recorded = Some(packaging.clone());
            pull.with_lock(
                lock_key,
                pull.amend_record(answer, |record| record.packaging = recorded),
            )
            .await;
            Ok(Some(packaging))
        }
        (Location::Http(url), _) => {
            may_ask()?;
            // The pin keeps this download from replacing the module that is being checked.
            let request = Request { pin: Some(answer.module.digest), ..pull.request.clone() };
            let pinned =
                SourcePull { pull: Pull::unshared(pull.context, &request), state: pull.state };
            pinned.with_lock(lock_key, http::pull(&pinned, url, None)).await?;
            Ok(pull.provenance(answer).await?.packaging)
        }
        _ => Ok(None),
    }
}

/// Whether the cached module is still returned although its packaging could not be checked. It is
/// during an outage, offline, or once an HTTP server has replaced the file.
pub(super) fn may_go_unchecked(pull: &SourcePull<'_>, error: &Error) -> bool {
    let is_unpinned_download =
        pull.request.source.reference().is_none() && pull.request.pin.is_none();
    error.code() == Code::NotCached
        || error.code() == Code::ChecksumMismatch && is_unpinned_download
        || error.retry_hint != RetryHint::GiveUp && pull.context.options.stale_if_error
}
