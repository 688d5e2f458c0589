//! Makes Istio and Higress pull each release a second time.
//!
//! Their proxies pull once when a resource changes, from any replica. A replica whose watch lags, or
//! which is slow to get the release, still serves the earlier one, and the proxy would keep that. So
//! the record names a time at which the leader changes the resource again.

use std::time::{Duration, SystemTime};

use crate::resource::Record;

/// What the leader has seen of its gate while a second pull is to come.
#[derive(Clone, Copy, Default)]
pub(super) enum SecondPull {
    #[default]
    AsRecorded,
    /// A pull that the gate refused would stop the traffic of proxies that have the release.
    Blocked,
    /// The gate can serve the release again, but other replicas may need longer.
    PutOffUntil(SystemTime),
}

impl SecondPull {
    /// Takes note of whether the gate can serve the release, and says whether the mesh should pull.
    pub(super) fn is_due(
        &mut self,
        at: Option<SystemTime>,
        can_serve: bool,
        now: SystemTime,
    ) -> bool {
        *self = match *self {
            _ if at.is_none() => Self::AsRecorded,
            _ if !can_serve => Self::Blocked,
            Self::Blocked => Self::PutOffUntil(now + Record::SECOND_PULL_DELAY),
            other => other,
        };
        let is_clear = match *self {
            Self::AsRecorded => true,
            Self::Blocked => false,
            Self::PutOffUntil(until) => until <= now,
        };
        is_clear && at.is_some_and(|at| at <= now)
    }
}

/// How long to wait before asking again.
pub(super) fn time_left(record: &Record) -> Option<Duration> {
    let left = record.second_pull_at?.duration_since(SystemTime::now());
    // A tenant can write any time.
    Some(left.map_or(OVERDUE_INTERVAL, |left| left.min(Record::SECOND_PULL_DELAY)))
}

const OVERDUE_INTERVAL: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_comes_at_its_time_or_once_the_gate_has_been_able_to_serve_for_as_long() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let first_due = |blocked: std::ops::Range<u64>| {
            let mut pull = SecondPull::default();
            (0..1000).find(|now| pull.is_due(Some(at(90)), !blocked.contains(now), at(*now)))
        };
        assert_eq!(
            [0..0, 10..20, 80..300, 80..1000].map(first_due),
            [Some(90), Some(110), Some(390), None]
        );
    }
}
