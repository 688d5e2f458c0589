//! `oci://` sources: from a reference to its manifest, and from there to the module.

mod auth;
mod manifest;
mod manifest_cache;
mod manifest_results;
mod mirrors;
mod pages;
mod push;
mod referrers;
mod registry;
mod repository;
mod session;
mod signatures;
mod tags;

use larder_cache::{Digest, Provenance, Store};

use self::{
    auth::token_cache::TokenCache,
    manifest_cache::{LastGet, ManifestCache, is_recent},
    manifest_results::ManifestResults,
    mirrors::MirrorCooldown,
    signatures::fetch_signatures,
};
pub(crate) use self::{
    manifest::{Blob, Descriptor, Manifest, RawManifest},
    mirrors::try_endpoints,
    referrers::referrers_tag,
    registry::MAX_MANIFEST,
    repository::{Repository, pull_image},
    session::RegistrySession,
    signatures::{fetch_all_signatures, try_repositories},
};
use super::SourcePull;
use crate::{
    error::Error,
    pull::{Action, CachedModule},
    request::{Answer, Reference},
    verify::{SignatureSet, subjects},
};

/// What is remembered about registries between pulls.
#[derive(Default)]
pub(super) struct RegistryState {
    token_cache: TokenCache,
    manifests: ManifestCache,
    manifest_results: ManifestResults,
    mirror_cooldown: MirrorCooldown,
}

/// Pulls from the first of the registry's mirrors that works, or else from the registry.
pub(super) async fn pull(
    pull: &SourcePull<'_>,
    reference: &Reference,
    action: Action,
    cached: Option<&CachedModule>,
) -> Result<Answer, Error> {
    try_endpoints(pull, reference, |session| pull_from(session, action, cached)).await
}

/// Runs the whole pull against one registry or mirror.
async fn pull_from(
    mut session: RegistrySession<'_>,
    action: Action,
    cached: Option<&CachedModule>,
) -> Result<Answer, Error> {
    let (pull, mut refusal) = (session.pull, None);
    let subjects_of = |cached: &CachedModule| subjects(&pull.request.source, &cached.entry);
    // After a new signature rule, try to keep the cached release, even if the tag has moved on.
    if let Some(cached) = cached.filter(|_| action == Action::FetchSignatures) {
        match fetch_signatures(pull, &mut session, subjects_of(cached)).await {
            Ok(signatures) => return pull.keep_cached(cached, signatures).await,
            Err(error) if error.is_unapproved => refusal = Some(error),
            Err(error) => return Err(error),
        }
    }
    let (selector, digest) =
        (session.endpoint.reference.selector(), session.endpoint.reference.digest);
    let recorded = match cached {
        Some(_) => recorded_get(pull).await?,
        None => None,
    };
    let is_record_recent = recorded.as_ref().is_some_and(|get| is_recent(get.at));
    if let Some(recorded) = recorded {
        session.restore_last_get(&selector, recorded);
    }
    let LastGet { answer: text, at } = session.current_manifest(&selector, digest).await;
    let text = text.map_err(|error| error.during("fetching the manifest"))?;
    let is_current = |cached: &&CachedModule| {
        cached.entry.index.or(cached.entry.manifest) == Some(Digest::of(&text))
    };
    let Some(current) = cached.filter(is_current) else {
        let mut provenance = Provenance::default();
        provenance.manifest_read_at = Some(at);
        return pull_image(pull, &mut session, text, provenance, cached).await;
    };
    let signatures = match refusal {
        Some(refusal) => return Err(refusal),
        None if current.is_fully_approved() => SignatureSet::default(),
        None => fetch_signatures(pull, &mut session, subjects_of(current)).await?,
    };
    let answer = pull.keep_cached(current, signatures).await?;
    if !is_record_recent {
        pull.amend_record(&answer, move |record| record.manifest_read_at = Some(at)).await;
    }
    Ok(answer)
}

/// The last GET of the manifest in the URL's record, which lets a new process begin with HEAD.
async fn recorded_get(pull: &SourcePull<'_>) -> Result<Option<LastGet>, Error> {
    let name = pull.request.source.name().clone();
    let read = move |store: &Store| {
        let provenance = store.provenance(&name, &*store.entry(&name)?)?;
        let at = provenance.manifest_read_at?;
        Some(LastGet { answer: Ok(provenance.manifests.into_iter().next()?), at })
    };
    pull.with_store(move |store| Ok(read(store))).await
}
