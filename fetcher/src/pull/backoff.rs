//! Remembers failing sources, so that lookups do not multiply the load on them.

use std::{num::NonZeroUsize, time::Duration};

use larder_cache::Digest;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{
    error::{Code, Error, RetryHint},
    request::Request,
};

pub(crate) struct SourceBackoff(Mutex<LruCache<Key, LastFailure>>);

#[derive(Clone)]
struct LastFailure {
    error: Error,
    since: Instant,
    until: Instant,
}

impl Default for SourceBackoff {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl SourceBackoff {
    pub(crate) fn record(&self, request: &Request, failure: Option<&Error>) {
        let Some(error) = failure.filter(|error| error.code() == Code::Unavailable) else {
            self.0.lock().pop(&key(request));
            return;
        };
        let backoff = match error.retry_hint {
            RetryHint::RetryAfter(asked) => asked.clamp(BACKOFF, MAX_BACKOFF),
            // Such as a refused certificate, which a rotation may mend at any moment.
            _ => BACKOFF / 4,
        };
        let since = Instant::now();
        self.0
            .lock()
            .put(key(request), LastFailure { error: error.clone(), since, until: since + backoff });
    }

    pub(crate) fn forget(&self, request: &Request) {
        self.0.lock().pop(&key(request));
    }

    /// The last error, while the source is being left alone.
    pub(crate) fn active_error(&self, request: &Request) -> Option<Error> {
        self.get(request).filter(|last| Instant::now() < last.until).map(|last| last.error)
    }

    pub(crate) fn is_recent(&self, request: &Request) -> bool {
        self.get(request).is_some_and(|last| Instant::now() < last.until + RECENT)
    }

    /// Sits out a short rest. A long one, or a failure that came after the
    /// caller `arrived`, is the caller's answer too.
    pub(crate) async fn wait(&self, request: &Request, arrived: Instant) -> Result<(), Error> {
        match self.get(request) {
            Some(last) if last.since > arrived || last.until > Instant::now() + BACKOFF => {
                Err(last.error)
            }
            Some(last) => {
                sleep_until(last.until).await;
                Ok(())
            }
            None => Ok(()),
        }
    }

    fn get(&self, request: &Request) -> Option<LastFailure> {
        self.0.lock().get(&key(request)).cloned()
    }
}

/// A Secret that is not synced is no failure for those who do not name it.
type Key = (Digest, Option<String>);

fn key(request: &Request) -> Key {
    (request.source.name().key(), request.secret.clone())
}

const BACKOFF: Duration = Duration::from_secs(1);
/// A wrong `Retry-After` must not keep a source away for days.
const MAX_BACKOFF: Duration = Duration::from_secs(300);
const RECENT: Duration = Duration::from_secs(30);
const CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
