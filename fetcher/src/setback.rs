//! Remembers failing sources, so that lookups do not multiply the load on them.

use std::{num::NonZeroUsize, time::Duration};

use larder_cache::Digest;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{Code, Error, Request, error::Recourse};

pub(crate) struct Setbacks(Mutex<LruCache<Key, Setback>>);

#[derive(Clone)]
struct Setback {
    error: Error,
    since: Instant,
    until: Instant,
}

impl Default for Setbacks {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }
}

impl Setbacks {
    pub(crate) fn note(&self, request: &Request, failure: Option<&Error>) {
        let Some(error) = failure.filter(|error| error.code() == Code::Unavailable) else {
            self.0.lock().pop(&key(request));
            return;
        };
        let rest = match error.recourse {
            Recourse::Retry(asked) => asked.clamp(REST, MAX_REST),
            // Such as a refused certificate, which a rotation may mend at any moment.
            _ => REST / 4,
        };
        let since = Instant::now();
        self.0
            .lock()
            .put(key(request), Setback { error: error.clone(), since, until: since + rest });
    }

    pub(crate) fn forget(&self, request: &Request) {
        self.0.lock().pop(&key(request));
    }

    /// The last error, while the source is being left alone.
    pub(crate) fn in_force(&self, request: &Request) -> Option<Error> {
        self.get(request)
            .filter(|setback| Instant::now() < setback.until)
            .map(|setback| setback.error)
    }

    pub(crate) fn is_recent(&self, request: &Request) -> bool {
        self.get(request).is_some_and(|setback| Instant::now() < setback.until + RECENT)
    }

    /// Sits out a short rest. A long one, or a failure that came after the
    /// caller `arrived`, is the caller's answer too.
    pub(crate) async fn wait_out(&self, request: &Request, arrived: Instant) -> Result<(), Error> {
        match self.get(request) {
            Some(setback) if setback.since > arrived || setback.until > Instant::now() + REST => {
                Err(setback.error)
            }
            Some(setback) => {
                sleep_until(setback.until).await;
                Ok(())
            }
            None => Ok(()),
        }
    }

    fn get(&self, request: &Request) -> Option<Setback> {
        self.0.lock().get(&key(request)).cloned()
    }
}

/// A Secret that is not synced is no failure for those who do not name it.
type Key = (Digest, Option<String>);

fn key(request: &Request) -> Key {
    (request.source.name().key(), request.secret.clone())
}

const REST: Duration = Duration::from_secs(1);
/// A wrong `Retry-After` must not keep a source away for days.
const MAX_REST: Duration = Duration::from_secs(300);
const RECENT: Duration = Duration::from_secs(30);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
