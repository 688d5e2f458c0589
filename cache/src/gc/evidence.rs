//! Removes the signatures of manifests that are no longer cached.

use std::{collections::HashSet, fs, path::Path};

use crate::{
    Digest, Error,
    disk::{lease, temp},
    store::{Store, evidence::Evidence},
};

impl Store {
    /// Removes the evidence under `key`, if the alias with the same key is gone. The caller has the
    /// cache's lock.
    pub(super) fn remove_evidence(&self, key: &Digest) -> Result<(), Error> {
        if self.may_be_orphaned(key)? {
            let is_new = |path: &Path| Ok(!fs::metadata(path).is_ok_and(is_old));
            temp::remove_unless(&self.paths, &self.paths.evidence.path(key), is_new)?;
        }
        Ok(())
    }

    /// Removes the evidence for digests that no entry has.
    pub(super) fn remove_orphaned_evidence(&self) -> Result<(), Error> {
        let (mut orphans, mut subjects) = (Vec::new(), HashSet::new());
        for key in self.paths.evidence.keys()? {
            if self.may_be_orphaned(&key)?
                && let Ok(json) = fs::read(self.paths.evidence.path(&key))
            {
                let subject =
                    serde_json::from_slice(&json).ok().map(|evidence: Evidence| evidence.subject);
                subjects.extend(subject);
                orphans.push((key, subject));
            }
        }
        if !subjects.is_empty() {
            let visited = self.visit_entries(&self.record_dirs(), |entry| {
                for digest in entry.digests() {
                    subjects.remove(&digest);
                }
            });
            if let Err(error) = visited {
                tracing::debug!(%error, "signatures stay, since a record may need them");
                return Ok(());
            }
        }
        orphans.retain(|(_, subject)| subject.is_none_or(|subject| subjects.contains(&subject)));
        self.in_batches(&orphans, |_, (key, _)| self.remove_evidence(key))
    }

    fn may_be_orphaned(&self, key: &Digest) -> Result<bool, Error> {
        Ok(matches!(self.paths.aliases.metadata(key), Ok(None))
            && self.paths.evidence.metadata(key)?.is_some_and(is_old))
    }
}

/// Evidence is written before its record, so new evidence must stay even without a record.
fn is_old(evidence: fs::Metadata) -> bool {
    !evidence.modified().is_ok_and(lease::is_recent)
}
