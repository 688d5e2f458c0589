//! The signature rules, as callers see them.

use larder_cache::Digest;

use crate::{
    Approval, Error, Fetcher, Request, SignatureRule, Source, blocking,
    oci::{ask_in_turn, endorse},
    pull::Pull,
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
        self.0.rules.recall(self.store(), source, digests)
    }

    /// The same, but if those do not satisfy a rule, it asks the registry, unless the policy forbids.
    pub async fn seek_approval(
        &self,
        request: &Request,
        digests: &[Digest],
    ) -> Result<Approval, Error> {
        let (fetcher, source, subjects) = (self.clone(), request.source.clone(), digests.to_vec());
        let known = blocking(move || fetcher.approval(&source, &subjects)).await;
        let is_settled = known.as_ref().is_ok_and(|approval| approval.warning.is_none());
        let reference = request.source.reference().filter(|_| self.0.may_ask(request));
        let Some(reference) = reference.filter(|_| !is_settled) else { return known };
        self.0.allow(request)?;
        let pull = &Pull::apart(&self.0, request);
        let ask = |mut session| async move { endorse(pull, &mut session, digests.to_vec()).await };
        let dossier = ask_in_turn(pull, reference, ask).await?;
        let (rules, source, subjects) =
            (self.0.rules.clone(), request.source.clone(), digests.to_vec());
        pull.on_store(move |store| rules.file(store, &source, &subjects, dossier)).await
    }
}
