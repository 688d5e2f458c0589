//! Which digests of a cached image a signature may name.

use larder_cache::{Digest, Entry};

use crate::request::Source;

/// The digests that a signature may name, outermost first.
pub(crate) fn subjects(source: &Source, entry: &Entry) -> Vec<Digest> {
    index_digest(source, entry).into_iter().chain(entry.manifest).collect()
}

/// The entry may be a tag's, while a URL that names the manifest does not pass through its index.
pub(crate) fn index_digest(source: &Source, entry: &Entry) -> Option<Digest> {
    entry.index.filter(|_| source.digest() != entry.manifest)
}
