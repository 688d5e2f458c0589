//! The pause before a failed watch starts again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// An exponential back-off. kube's own does not grow while lists fail.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(MIN_BACKOFF)
    }
}

impl Backoff {
    /// Waits for the next try. `watching_since` is when the API server accepted the watch that has
    /// just ended, if it did.
    pub async fn pause(&mut self, watching_since: Option<Instant>) {
        // Only a lasting watch resets the back-off, since lists may work while watches fail.
        if watching_since.is_some_and(|since| since.elapsed() > MAX_BACKOFF) {
            self.0 = MIN_BACKOFF;
        }
        sleep(self.0.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.0 = (self.0 * 2).min(MAX_BACKOFF);
    }
}

const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
