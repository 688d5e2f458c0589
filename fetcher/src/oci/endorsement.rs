//! Gathers an image's signatures, before any of its layers is read.

use std::collections::HashSet;

use larder_cache::Digest;
use parking_lot::Mutex;

use super::{Reference, Repository, Session, ask_in_turn};
use crate::{
    Code, Error,
    pull::Pull,
    signatures::{Attachment, Dossier, MAX_EVIDENCE},
};

/// What satisfies the rules, or nothing if there are none.
pub(super) async fn endorse<R: Repository>(
    pull: &Pull<'_>,
    repository: &mut R,
    subjects: Vec<Digest>,
) -> Result<Dossier, Error> {
    // An import keeps signatures for the rules of other processes, and for later ones.
    if !R::IS_LOCAL && !pull.shared.rules.covers(&pull.request.source) {
        return Ok(Dossier::default());
    }
    let judge = async |dossier: Dossier| {
        let (rules, source) = (pull.shared.rules.clone(), pull.request.source.clone());
        let subjects = subjects.clone();
        pull.on_store(move |_| rules.judge(&source, &subjects, &dossier)).await
    };
    let mut dossier = pull.stored_signatures(subjects.clone()).await?;
    if !R::IS_LOCAL && judge(dossier.clone()).await.is_ok_and(|it| it.warning.is_none()) {
        return Ok(dossier);
    }
    let gathered = gather(repository, &subjects, &mut dossier).await;
    match (judge(dossier.clone()).await, gathered) {
        // What could not be read may have been the very signature, so that is no verdict on the image.
        (Err(_), Err(failure)) => Err(failure),
        // Otherwise the damage would show only under a later rule.
        (Ok(approval), Err(damage)) if R::IS_LOCAL && approval.signers.is_empty() => Err(damage),
        (Err(refusal), _) if R::IS_LOCAL && !subjects.is_empty() && !dossier.has_documents() => {
            Err(refusal.noting("if it is signed, copy it with `larder export` or `oras cp -r`"))
        }
        (judged, _) => judged.map(|_| dossier),
    }
}

/// What is known, with what each server adds, since a mirror may have only some. The inner error
/// is why there may be more.
pub(crate) async fn gather_everywhere<'a>(
    pull: &'a Pull<'a>,
    reference: &Reference,
    subjects: &[Digest],
) -> Result<(Dossier, Option<Error>), Error> {
    let all = &Mutex::new(pull.stored_signatures(subjects.to_vec()).await?);
    let ask = |mut session: Session<'a>| async move {
        let mut dossier = all.lock().clone();
        let gathered = gather(&mut session, subjects, &mut dossier).await;
        *all.lock() = dossier;
        gathered.and::<()>(Err(Error::unapproved("it may have only some signatures")))
    };
    let failure = ask_in_turn(pull, reference, ask).await.err();
    Ok((all.lock().clone(), failure.filter(|error| !error.is_unapproved)))
}

/// Adds all that can be had, also if it fails.
async fn gather(
    repository: &mut impl Repository,
    subjects: &[Digest],
    dossier: &mut Dossier,
) -> Result<(), Error> {
    let mut outcome = Ok(());
    for subject in subjects {
        let mut found = Vec::new();
        let listed = repository.attachments(*subject, &mut found).await;
        let completed = add_blobs(repository, &mut found).await.and(listed);
        if completed.is_ok() || !found.is_empty() {
            dossier.add(*subject, found);
        }
        outcome = outcome.and(completed);
    }
    outcome.map_err(|error| error.during("looking for signatures"))
}

async fn add_blobs<R: Repository>(
    repository: &mut R,
    documents: &mut Vec<String>,
) -> Result<(), Error> {
    let attachments = documents.iter().filter_map(|text| Attachment::parse(text));
    let (blobs, mut seen): (Vec<_>, _) =
        (attachments.flat_map(|it| it.blobs()).collect(), HashSet::new());
    let mut size: usize = documents.iter().map(String::len).sum();
    let mut outcome = Ok(());
    for digest in blobs {
        if !seen.insert(digest) {
            continue;
        }
        if size > MAX_EVIDENCE || seen.len() > MAX_BLOBS {
            let detail = format!("there are more than {MAX_BLOBS}, or over {MAX_EVIDENCE} bytes");
            return Err(Error::new(Code::TooLarge, detail).noting("remove some"));
        }
        match repository.small_blob(digest, MAX_BLOB).await {
            Ok(bytes) => {
                size += bytes.len();
                documents.extend(String::from_utf8(bytes));
            }
            // One broken signature must not hide the others.
            Err(error) if R::IS_LOCAL && error.code() == Code::ChecksumMismatch => {
                outcome = Err(error)
            }
            Err(error) if is_its_own_fault(&error) => {}
            Err(error) => return Err(error),
        }
    }
    outcome
}

pub(super) fn is_its_own_fault(error: &Error) -> bool {
    matches!(error.code(), Code::NotFound | Code::TooLarge | Code::ChecksumMismatch)
}

const MAX_BLOBS: usize = 64;
const MAX_BLOB: usize = 256 << 10;
