//! Works out when requests began to get stuck in Envoy's filters.
//!
//! A release is to blame only if that began while it ran. So stuck requests that follow each other
//! closely are one *run*, and only the start of the run is held against a release.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Default)]
pub(super) struct StuckRequests {
    run: Option<Run>,
    /// Requests that began before this are explained by a release that has been blamed.
    explained_until: Option<Instant>,
    is_new: bool,
}

/// The times are those at which its first and its last request began.
struct Run {
    first: Instant,
    last: Instant,
    count: u32,
}

impl StuckRequests {
    /// Envoy reports a request when it ends, so they come in any order.
    pub(super) fn add(&mut self, began: Instant) {
        if self.explained_until.is_some_and(|until| began < until) {
            return;
        }
        self.run.take_if(|run| began > run.last + MAX_GAP);
        let run = self.run.get_or_insert(Run { first: began, last: began, count: 0 });
        *run = Run {
            first: run.first.min(began),
            last: run.last.max(began),
            count: run.count.saturating_add(1),
        };
        self.is_new = true;
    }

    /// If there is news, and enough of it: the time by which requests had begun to get stuck.
    pub(super) fn take_onset(&mut self) -> Option<Instant> {
        let run = self.run.as_ref().filter(|run| run.count >= MIN_REQUESTS)?;
        std::mem::take(&mut self.is_new).then_some(run.first + ACK_DELAY)
    }

    /// A release has been blamed. If requests still get stuck once it has gone, that is a new run.
    pub(super) fn explain(&mut self, now: Instant) {
        *self = Self { explained_until: Some(now + ROLLBACK_TIME), ..Self::default() };
    }
}

const MIN_REQUESTS: u32 = 3;
const MAX_GAP: Duration = Duration::from_secs(60);
/// A version may get requests a moment before the sidecar has read that Envoy runs it.
const ACK_DELAY: Duration = Duration::from_secs(1);
/// Envoy needs seconds to load a large plugin.
const ROLLBACK_TIME: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_start_of_a_run_of_three_counts_and_a_rollback_explains_the_rest() {
        let (start, mut stuck) = (Instant::now(), StuckRequests::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        let onset_after = |stuck: &mut StuckRequests, times: &[u64]| {
            times.iter().for_each(|time| stuck.add(at(*time)));
            stuck.take_onset().map(|onset| (onset - ACK_DELAY - start).as_secs())
        };
        assert_eq!(onset_after(&mut stuck, &[0, 1, 100, 200, 300, 301]), None);
        assert_eq!(onset_after(&mut stuck, &[290]), Some(290));
        assert_eq!(onset_after(&mut stuck, &[]), None);
        assert_eq!(onset_after(&mut stuck, &[350, 400, 450]), Some(290));
        stuck.explain(at(460));
        assert_eq!(onset_after(&mut stuck, &[300, 455, 461, 469]), None);
        assert_eq!(onset_after(&mut stuck, &[471, 472, 473]), Some(471));
    }
}
