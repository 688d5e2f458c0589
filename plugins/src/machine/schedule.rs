//! When the next attempt at a module is due.

use std::time::Duration;

use tokio::time::Instant;

pub(super) struct Schedule {
    due: Option<Instant>,
    is_running: bool,
    /// Whether another attempt follows at once, because something changed while this one ran.
    repeats: bool,
    failures: u32,
    /// Whether any attempt has ended since this schedule began.
    pub(super) has_ended: bool,
    /// Whether to ask the source even under `IfNotPresent`.
    pub(super) asks_source: bool,
    /// Whether the next attempt runs its trial even if the verdict is stored.
    pub(super) reruns_trial: bool,
}

impl Schedule {
    pub(super) fn due_at(now: Instant) -> Self {
        Self {
            due: Some(now),
            is_running: false,
            repeats: false,
            failures: 0,
            has_ended: false,
            asks_source: false,
            reruns_trial: false,
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.due.filter(|_| !self.is_running)
    }

    /// Whether the last attempt has failed, or one is running and may still fail.
    pub(super) fn may_be_failing(&self) -> bool {
        self.failures > 0 || self.is_running
    }

    /// Returns whether an attempt is due, and if so marks it as running.
    pub(super) fn begin(&mut self, now: Instant) -> bool {
        let is_due = self.due().is_some_and(|due| due <= now);
        self.is_running |= is_due;
        is_due
    }

    pub(super) fn retry_now(&mut self, now: Instant) {
        (self.due, self.repeats) = (Some(now), self.is_running);
    }

    /// Ends an attempt that succeeded, and plans the next one if there is an `interval`. `jitter`
    /// is random, from 0 to 1, so that the sidecars of a fleet do not all ask at once.
    pub(super) fn succeed(&mut self, now: Instant, interval: Option<Duration>, jitter: f64) {
        // A start, an edit and the end of an outage reach a whole fleet at once. Spreading the
        // next attempt over one whole interval makes the load even from then on.
        let is_synchronised = !self.has_ended || self.failures > 0;
        let share = if is_synchronised { 0.1 + jitter } else { 0.9 + 0.2 * jitter };
        self.failures = 0;
        self.asks_source &= self.repeats;
        self.end(now, interval.map(|interval| interval.mul_f64(share)));
    }

    /// Ends an attempt that failed, and plans a retry with exponential back-off.
    pub(super) fn fail(&mut self, now: Instant, jitter: f64) {
        let delay = MIN_DELAY.saturating_mul(2u32.saturating_pow(self.failures)).min(MAX_DELAY);
        self.failures = self.failures.saturating_add(1);
        self.end(now, Some(delay.mul_f64(1.0 - 0.2 * jitter).max(MIN_DELAY)));
    }

    fn end(&mut self, now: Instant, delay: Option<Duration>) {
        self.due = if self.repeats { Some(now) } else { delay.map(|delay| now + delay) };
        (self.is_running, self.repeats, self.has_ended) = (false, false, true);
    }
}

const MIN_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(30);
