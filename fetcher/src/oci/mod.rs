//! `oci://` sources: from a reference to its manifest, and from there to the module.

mod challenge;
mod endorsement;
mod grants;
mod logins;
mod manifest;
mod mirrors;
mod reference;
mod referrers;
mod remote;
mod repository;
mod session;
mod token;
mod verdicts;

use larder_cache::Digest;

use self::endorsement::endorse;
pub use self::mirrors::Mirror;
pub(crate) use self::{
    endorsement::{ask_any_repository, gather_everywhere},
    grants::Grants,
    logins::{named_secret, unmatched},
    manifest::{Blob, Manifest},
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
    let text = session.manifest_at(&selector, digest).await;
    let text = text.map_err(|error| error.during("fetching the manifest"))?;
    let is_current =
        |cached: &&Cached| cached.entry.index.or(cached.entry.manifest) == Some(Digest::of(&text));
    match (cached.filter(is_current), refusal) {
        (None, _) => take(pull, &mut session, text, cached).await,
        (Some(_), Some(refusal)) => Err(refusal),
        (Some(cached), None) if cached.is_fully_approved() => {
            pull.keep(cached, Dossier::default()).await
        }
        (Some(cached), None) => {
            pull.keep(cached, endorse(pull, &mut session, subjects_of(cached)).await?).await
        }
    }
}
