//! Retries with exponential backoff.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::error::{Error, RetryHint};

/// The retries that are left for one step of a pull.
pub(crate) struct RetryBudget {
    pauses: ExponentialBackoff,
    total: usize,
    longest_wait: Duration,
    was_too_slow: bool,
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self::new(5, Duration::from_secs(30))
    }
}

impl RetryBudget {
    /// A small budget, for a mirror that has another server to fall back on.
    pub(crate) fn short() -> Self {
        Self::new(2, Duration::from_secs(1))
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::new(self.total, self.longest_wait);
    }

    fn new(total: usize, longest_wait: Duration) -> Self {
        let pauses =
            ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(total - 1);
        Self { pauses: pauses.with_jitter().build(), total, longest_wait, was_too_slow: false }
    }

    /// Waits until the next attempt is due, or returns the error if there will be no further
    /// attempt.
    pub(crate) async fn pause(&mut self, error: Error) -> Result<(), Error> {
        let RetryHint::RetryAfter(asked) = error.retry_hint else {
            return Err(error);
        };
        // One new connection may help a slow download. More would only keep other downloads
        // waiting.
        if error.is_too_slow && std::mem::replace(&mut self.was_too_slow, true) {
            return Err(error.with_note("raise silenceTimeout if the link really is that slow"));
        }
        if asked > self.longest_wait {
            return Err(
                error.with_note(format_args!("it is left alone for {:.0} s", asked.as_secs_f64()))
            );
        }
        let Some(pause) = self.pauses.next() else {
            return Err(error.with_note(format_args!("gave up after {} attempts", self.total)));
        };
        tracing::debug!(%error, "trying again");
        // Add the jittered pause, so that pulls with the same `Retry-After` do not return together.
        tokio::time::sleep(asked + pause).await;
        Ok(())
    }
}

const FIRST_PAUSE: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_and_end_after_five_attempts() {
        let mut retries = RetryBudget::default();
        for least in [100, 200, 400, 800] {
            let start = Instant::now();
            retries.pause(Error::temporary("reset")).await.unwrap();
            assert!((least..=2 * least + 1).contains(&start.elapsed().as_millis()));
        }
        assert!(retries.pause(Error::temporary("reset")).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_is_awaited_up_to_a_bound() {
        let asking = |seconds| {
            let mut error = Error::temporary("429");
            error.retry_hint = RetryHint::RetryAfter(Duration::from_secs(seconds));
            error
        };
        let start = Instant::now();
        RetryBudget::default().pause(asking(30)).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), 30);
        assert!(
            RetryBudget::default()
                .pause(asking(31))
                .await
                .unwrap_err()
                .to_string()
                .contains("31 s")
        );
    }
}
