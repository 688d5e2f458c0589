//! Ends a download that is too slow ever to finish.

use std::time::Duration;

/// Only time spent waiting for the server counts, not time in a queue or on the disk.
pub(super) struct MinRate {
    period: Duration,
    waited: Duration,
    received: usize,
}

impl MinRate {
    pub(super) fn new(silence_timeout: Duration) -> Self {
        Self { period: silence_timeout, waited: Duration::ZERO, received: 0 }
    }

    /// Counts a piece of the body, and says whether the rate is still high enough.
    pub(super) fn record(&mut self, bytes: usize, waited: Duration) -> bool {
        self.received += bytes;
        self.waited += waited;
        if self.received >= BYTES_PER_PERIOD {
            *self = Self::new(self.period);
        }
        self.waited <= self.period
    }
}

/// By default that is 68 bytes a second, so a link of 9,600 bit/s still carries 16 downloads.
pub(super) const BYTES_PER_PERIOD: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_ends_even_after_a_burst_and_a_slow_link_does_not() {
        let second = Duration::from_secs(1);
        let mut min_rate = MinRate::new(15 * second);
        assert!((0..10_000).all(|_| min_rate.record(75, second)));
        assert!(min_rate.record(1 << 20, second));
        assert_eq!((0..100).position(|_| !min_rate.record(1, 3 * second)), Some(5));
    }
}
