//! Reads evidence, which is the documents that vouch for a manifest, such as its signatures. The
//! store keeps them without checking them.

use std::fs;

use serde::{Deserialize, Serialize};

use super::Store;
use crate::{Digest, disk::record::Name};

/// The file format. Later releases must read it, so fields are only ever added.
#[derive(Serialize, Deserialize)]
pub(crate) struct Evidence {
    pub(crate) subject: Digest,
    pub(crate) documents: Vec<String>,
}

impl Store {
    /// The documents that were stored for the index or manifest `subject`, in the scope of `name`.
    /// A damaged file counts as absent.
    pub fn evidence(&self, name: &Name, subject: &Digest) -> Option<Vec<String>> {
        let json = fs::read(self.paths.evidence.path(&name.alias(subject))).ok()?;
        Some(serde_json::from_slice::<Evidence>(&json).ok()?.documents)
    }
}
