//! What each image turned out to hold, so that a bad release or a wrong pin
//! costs one download however often it is asked for.

use std::num::NonZeroUsize;

use larder_cache::Digest;
use lru::LruCache;
use parking_lot::Mutex;

use crate::{Code, Error};

/// From a manifest's digest to its module's.
pub(crate) struct Verdicts(Mutex<LruCache<Digest, Result<Digest, Error>>>);

impl Default for Verdicts {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }
}

impl Verdicts {
    pub(super) fn get(&self, image: &Digest) -> Option<Result<Digest, Error>> {
        self.0.lock().get(image).cloned()
    }

    pub(super) fn note(&self, image: Digest, verdict: Result<Digest, &Error>) {
        // Only these follow from bytes that matched their digests, and so can never change.
        if verdict
            .err()
            .is_none_or(|error| matches!(error.code(), Code::InvalidModule | Code::NoModule))
        {
            self.0.lock().put(image, verdict.map_err(Error::clone));
        }
    }
}

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
