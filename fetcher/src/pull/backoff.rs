//! Backs off from failing sources, so that repeated requests do not multiply their load.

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
            // For example a refused certificate, which a rotation may fix at any moment.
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

    /// The source's last error, while its backoff lasts.
    pub(crate) fn active_error(&self, request: &Request) -> Option<Error> {
        self.get(request).filter(|last| Instant::now() < last.until).map(|last| last.error)
    }

    /// Whether the source's backoff is still running or has only just ended.
    pub(crate) fn is_recent(&self, request: &Request) -> bool {
        self.get(request).is_some_and(|last| Instant::now() < last.until + RECENT)
    }

    /// Waits for a short backoff to end. Returns the last error instead if the backoff is long, or
    /// if that failure came after the caller `arrived`.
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

/// The URL and the request's Secret. A Secret that is not synced must not fail requests that do not
/// name it.
type Key = (Digest, Option<String>);

fn key(request: &Request) -> Key {
    (request.source.name().key(), request.secret.clone())
}

const BACKOFF: Duration = Duration::from_secs(1);
/// A wrong `Retry-After` must not keep a source away for days.
const MAX_BACKOFF: Duration = Duration::from_secs(300);
const RECENT: Duration = Duration::from_secs(30);
const CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
