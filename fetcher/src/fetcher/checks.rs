//! The signature rules, as callers see them.

use larder_cache::{Digest, Module};

use super::Fetcher;
use crate::{
    blocking::blocking,
    error::{Code, Error},
    request::{Admission, Approval, Request, Source},
    sources::oci::fetch_all_signatures,
    verify::{DenyList, SignatureRule, SignatureSet},
};

impl Fetcher {
    /// From now on, refuses the indexes, manifests and modules with these digests or prefixes, and
    /// no others.
    pub fn deny(&self, digests: &(impl DenyList + ?Sized)) {
        self.context.denied.replace(digests.prefixes());
        self.sources.bad_downloads.clear();
    }

    /// From now on, checks modules with `check` in place of [`Options::admission`](crate::Options).
    /// Each module is checked again.
    pub fn replace_admission(&self, check: Admission) {
        self.context.admission.replace(check);
        self.sources.bad_downloads.clear();
    }

    /// Returns why a cached module fails the admission check, or `None` if it passes. This blocks.
    pub fn misfit(&self, module: &Module) -> Result<Option<Error>, Error> {
        match self.context.admission.admit(module.digest, &module.path) {
            Err(error) if error.code() == Code::IncompatibleModule => Ok(Some(error)),
            other => other.map(|()| None),
        }
    }

    /// From now on, hands out only what satisfies every rule that matches its source, whenever it
    /// was cached. If a rule's file is of no use, nothing changes. This blocks.
    pub fn require(&self, rules: &[SignatureRule]) -> Result<(), Error> {
        self.context.signature_policy.replace(rules)
    }

    /// A number that rises whenever a rule or one of its files changes. This blocks.
    pub fn rules_edition(&self) -> u64 {
        self.context.signature_policy.generation()
    }

    /// Judges an image by the signatures in the cache. `digests` are those of its index and its
    /// manifest, as far as it has them. This blocks.
    pub fn approval(&self, source: &Source, digests: &[Digest]) -> Result<Approval, Error> {
        self.context.signature_policy.verify_cached(source, digests)
    }

    /// The same, after asking the registry and its mirrors for more, unless the policy forbids.
    /// If they fail, and the signatures in the cache will not do, the error is theirs.
    pub async fn seek_approval(
        &self,
        request: &Request,
        digests: &[Digest],
    ) -> Result<Approval, Error> {
        let (signature_policy, source, subjects) =
            (self.context.signature_policy.clone(), request.source.clone(), digests.to_vec());
        let is_asked = signature_policy.covers(&source)
            && self.context.may_ask(request)
            && self.context.check_request(request).is_ok();
        let (signatures, failure) = match source.reference().filter(|_| is_asked) {
            Some(reference) => {
                let pull = self.unshared_pull(request);
                pull.with_pull_permit(|| fetch_all_signatures(&pull, reference, digests)).await?
            }
            None => (SignatureSet::default(), None),
        };
        let verified =
            blocking(move || signature_policy.verify_and_store(&source, &subjects, signatures))
                .await;
        verified.map_err(|refusal| failure.unwrap_or(refusal))
    }
}
