//! Collects what Envoy's reports say about each plugin, until it is time to pass that on.
//!
//! The access log shows a crash at once, and names the filter that first answered the request. That
//! is the wrong one if another plugin crashed on that answer. The statistics always name the right
//! plugin, but only once its worker has had another request. So each waits a little for the other.

use std::{collections::BTreeMap, time::Duration};

use larder_plugins::{Counts, Observation, VersionTag};
use tokio::time::Instant;

use super::stuck_requests::StuckRequests;

#[derive(Default)]
pub(super) struct Findings {
    pub(super) stuck: StuckRequests,
    /// Samples and skips, by plugin. They are passed on together, at `samples_due`.
    samples: BTreeMap<String, Vec<Observation>>,
    samples_due: Option<Instant>,
    suspects: BTreeMap<String, Suspect>,
    /// The plugin that Envoy restarted last, and when that was reported.
    last_restart: Option<(String, Instant)>,
    /// When statistics last arrived.
    last_flush: Option<Instant>,
}

/// The evidence that a plugin has crashed.
struct Suspect {
    since: Instant,
    /// The versions that the access log blames.
    failed: Vec<VersionTag>,
    /// When the last failed request began, of those that name no version.
    untagged: Option<Instant>,
    restarts: u64,
}

impl Findings {
    pub(super) fn add_sample(
        &mut self,
        plugin: &str,
        tag: VersionTag,
        counts: Counts,
        now: Instant,
    ) {
        let total = self.samples_of(plugin, now).iter_mut().find_map(|known| match known {
            Observation::Sampled(own, total) if *own == tag => Some(total),
            _ => None,
        });
        match total {
            Some(total) => *total += counts,
            None => push_new(self.samples_of(plugin, now), Observation::Sampled(tag, counts)),
        }
    }

    /// For an observation that says no more when it is repeated.
    pub(super) fn add_once(&mut self, plugin: &str, observation: Observation, now: Instant) {
        push_new(self.samples_of(plugin, now), observation);
    }

    /// `began` is when the failed request began.
    pub(super) fn add_failure(
        &mut self,
        plugin: &str,
        tag: Option<VersionTag>,
        began: Instant,
        now: Instant,
    ) {
        let suspect = self.suspect(plugin, now);
        match tag {
            Some(tag) => push_new(&mut suspect.failed, tag),
            None => suspect.untagged = suspect.untagged.max(Some(began)),
        }
    }

    /// Call this for every Wasm filter, since any of them may explain a failed request.
    pub(super) fn add_restarts(
        &mut self,
        plugin: &str,
        count: u64,
        is_declared: bool,
        now: Instant,
    ) {
        self.last_restart = Some((plugin.to_owned(), now));
        if is_declared {
            let suspect = self.suspect(plugin, now);
            suspect.restarts = suspect.restarts.saturating_add(count);
        }
    }

    /// Call this after the restarts of that flush have been added.
    pub(super) fn on_flush(&mut self, now: Instant) {
        self.last_flush = Some(now);
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.suspects.values().map(|it| it.due(self.last_flush)).chain(self.samples_due).min()
    }

    pub(super) fn take_due(&mut self, now: Instant) -> BTreeMap<String, Vec<Observation>> {
        let mut due = match self.samples_due.take_if(|due| *due <= now) {
            Some(_) => std::mem::take(&mut self.samples),
            None => BTreeMap::new(),
        };
        for (plugin, suspect) in
            self.suspects.extract_if(.., |_, it| it.due(self.last_flush) <= now)
        {
            let is_explained = (self.last_restart.as_ref()).is_some_and(|(other, at)| {
                *other != plugin && *at + WAIT_FOR_STATISTICS >= suspect.since
            });
            if suspect.restarts > 0 || !is_explained {
                let restarted =
                    (suspect.restarts > 0).then_some(Observation::Restarted(suspect.restarts));
                let failed = suspect.failed.into_iter().map(Observation::Failed);
                let failed = failed.chain(suspect.untagged.map(Observation::FailedUntagged));
                due.entry(plugin).or_default().extend(failed.chain(restarted));
            }
        }
        due
    }

    fn samples_of(&mut self, plugin: &str, now: Instant) -> &mut Vec<Observation> {
        self.samples_due.get_or_insert(now + SAMPLE_DELAY);
        self.samples.entry(plugin.to_owned()).or_default()
    }

