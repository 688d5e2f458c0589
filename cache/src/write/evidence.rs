//! Stores the documents that vouch for a manifest, such as its signatures.

use crate::{
    Digest, Error,
    disk::record::Name,
    error::DiskResult,
    store::{Store, evidence::Evidence},
};

impl Store {
    /// Replaces the documents that [`evidence`](Self::evidence) returns for `subject`. They stay
    /// for a minute, and after that for as long as some entry has the digest `subject`.
    pub fn keep_evidence(
        &self,
        name: &Name,
        subject: Digest,
        documents: Vec<String>,
    ) -> Result<(), Error> {
        let path = self.paths.evidence.path(&name.alias(&subject));
        let json = serde_json::to_vec(&Evidence { subject, documents });
        let json = json.map_err(Into::into).context("write", &path)?;
        let keep = self.entry_by_digest(name, &subject).map(|entry| entry.module);
        let writer = self.writer(keep.as_slice()).without_waiting();
        writer.rename(writer.write_temp(&json)?, &path)?;
        self.paths.evidence.sync()
    }
}
