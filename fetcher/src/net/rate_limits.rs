//! Keeps all requests away from a host that has answered 429.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::error::{Error, RetryHint};

/// The current pause of each `host[:port]`.
pub(super) struct RateLimits(Mutex<LruCache<String, Backoff>>);

struct Backoff {
    until: Instant,
    /// How many pauses in a row have ended in another 429.
    repeats: usize,
}

impl Default for RateLimits {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_HOSTS)))
    }
}

impl RateLimits {
    /// Fails while the host must not be asked, with the time that is left.
    pub(super) fn check(&self, host: &str) -> Result<(), Error> {
        let until = self.0.lock().get(host).map(|backoff| backoff.until);
        match until.map(|until| until.duration_since(Instant::now())) {
            None | Some(Duration::ZERO) => Ok(()),
            Some(left) => {
                let mut error =
                    Error::temporary(format!("{host} answered 429 Too Many Requests earlier"));
                error.retry_hint = RetryHint::RetryAfter(left);
                Err(error)
            }
        }
    }

    /// Records a 429, and returns how long the host is now left alone.
    pub(super) fn on_429(&self, host: &str, retry_after: Option<Duration>) -> Duration {
        let (mut hosts, now) = (self.0.lock(), Instant::now());
        let (repeats, left) = match hosts.get(host) {
            // Requests that were in flight together count once.
            Some(last) if now < last.until => (last.repeats, last.until - now),
            Some(last) if now < last.until + MAX_PAUSE => (last.repeats + 1, Duration::ZERO),
            _ => (0, Duration::ZERO),
        };
        let own = Duration::from_secs(PAUSES[repeats.min(PAUSES.len() - 1)]);
        let asked = retry_after.filter(|asked| !asked.is_zero());
        let pause = asked.unwrap_or(own).min(MAX_PAUSE).max(left);
        hosts.put(host.to_owned(), Backoff { until: now + pause, repeats });
        pause
    }

    /// Records that the host has served a request which counts against its limit.
    pub(super) fn on_success(&self, host: &str) {
        let mut hosts = self.0.lock();
        if hosts.peek(host).is_some_and(|backoff| backoff.until <= Instant::now()) {
            hosts.pop(host);
        }
    }
}

/// In seconds. The first two get a pull past a limit on bursts. The rest suit a used-up quota.
const PAUSES: [u64; 7] = [1, 2, 60, 120, 240, 480, 900];
/// A wrong `Retry-After` must not keep a host away for days.
const MAX_PAUSE: Duration = Duration::from_secs(3600);
const MAX_HOSTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_until_the_host_serves_again() {
        let limits = RateLimits::default();
        for seconds in [1, 2, 60, 120, 240, 480, 900, 900] {
            let pause = Duration::from_secs(seconds);
            for _in_flight_together in 0..3 {
                assert_eq!(limits.on_429("a", None), pause);
            }
            limits.on_success("a");
            assert_eq!(limits.check("a").unwrap_err().retry_hint, RetryHint::RetryAfter(pause));
            assert_eq!(limits.check("b"), Ok(()));
            advance(pause).await;
            assert_eq!(limits.check("a"), Ok(()));
        }
        limits.on_success("a");
        assert_eq!(limits.on_429("a", None).as_secs(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_sets_the_pause_up_to_an_hour() {
        for (asked, pause) in [(0, 1), (7, 7), (1800, 1800), (u64::MAX, 3600)] {
            let asked = Some(Duration::from_secs(asked));
            assert_eq!(RateLimits::default().on_429("a", asked).as_secs(), pause);
        }
    }
}
