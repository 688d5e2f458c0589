//! Reads processor time. Trials are limited by processor time, so a busy machine changes no
//! verdict.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(crate) fn of_process() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

pub(super) fn of_thread() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