    fn suspect(&mut self, plugin: &str, now: Instant) -> &mut Suspect {
        let new = Suspect { since: now, failed: Vec::new(), untagged: None, restarts: 0 };
        self.suspects.entry(plugin.to_owned()).or_insert(new)
    }
}

impl Suspect {
    fn due(&self, last_flush: Option<Instant>) -> Instant {
        // Envoy's main thread sends the statistics, and none while it is busy, as with loading a module.
        let is_flush_late = last_flush.is_some_and(|at| at < self.since + WAIT_FOR_STATISTICS / 2);
        let wait = match self.restarts {
            0 if is_flush_late => WAIT_FOR_LATE_STATISTICS,
            0 => WAIT_FOR_STATISTICS,
            _ => WAIT_FOR_ACCESS_LOG,
        };
        self.since + wait
    }
}

fn push_new<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if list.len() < MAX_VERSIONS && !list.contains(&item) {
        list.push(item);
    }
}

/// Each is twice the interval at which Envoy sends that report.
const WAIT_FOR_STATISTICS: Duration = Duration::from_secs(1);
const WAIT_FOR_ACCESS_LOG: Duration = Duration::from_millis(200);
/// A longer wait would keep a release that has crashed for too long.
const WAIT_FOR_LATE_STATISTICS: Duration = Duration::from_secs(4);
/// Each of Envoy's workers reports for itself, and this merges their samples.
const SAMPLE_DELAY: Duration = Duration::from_millis(20);
const MAX_VERSIONS: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    /// Each report is a time in milliseconds, a plugin, and whether it is from the statistics.
    /// `flushes` are the times of all statistics. Returns when each plugin is told of a crash.
    fn blamed(reports: &[(u64, &str, bool)], flushes: &[u64]) -> Vec<(u64, String)> {
        let (mut findings, start, mut blamed) = (Findings::default(), Instant::now(), Vec::new());
        for time in (0..5000).step_by(100) {
            let now = start + Duration::from_millis(time);
            for &(_, plugin, is_restart) in reports.iter().filter(|report| report.0 == time) {
                match is_restart {
                    true => findings.add_restarts(plugin, 1, plugin != "foreign", now),
                    false => findings.add_failure(plugin, None, now, now),
                }
            }
            if flushes.contains(&time) {
                findings.on_flush(now);
            }
            blamed.extend(findings.take_due(now).into_keys().map(|plugin| (time, plugin)));
        }
        assert_eq!(findings.next_due(), None);
        blamed
    }

    #[test]
    fn either_report_is_enough_and_the_statistics_overrule_the_access_log() {
        let cases: [(&[_], &[(u64, &str)]); _] = [
            (&[(0, "a", false)], &[(1000, "a")]),
            (&[(0, "a", true)], &[(200, "a")]),
            (&[(0, "a", false), (400, "a", true)], &[(400, "a")]),
            (&[(0, "a", false), (400, "b", true)], &[(600, "b")]),
            (&[(0, "b", true), (100, "a", false)], &[(200, "b")]),
            (&[(0, "a", false), (400, "foreign", true)], &[]),
            (&[(0, "a", false), (300, "a", true), (300, "b", true)], &[(300, "a"), (500, "b")]),
            (&[(0, "b", true), (2000, "a", false)], &[(200, "b"), (3000, "a")]),
        ];
        for (reports, expected) in cases {
            let expected: Vec<_> = expected.iter().map(|&(at, it)| (at, it.to_owned())).collect();
            assert_eq!(blamed(reports, &[]), expected, "{reports:?}");
        }
    }

    #[test]
    fn late_statistics_are_awaited_so_that_a_good_plugin_is_not_blamed() {
        let failure = (100, "a", false);
        assert_eq!(blamed(&[failure], &[0, 500, 1000, 1500]), [(1100, "a".into())]);
        assert_eq!(blamed(&[failure], &[0, 2500]), [(2500, "a".into())]);
        assert_eq!(blamed(&[failure, (2500, "b", true)], &[0, 2500]), [(2700, "b".into())]);
        assert_eq!(blamed(&[failure], &[0]), [(4100, "a".into())]);
    }
}
