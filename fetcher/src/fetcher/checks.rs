//! The methods that set and query the checks: denied digests, admission and signature rules.

use larder_cache::{Digest, DigestPrefix, Module};

use super::Fetcher;
use crate::{
    blocking::blocking,
    error::{Code, Error},
    request::{Admission, Request, SignatureCheck, Source},
    sources::oci::fetch_all_signatures,
    verify::{SignatureRule, SignatureSet},
};

impl Fetcher {
    /// Replaces the list of denied digests. An index, manifest or module on the list is refused.
    pub fn deny(&self, digests: &[DigestPrefix]) {
        self.context.denied.replace(digests.to_vec());
        self.sources.bad_downloads.clear();
    }

    /// From now on, checks modules with `check` in place of [`Options::admission`](crate::Options).
    /// Each module is checked again.
    pub fn replace_admission(&self, check: Admission) {
        self.context.admission.replace(check);
        self.sources.bad_downloads.clear();
    }

    /// Returns why a cached module fails the admission check, or `None` if it passes. This blocks.
    pub fn admission_error(&self, module: &Module) -> Result<Option<Error>, Error> {
        match self.context.admission.admit(module.digest, &module.path) {
            Err(error) if error.code() == Code::IncompatibleModule => Ok(Some(error)),
            other => other.map(|()| None),
        }
    }

    /// From now on, returns only modules that satisfy every rule that matches their source, even if
    /// they are already cached. If a rule's file is unusable, nothing changes. This blocks.
    pub fn require(&self, rules: &[SignatureRule]) -> Result<(), Error> {
        self.context.signature_policy.replace(rules)
    }

    /// A number that rises whenever a rule or one of its files changes. This blocks.
    pub fn signature_generation(&self) -> u64 {
        self.context.signature_policy.generation()
    }

    /// Verifies an image against the signatures in the cache. `digests` are those of its index, if
    /// it has one, and of its manifest. This blocks.
    pub fn verify_signatures(
        &self,
        source: &Source,
        digests: &[Digest],
    ) -> Result<SignatureCheck, Error> {
        self.context.signature_policy.verify_cached(source, digests)
    }

    /// Like [`verify_signatures`](Self::verify_signatures), but first asks the registry and its mirrors for more
    /// signatures, if the pull policy allows. If that fails and the cached signatures do not
    /// suffice, the registry's error is returned.
    pub async fn fetch_signatures(
        &self,
        request: &Request,
        digests: &[Digest],
    ) -> Result<SignatureCheck, Error> {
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
