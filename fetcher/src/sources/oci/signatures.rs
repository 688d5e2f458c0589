//! Fetches an image's signatures, before any of its layers is read.

use std::collections::HashSet;

use larder_cache::Digest;
use parking_lot::Mutex;

use super::{RegistrySession, Repository, try_endpoints};
use crate::{
    error::{Code, Error},
    request::{Reference, SignatureCheck},
    sources::SourcePull,
    verify::{Attachment, MAX_SIGNATURE_BYTES, SignatureRepository, SignatureSet},
};

/// Fetches signatures until the rules are satisfied, and fails if they cannot be. The set is empty
/// if no rule covers the source.
pub(super) async fn fetch_signatures<R: Repository>(
    pull: &SourcePull<'_>,
    repository: &mut R,
    subjects: Vec<Digest>,
) -> Result<SignatureSet, Error> {
    // An import keeps signatures even without a rule, for other processes and for later rules.
    if !R::IS_LOCAL && !pull.context.signature_policy.covers(&pull.request.source) {
        return Ok(SignatureSet::default());
    }
    let mut signatures = pull.stored_signatures(subjects.clone()).await?;
    let mut other_repositories = Ok(());
    if !R::IS_LOCAL {
        if is_enough(pull, &subjects, &signatures).await {
            return Ok(signatures);
        }
        for other in pull.context.signature_policy.repositories(&pull.request.source) {
            let search = add_from_endpoints(
                pull,
                other.reference(),
                &subjects,
                &mut signatures,
                Until::Enough,
            );
            match Box::pin(search).await {
                Ok(true) => return Ok(signatures),
                Ok(false) => {}
                Err(error) => {
                    other_repositories = other_repositories.and(Err(failure_of(&other, error)))
                }
            }
        }
    }
    let fetched =
        other_repositories.and(add_signatures(repository, &subjects, &mut signatures).await);
    match (verify(pull, &subjects, &signatures).await, fetched) {
        // The missing signature may be among those that could not be read, so report that failure.
        (Err(_), Err(failure)) => Err(failure),
        // Report a damaged layout now. Otherwise the damage would show only once a rule is added.
        (Ok(signature_check), Err(damage)) if R::IS_LOCAL && signature_check.signers.is_empty() => {
            Err(damage)
        }
        (Err(refusal), _) if R::IS_LOCAL && !subjects.is_empty() && !signatures.has_documents() => {
            Err(refusal.with_note("if it is signed, copy it with `larder export` or `oras cp -r`"))
        }
        (verified, _) => verified.map(|_| signatures),
    }
}

/// Returns the stored signatures and those of every mirror, registry and signature repository,
/// since each may have only some. The error beside them says why some may be missing.
pub(crate) async fn fetch_all_signatures<'a>(
    pull: &'a SourcePull<'a>,
    reference: &Reference,
    subjects: &[Digest],
) -> Result<(SignatureSet, Option<Error>), Error> {
    let (mut signatures, mut failure) = (pull.stored_signatures(subjects.to_vec()).await?, None);
    for other in pull.context.signature_policy.repositories(&pull.request.source) {
        let found =
            add_from_endpoints(pull, other.reference(), subjects, &mut signatures, Until::All)
                .await;
        failure = failure.or(found.err().map(|error| failure_of(&other, error)));
    }
    let found = add_from_endpoints(pull, reference, subjects, &mut signatures, Until::All).await;
    Ok((signatures, failure.or(found.err())))
}

/// Runs `work` against each of the signature repositories in `others` and then against the image's
/// own repository, until it succeeds.
pub(crate) async fn try_repositories<'a, T, Work: Future<Output = Result<T, Error>>>(
    pull: &'a SourcePull<'a>,
    others: &[SignatureRepository],
    image: &Reference,
    work: impl Fn(RegistrySession<'a>) -> Work + Sync,
) -> Result<T, Error> {
    let mut failure = None;
    for other in others {
        match try_endpoints(pull, other.reference(), &work).await {
            Err(error) if error.code() == Code::NotFound => {}
            Err(error) => failure = failure.or(Some(failure_of(other, error))),
            found => return found,
        }
    }
    try_endpoints(pull, image, &work).await.map_err(|error| failure.unwrap_or(error))
}

