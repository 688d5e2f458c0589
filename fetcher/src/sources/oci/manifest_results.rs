//! Remembers which module each image holds, or why it holds none. So a bad release or a wrong pin
//! costs one download, however often it is requested.

use std::num::NonZeroUsize;

use larder_cache::Digest;
use lru::LruCache;
use parking_lot::Mutex;

use crate::error::{Code, Error};

/// Maps a manifest's digest to its module's digest.
pub(super) struct ManifestResults(Mutex<LruCache<Digest, Result<Digest, Error>>>);

impl Default for ManifestResults {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl ManifestResults {
    pub(super) fn get(&self, image: &Digest) -> Option<Result<Digest, Error>> {
        self.0.lock().get(image).cloned()
    }

    pub(super) fn record(&self, image: Digest, result: Result<Digest, &Error>) {
        // Only these errors follow from bytes that matched their digests, and so can never change.
        if result
            .err()
            .is_none_or(|error| matches!(error.code(), Code::InvalidModule | Code::NoModule))
        {
            self.0.lock().put(image, result.map_err(Error::clone));
        }
    }
}

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();
