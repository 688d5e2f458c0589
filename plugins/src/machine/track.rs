//! When to try a choice next.

use std::time::Duration;

use tokio::time::Instant;

pub(super) struct Track {
    due: Option<Instant>,
    is_running: bool,
    /// Something changed after the running attempt had begun.
    goes_again: bool,
    failures: u32,
    pub(super) has_ended: bool,
    /// Whether to ask the source even under `IfNotPresent`.
    pub(super) asks_source: bool,
    /// Whether the next attempt runs its trial even if the verdict is stored.
    pub(super) reruns_trial: bool,
}

impl Track {
    pub(super) fn due_at(now: Instant) -> Self {
        Self {
            due: Some(now),
            is_running: false,
            goes_again: false,
            failures: 0,
            has_ended: false,
            asks_source: false,
            reruns_trial: false,
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.due.filter(|_| !self.is_running)
    }

    pub(super) fn may_be_failing(&self) -> bool {
        self.failures > 0 || self.is_running
    }

    /// Whether an attempt is due, which then counts as running.
    pub(super) fn begin(&mut self, now: Instant) -> bool {
        let is_due = self.due().is_some_and(|due| due <= now);
        self.is_running |= is_due;
        is_due
    }

    pub(super) fn hurry(&mut self, now: Instant) {
        (self.due, self.goes_again) = (Some(now), self.is_running);
    }

    /// `chance` is random, from 0 to 1, so that a fleet does not ask in step.
    pub(super) fn succeed(&mut self, now: Instant, interval: Option<Duration>, chance: f64) {
        // A start, an edit and the end of an outage reach a whole fleet at once. Spreading the
        // next attempt over one whole interval makes the load even from then on.
        let is_in_step = !self.has_ended || self.failures > 0;
        let share = if is_in_step { 0.1 + chance } else { 0.9 + 0.2 * chance };
        self.failures = 0;
        self.asks_source &= self.goes_again;
        self.end(now, interval.map(|interval| interval.mul_f64(share)));
    }

    pub(super) fn fail(&mut self, now: Instant, chance: f64) {
        let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(self.failures)).min(LAST_DELAY);
        self.failures = self.failures.saturating_add(1);
        self.end(now, Some(delay.mul_f64(1.0 - 0.2 * chance).max(FIRST_DELAY)));
    }

    fn end(&mut self, now: Instant, delay: Option<Duration>) {
        self.due = if self.goes_again { Some(now) } else { delay.map(|delay| now + delay) };
        (self.is_running, self.goes_again, self.has_ended) = (false, false, true);
    }
}

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LAST_DELAY: Duration = Duration::from_secs(30);
