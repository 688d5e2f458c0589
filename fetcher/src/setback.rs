//! Remembers failing sources, so that lookups do not multiply the load on them.

use std::{num::NonZeroUsize, time::Duration};

use larder_cache::{Digest, Name};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{Code, Error, error::Recourse};

pub(crate) struct Setbacks(Mutex<LruCache<Digest, Setback>>);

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
    pub(crate) fn note(&self, name: &Name, failure: Option<&Error>) {
        let Some(error) = failure.filter(|error| error.code() == Code::Unavailable) else {
            self.0.lock().pop(&name.key());
            return;
        };
        let rest = match error.recourse {
            Recourse::Retry(asked) => asked.clamp(REST, MAX_REST),
            // Such as a refused certificate, which a rotation may mend at any moment.
            _ => REST / 4,
        };
        let since = Instant::now();
        self.0.lock().put(name.key(), Setback { error: error.clone(), since, until: since + rest });
    }

    /// The last error, while the source is being left alone.
    pub(crate) fn in_force(&self, name: &Name) -> Option<Error> {
        self.get(name).filter(|setback| Instant::now() < setback.until).map(|setback| setback.error)
    }

    pub(crate) fn is_recent(&self, name: &Name) -> bool {
        self.get(name).is_some_and(|setback| Instant::now() < setback.until + RECENT)
    }

    /// Sits out a short rest. A long one, or a failure that came after the
    /// caller `arrived`, is the caller's answer too.
    pub(crate) async fn wait_out(&self, name: &Name, arrived: Instant) -> Result<(), Error> {
        match self.get(name) {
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

    fn get(&self, name: &Name) -> Option<Setback> {
        self.0.lock().get(&name.key()).cloned()
    }
}

const REST: Duration = Duration::from_secs(1);
/// A wrong `Retry-After` must not keep a source away for days.
const MAX_REST: Duration = Duration::from_secs(300);
const RECENT: Duration = Duration::from_secs(30);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
