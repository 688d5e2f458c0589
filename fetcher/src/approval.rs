//! The signature rules, as callers see them.

use larder_cache::Digest;

use crate::{
    Approval, Error, Fetcher, Request, SignatureRule, Source, blocking, oci::gather_everywhere,
    pull::Pull, signatures::Dossier,
};

impl Fetcher {
    /// From now on, hands out only what satisfies every rule that matches its source, whenever it
    /// was cached. If a rule's file is of no use, nothing changes. This blocks.
    pub fn require(&self, rules: &[SignatureRule]) -> Result<(), Error> {
        self.0.rules.replace(rules)
    }

    /// A number that rises whenever a rule or one of its files changes. This blocks.
    pub fn rules_edition(&self) -> u64 {
        self.0.rules.number()
    }

    /// Judges an image by the signatures in the cache. `digests` are those of its index and its
    /// manifest, as far as it has them. This blocks.
    pub fn approval(&self, source: &Source, digests: &[Digest]) -> Result<Approval, Error> {
        self.0.rules.recall(source, digests)
    }

    /// The same, after asking the registry and its mirrors for more, unless the policy forbids.
    /// If they fail, and the signatures in the cache will not do, the error is theirs.
    pub async fn seek_approval(
        &self,
        request: &Request,
        digests: &[Digest],
    ) -> Result<Approval, Error> {
        let (rules, source, subjects) =
            (self.0.rules.clone(), request.source.clone(), digests.to_vec());
        let is_asked =
            rules.covers(&source) && self.0.may_ask(request) && self.0.allow(request).is_ok();
        let (dossier, failure) = match source.reference().filter(|_| is_asked) {
            Some(reference) => {
                let pull = Pull::apart(&self.0, request);
                pull.in_turn(|| gather_everywhere(&pull, reference, digests)).await?
            }
            None => (Dossier::default(), None),
        };
        let judged = blocking(move || rules.file(&source, &subjects, dossier)).await;
        judged.map_err(|refusal| failure.unwrap_or(refusal))
    }
}
