//! Documents that vouch for a manifest, such as its signatures. The store only keeps them.

use std::{collections::HashSet, fs};

use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Name, Store, lease, temp};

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
        let json = serde_json::to_vec(&Evidence { subject, documents });
        let file = temp::write(&self.layout, json.map_err(Into::into))?;
        let _lock = self.lock()?;
        temp::rename(file, &self.layout.evidence.path(&name.alias(&subject)))?;
        self.layout.evidence.sync()
    }

    pub(crate) fn drop_evidence_but(&self, subjects: &HashSet<Digest>) -> Result<(), Error> {
        let shelf = &self.layout.evidence;
        for key in shelf.keys()? {
            // Its record may be on its way.
            let is_new =
                shelf.metadata(&key)?.is_some_and(|it| it.modified().is_ok_and(lease::is_live));
            if !is_new && self.read_evidence(&key).is_none_or(|it| !subjects.contains(&it.subject))
            {
                shelf.remove(&key)?;
            }
        }
        Ok(())
    }

    fn read_evidence(&self, key: &Digest) -> Option<Evidence> {
        serde_json::from_slice(&fs::read(self.layout.evidence.path(key)).ok()?).ok()
    }
}
