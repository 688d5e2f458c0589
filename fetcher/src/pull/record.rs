//! Reads and amends what the cache has on record about the origin of a module.

use larder_cache::{Digest, Provenance, Store};

use super::{LOG_TARGET, Pull};
use crate::{error::Error, request::Answer};

impl Pull<'_> {
    /// Reads the provenance of an answer from the cache. Its manifests begin with the one that the
    /// URL names, and are empty if the record has just been replaced.
    pub(crate) async fn provenance(&self, answer: &Answer) -> Result<Provenance, Error> {
        let name = self.request.source.name().clone();
        let outermost = answer.index.or(answer.manifest).unwrap_or(answer.module.digest);
        let manifest = answer.manifest;
        self.with_store(move |store| {
            let by_digest = [Some(outermost), manifest].into_iter().flatten();
            let entries = (store.entry(&name).into_iter())
                .chain(by_digest.filter_map(|digest| store.entry_by_digest(&name, &digest)))
                .filter(|entry| entry.manifest == manifest && entry.has_digest(&outermost));
            let mut records = entries.filter_map(|entry| store.provenance(&name, &entry));
            let mut provenance = records.next().unwrap_or_default();
            // A second tag of one image is recorded without a download.
            provenance.packaging =
                provenance.packaging.take().or_else(|| records.find_map(|it| it.packaging));
            let manifests = provenance.manifests.into_iter();
            provenance.manifests = manifests.skip_while(|it| Digest::of(it) != outermost).collect();
            Ok(provenance)
        })
        .await
    }

    /// Changes the URL's record, if it still describes `answer`. The caller must hold the URL's
    /// lock. A failure only costs a later request, so a full or read-only disk is no error.
    pub(crate) async fn amend_record(
        &self,
        answer: &Answer,
        change: impl FnOnce(&mut Provenance) + Send + 'static,
    ) {
        let (name, answer) = (self.request.source.name().clone(), answer.clone());
        let amend = move |store: &Store| {
            let entry = store.entry(&name).filter(|entry| {
                (entry.module, entry.manifest) == (answer.module.digest, answer.manifest)
            });
            if let Some(mut provenance) = entry.and_then(|entry| store.provenance(&name, &entry)) {
                change(&mut provenance);
                store.link(&answer.module, &name, provenance)?;
            }
            Ok(())
        };
        if let Err(error) = self.with_store(amend).await {
            tracing::debug!(target: LOG_TARGET, %error, "the record is not updated");
        }
    }
}
