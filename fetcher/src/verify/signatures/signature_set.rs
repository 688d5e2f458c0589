//! The signatures that are known for an image, as the exact manifests and blobs that carry them.

use std::collections::{BTreeMap, HashSet};

use larder_cache::{Digest, Name, Store};

use crate::error::Error;

/// The manifests and blobs, by the digest of the index or manifest that they are attached to. A
/// digest that is absent was never looked up.
#[derive(Clone, Default)]
pub(crate) struct SignatureSet(BTreeMap<Digest, Vec<String>>);

impl SignatureSet {
    /// Stores the signatures in the cache. This blocks.
    pub(crate) fn save(self, store: &Store, name: &Name) -> Result<(), Error> {
        for (subject, documents) in self.0 {
            store.keep_evidence(name, subject, documents)?;
        }
        Ok(())
    }

    /// Adds signatures and keeps the older ones, since a mirror or a layout may have only some.
    pub(crate) fn add(&mut self, subject: Digest, newer: Vec<String>) {
        let older = self.0.remove(&subject).unwrap_or_default();
        let (mut seen, mut size) = (HashSet::new(), 0);
        let distinct = newer.into_iter().chain(older).filter(|text| seen.insert(Digest::of(text)));
        let fitting = distinct.take_while(|text| {
            size += text.len();
            size <= 2 * MAX_SIGNATURE_BYTES
        });
        self.0.insert(subject, fitting.collect());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn has_documents(&self) -> bool {
        self.0.values().any(|documents| !documents.is_empty())
    }

    /// Each subject with its documents, newest first.
    pub(crate) fn by_subject(&self) -> impl Iterator<Item = (Digest, &[String])> {
        self.0.iter().map(|(subject, documents)| (*subject, &documents[..]))
    }
}

/// The limit for one search. A keyless signature has about 10,000 bytes.
pub(crate) const MAX_SIGNATURE_BYTES: usize = 2 << 20;
