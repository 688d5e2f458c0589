//! `oci://` sources: from a reference to its manifest, and from there to the module.

mod challenge;
mod endorsement;
mod grants;
mod logins;
mod manifest;
mod manifest_cache;
mod mirrors;
mod reference;
mod referrers;
mod remote;
mod repository;
mod session;
mod token;
mod verdicts;

use larder_cache::{Digest, Provenance, Store};

pub use self::mirrors::Mirror;
use self::{
    endorsement::endorse,
    manifest_cache::{LastGet, is_recent},
};
pub(crate) use self::{
    endorsement::{ask_any_repository, gather_everywhere},
    grants::Grants,
    logins::{named_secret, unmatched},
    manifest::{Blob, Descriptor, Document, Manifest},
    manifest_cache::ManifestCache,
    mirrors::{Benched, ask_in_turn},
    reference::{Reference, is_host, normalised_registry},
    referrers::tag_for,
    remote::MAX_MANIFEST,
    repository::{Repository, take},
    session::Session,
    verdicts::Verdicts,
};
use crate::{
    Answer, Error,
    cached::{Cached, subjects},
    policy::Action,
    pull::Pull,
    signatures::Dossier,
};

pub(crate) async fn pull(
    pull: &Pull<'_>,
    reference: &Reference,
    action: Action,
    cached: Option<&Cached>,
) -> Result<Answer, Error> {
    ask_in_turn(pull, reference, |session| pull_from(session, action, cached)).await
}

/// The whole pull, from one registry or mirror.
async fn pull_from(
    mut session: Session<'_>,
    action: Action,
    cached: Option<&Cached>,
) -> Result<Answer, Error> {
    let (pull, mut refusal) = (session.pull, None);
    let subjects_of = |cached: &Cached| subjects(&pull.request.source, &cached.entry);
    // A new rule is no reason to move on to whatever the tag names now.
    if let Some(cached) = cached.filter(|_| action == Action::Endorse) {
        match endorse(pull, &mut session, subjects_of(cached)).await {
            Ok(dossier) => return pull.keep(cached, dossier).await,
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
        session.recall_manifest(&selector, recorded);
    }
    let LastGet { answer: text, at } = session.current_manifest(&selector, digest).await;
    let text = text.map_err(|error| error.during("fetching the manifest"))?;
    let is_current =
        |cached: &&Cached| cached.entry.index.or(cached.entry.manifest) == Some(Digest::of(&text));
    let Some(current) = cached.filter(is_current) else {
        let mut provenance = Provenance::default();
        provenance.manifest_read_at = Some(at);
        return take(pull, &mut session, text, provenance, cached).await;
    };
    let dossier = match refusal {
        Some(refusal) => return Err(refusal),
        None if current.is_fully_approved() => Dossier::default(),
        None => endorse(pull, &mut session, subjects_of(current)).await?,
    };
    let answer = pull.keep(current, dossier).await?;
    if !is_record_recent {
        pull.amend_record(&answer, move |record| record.manifest_read_at = Some(at)).await;
    }
    Ok(answer)
}

/// The GET on which the URL's own record rests, so that a new process can begin with HEAD.
async fn recorded_get(pull: &Pull<'_>) -> Result<Option<LastGet>, Error> {
    let name = pull.request.source.name().clone();
    let read = move |store: &Store| {
        let provenance = store.provenance(&name, &*store.entry(&name)?)?;
        let at = provenance.manifest_read_at?;
        Some(LastGet { answer: Ok(provenance.manifests.into_iter().next()?), at })
    };
    pull.on_store(move |store| Ok(read(store))).await
}
