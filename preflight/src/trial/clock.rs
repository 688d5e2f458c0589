//! The time that a plugin reads.

use std::time::{Duration, SystemTime};

use super::cpu_time;

pub(super) struct Clock {
    began: SystemTime,
    /// How far the clock was advanced, so that timers fire without waiting.
    skipped: Duration,
    /// If set, the clock goes by the plugin's fuel and not by processor time, so that the same run
    /// reads the same times again. A unit of fuel takes a nanosecond.
    fuel: Option<u64>,
}

impl Clock {
    /// A clock that stands still while the trial waits for the processor.
    pub(super) fn of_processor() -> Self {
        let began = SystemTime::now() - cpu_time::of_thread();
        Self { began, skipped: Duration::ZERO, fuel: None }
    }

    pub(super) fn of_fuel(began: SystemTime) -> Self {
        Self { began, skipped: Duration::ZERO, fuel: Some(0) }
    }

    pub(super) fn note_used_fuel(&mut self, used: u64) {
        self.fuel = self.fuel.map(|_| used);
    }

    pub(super) fn skip(&mut self, time: Duration) {
        self.skipped += time;
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.fuel.map_or_else(cpu_time::of_thread, Duration::from_nanos) + self.skipped
    }

    /// Nanoseconds since 1970.
    pub(super) fn now(&self) -> u64 {
        let began = self.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        (began + self.elapsed()).as_nanos() as u64
    }
}
