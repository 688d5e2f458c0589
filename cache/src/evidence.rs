//! Documents that vouch for a manifest, such as its signatures. The store only keeps them.

use std::{collections::HashSet, fs};

use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Name, Store, error::DiskResult, lease};

/// The file format. Later releases must read it, so fields are only ever added.
#[derive(Serialize, Deserialize)]
struct Evidence {
    subject: Digest,
    documents: Vec<String>,
}

impl Store {
    /// What was kept for an index or a manifest in the scope of `name`.
    /// A damaged file counts as absent.
    pub fn evidence(&self, name: &Name, subject: &Digest) -> Option<Vec<String>> {
        Some(self.read_evidence(&name.alias(subject))?.documents)
    }

    /// Replaces that. It stays for a minute, and then for as long as an entry has the digest.
    pub fn keep_evidence(
        &self,
        name: &Name,
        subject: Digest,
        documents: Vec<String>,
    ) -> Result<(), Error> {
        let path = self.layout.evidence.path(&name.alias(&subject));
        let json = serde_json::to_vec(&Evidence { subject, documents });
        let json = json.map_err(Into::into).doing("write", &path)?;
        let writer = self.writer(&[]);
        match self.entry_by_digest(name, &subject) {
            // Nobody drops the evidence of a cached image, so the lock is not needed.
            Some(entry) => {
                let keep = [entry.module];
                let writer = self.writer(&keep).without_waiting();
                writer.rename(writer.write_temp(&json)?, &path)?
            }
            None => {
                let file = writer.write_temp(&json)?;
                writer.under(&self.lock()?).rename(file, &path)?
            }
        };
        self.layout.evidence.sync()
    }

    /// Drops the evidence that has the key of an alias which is gone. The caller has the lock.
    pub(crate) fn drop_evidence(&self, key: &Digest) -> Result<(), Error> {
        if self.may_be_orphaned(key)? {
            self.layout.evidence.remove(key)?;
        }
        Ok(())
    }

    /// Drops the evidence whose subject no entry has.
    pub(crate) fn drop_orphaned_evidence(&self) -> Result<(), Error> {
        let (mut orphans, mut subjects) = (Vec::new(), HashSet::new());
        for key in self.layout.evidence.keys()? {
            if self.may_be_orphaned(&key)?
                && let Ok(json) = fs::read(self.layout.evidence.path(&key))
            {
                let subject = serde_json::from_slice(&json).ok().map(|it: Evidence| it.subject);
                subjects.extend(subject);
                orphans.push((key, subject));
            }
        }
        if !subjects.is_empty() {
            let visited = self.visit_entries(&self.name_shelves(), |entry| {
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
        self.in_batches(&orphans, |_, (key, _)| self.drop_evidence(key))
    }

    fn may_be_orphaned(&self, key: &Digest) -> Result<bool, Error> {
        // The record of new evidence may be on its way.
        let is_old = |file: fs::Metadata| !file.modified().is_ok_and(lease::is_live);
        Ok(matches!(self.layout.aliases.metadata(key), Ok(None))
            && self.layout.evidence.metadata(key)?.is_some_and(is_old))
    }

    fn read_evidence(&self, key: &Digest) -> Option<Evidence> {
        serde_json::from_slice(&fs::read(self.layout.evidence.path(key)).ok()?).ok()
    }
}
