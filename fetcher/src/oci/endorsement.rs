//! Gathers an image's signatures, before any of its layers is read.

use std::collections::HashSet;

use larder_cache::Digest;
use parking_lot::Mutex;

use super::{Reference, Repository, Session, ask_in_turn};
use crate::{
    Approval, Code, Error,
    pull::Pull,
    signatures::{Attachment, Dossier, MAX_EVIDENCE, SignatureRepository},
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
    let mut dossier = pull.stored_signatures(subjects.clone()).await?;
    let mut elsewhere = Ok(());
    if !R::IS_LOCAL {
        if is_enough(pull, &subjects, &dossier).await {
            return Ok(dossier);
        }
        for other in pull.shared.rules.repositories(&pull.request.source) {
            let search =
                gather_from(pull, other.reference(), &subjects, &mut dossier, Until::Enough);
            match Box::pin(search).await {
                Ok(true) => return Ok(dossier),
                Ok(false) => {}
                Err(error) => elsewhere = elsewhere.and(Err(failure_of(&other, error))),
            }
        }
    }
    let gathered = elsewhere.and(gather(repository, &subjects, &mut dossier).await);
    match (judge(pull, &subjects, &dossier).await, gathered) {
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

/// What is known, with what each server and each repository of signatures adds, since any of them
/// may have only some. The inner error is why there may be more.
pub(crate) async fn gather_everywhere<'a>(
    pull: &'a Pull<'a>,
    reference: &Reference,
    subjects: &[Digest],
) -> Result<(Dossier, Option<Error>), Error> {
    let (mut dossier, mut failure) = (pull.stored_signatures(subjects.to_vec()).await?, None);
    for other in pull.shared.rules.repositories(&pull.request.source) {
        let found = gather_from(pull, other.reference(), subjects, &mut dossier, Until::All).await;
        failure = failure.or(found.err().map(|error| failure_of(&other, error)));
    }
    let found = gather_from(pull, reference, subjects, &mut dossier, Until::All).await;
    Ok((dossier, failure.or(found.err())))
}

/// Asks for one part of a signature, which may be in any of `others` or beside the image.
pub(crate) async fn ask_any_repository<'a, T, Work: Future<Output = Result<T, Error>>>(
    pull: &'a Pull<'a>,
    others: &[SignatureRepository],
    image: &Reference,
    work: impl Fn(Session<'a>) -> Work + Sync,
) -> Result<T, Error> {
    let mut failure = None;
    for other in others {
        match ask_in_turn(pull, other.reference(), &work).await {
            Err(error) if error.code() == Code::NotFound => {}
            Err(error) => failure = failure.or(Some(failure_of(other, error))),
            found => return found,
        }
    }
    ask_in_turn(pull, image, &work).await.map_err(|error| failure.unwrap_or(error))
}

/// How far a search goes through a repository's mirrors and its registry.
#[derive(Clone, Copy, PartialEq)]
enum Until {
    /// Up to the first server whose signatures satisfy the rules.
    Enough,
    All,
}

/// Adds the signatures of one repository. Returns whether it stopped because they were enough.
async fn gather_from<'a>(
    pull: &'a Pull<'a>,
    reference: &Reference,
    subjects: &[Digest],
    dossier: &mut Dossier,
    until: Until,
) -> Result<bool, Error> {
    let all = &Mutex::new(std::mem::take(dossier));
    let ask = |mut session: Session<'a>| async move {
        let mut dossier = all.lock().clone();
        let gathered = gather(&mut session, subjects, &mut dossier).await;
        let is_done = until == Until::Enough && is_enough(pull, subjects, &dossier).await;
        *all.lock() = dossier;
        if is_done {
            return Ok(true);
        }
        gathered.and(Err(Error::unapproved("it may have only some signatures")))
    };
    let outcome = ask_in_turn(pull, reference, ask).await;
    *dossier = std::mem::take(&mut *all.lock());
    outcome.or_else(|error| if error.is_unapproved { Ok(false) } else { Err(error) })
}

fn failure_of(repository: &SignatureRepository, error: Error) -> Error {
    let mut error = error.during(format_args!("the signature repository {repository}"));
    // The server that gave the image is not at fault, so it must not count as a failed mirror.
    error.is_unapproved = true;
    error
}

/// Whether every rule is satisfied, those that only warn included.
async fn is_enough(pull: &Pull<'_>, subjects: &[Digest], dossier: &Dossier) -> bool {
    judge(pull, subjects, dossier).await.is_ok_and(|approval| approval.warning.is_none())
}

async fn judge(pull: &Pull<'_>, subjects: &[Digest], dossier: &Dossier) -> Result<Approval, Error> {
    let (rules, source) = (pull.shared.rules.clone(), pull.request.source.clone());
    let (subjects, dossier) = (subjects.to_vec(), dossier.clone());
    pull.on_store(move |_| rules.judge(&source, &subjects, &dossier)).await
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
