//! Which digests of a cached image a signature may name.

use larder_cache::{Digest, Entry};

use crate::request::Source;

/// The digests that a signature may name: the index, then the manifest.
pub(crate) fn subjects(source: &Source, entry: &Entry) -> Vec<Digest> {
    index_digest(source, entry).into_iter().chain(entry.manifest).collect()
}

/// The entry's index, unless the URL names the manifest directly. Such a URL may share a tag's
/// entry, but does not pass through the tag's index.
pub(crate) fn index_digest(source: &Source, entry: &Entry) -> Option<Digest> {
    entry.index.filter(|_| source.digest() != entry.manifest)
}