/// How far a search goes through a repository's mirrors and its registry.
#[derive(Clone, Copy, PartialEq)]
enum Until {
    /// Up to the first server whose signatures satisfy the rules.
    Enough,
    All,
}

/// Adds one repository's signatures from its mirrors and its registry. Returns whether it stopped
/// early because the rules were satisfied.
async fn add_from_endpoints<'a>(
    pull: &'a SourcePull<'a>,
    reference: &Reference,
    subjects: &[Digest],
    signatures: &mut SignatureSet,
    until: Until,
) -> Result<bool, Error> {
    let all = &Mutex::new(std::mem::take(signatures));
    let ask = |mut session: RegistrySession<'a>| async move {
        let mut signatures = all.lock().clone();
        let fetched = add_signatures(&mut session, subjects, &mut signatures).await;
        let is_done = until == Until::Enough && is_enough(pull, subjects, &signatures).await;
        *all.lock() = signatures;
        if is_done {
            return Ok(true);
        }
        fetched.and(Err(Error::unapproved("it may have only some signatures")))
    };
    let outcome = try_endpoints(pull, reference, ask).await;
    *signatures = std::mem::take(&mut *all.lock());
    outcome.or_else(|error| if error.is_unapproved { Ok(false) } else { Err(error) })
}

fn failure_of(repository: &SignatureRepository, error: Error) -> Error {
    let mut error = error.during(format_args!("the signature repository {repository}"));
    // The server that gave the image is not at fault, so it must not count as a failed mirror.
    error.is_unapproved = true;
    error
}

/// Whether every rule is satisfied, those that only warn included.
async fn is_enough(pull: &SourcePull<'_>, subjects: &[Digest], signatures: &SignatureSet) -> bool {
    verify(pull, subjects, signatures)
        .await
        .is_ok_and(|signature_check| signature_check.warning.is_none())
}

async fn verify(
    pull: &SourcePull<'_>,
    subjects: &[Digest],
    signatures: &SignatureSet,
) -> Result<SignatureCheck, Error> {
    let (signature_policy, source) =
        (pull.context.signature_policy.clone(), pull.request.source.clone());
    let (subjects, signatures) = (subjects.to_vec(), signatures.clone());
    pull.with_store(move |_| signature_policy.verify(&source, &subjects, &signatures)).await
}

/// Adds the signatures of `subjects`. Those that were read before an error are added too.
async fn add_signatures(
    repository: &mut impl Repository,
    subjects: &[Digest],
    signatures: &mut SignatureSet,
) -> Result<(), Error> {
    let mut outcome = Ok(());
    for subject in subjects {
        let mut found = Vec::new();
        let listed = repository.attachments(*subject, &mut found).await;
        let completed = add_blobs(repository, &mut found).await.and(listed);
        if completed.is_ok() || !found.is_empty() {
            signatures.add(*subject, found);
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
        if size > MAX_SIGNATURE_BYTES || seen.len() > MAX_BLOBS {
            let detail =
                format!("there are more than {MAX_BLOBS}, or over {MAX_SIGNATURE_BYTES} bytes");
            return Err(Error::new(Code::TooLarge, detail).with_note("remove some"));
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
            Err(error) if concerns_one_document(&error) => {}
            Err(error) => return Err(error),
        }
    }
    outcome
}

/// Whether only this manifest or blob is at fault, so that others can still be read.
pub(super) fn concerns_one_document(error: &Error) -> bool {
    matches!(error.code(), Code::NotFound | Code::TooLarge | Code::ChecksumMismatch)
}

const MAX_BLOBS: usize = 64;
const MAX_BLOB: usize = 256 << 10;
