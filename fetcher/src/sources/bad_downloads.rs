//! Remembers HTTP downloads that were refused, so that they are not repeated until the file on the
//! server changes.

use std::num::NonZeroUsize;

use larder_cache::{Digest, Provenance};
use lru::LruCache;
use parking_lot::Mutex;

use crate::{
    error::{Code, Error},
    request::Request,
};

pub(crate) struct BadDownloads(Mutex<LruCache<Key, (Provenance, Error)>>);

/// The cache's key for the URL, and the request's pin.
type Key = (Digest, Option<Digest>);

impl Default for BadDownloads {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl BadDownloads {
    pub(crate) fn get(&self, request: &Request) -> Option<(Provenance, Error)> {
        self.0.lock().get(&key(request)).cloned()
    }

    pub(crate) fn record(
        &self,
        request: &Request,
        validators: Provenance,
        failure: Option<&Error>,
    ) {
        use Code::{IncompatibleModule, InvalidModule, NoModule, TooLarge, UntrustedModule};
        let is_permanent = |error: &&Error| match error.code() {
            // `Last-Modified` misses changes within a second, and a pin means that a change is
            // expected.
            Code::ChecksumMismatch => validators.etag.is_some(),
            Code::CacheFull if error.room_needed.is_none() => false,
            Code::CacheFull
            | IncompatibleModule
            | InvalidModule
            | NoModule
            | TooLarge
            | UntrustedModule => validators.etag.is_some() || validators.last_modified.is_some(),
            _ => false,
        };
        match failure.filter(is_permanent) {
            Some(error) => self.0.lock().put(key(request), (validators, error.clone())),
            None => self.0.lock().pop(&key(request)),
        };
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

fn key(request: &Request) -> Key {
    (request.source.name().key(), request.pin)
}

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();
