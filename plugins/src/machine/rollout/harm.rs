//! Acts on what Envoy reports: rolls back a new version that does harm, and has a crashed plugin
//! that fails open started again.

use std::{collections::BTreeSet, time::Duration};

use larder_cache::Digest;
use tokio::time::Instant;

use super::{Machine, canary_rule::find_harm};
use crate::model::{Counts, FailStrategy, Hang, Harm, Observation, Proxy, Version, VersionTag};

/// The crashes that Envoy has reported since the sidecar started.
#[derive(Default)]
pub(in crate::machine) struct Crashes {
    /// One crash may be reported as a failed request, as a restart, or as both.
    failed: u64,
    restarted: u64,
    /// The id of the version that crashed last.
    version: Option<Digest>,
    /// How often the sidecar has had crashed VMs replaced, and when it last did.
    reloads: u32,
    reloaded_at: Option<Instant>,
    /// When an Envoy last replaced one version by another.
    switched_at: Option<Instant>,
    /// Until this time, crashes may still be those of a crashed version that has just been replaced.
    ignored_until: Option<Instant>,
}

impl Machine {
    pub(crate) fn crash_count(&self) -> u64 {
        let Crashes { failed, restarted, reloads, .. } = self.crashes;
        failed.max(restarted).saturating_add(reloads.into())
    }

    pub(crate) fn reloads(&self) -> u32 {
        self.crashes.reloads
    }

    pub(in crate::machine) fn on_observations(
        &mut self,
        observations: Vec<Observation>,
        now: Instant,
    ) {
        let fails_open = self.saved_state.slot.fail_strategy == FailStrategy::Open;
        for observation in observations {
            match observation {
                Observation::Sampled(tag, counts) => self.count(tag, counts),
                Observation::Unsplit => self.rollout.has_unsplit_requests = true,
                // Such a plugin fails no request, so another one crashed on its reply.
                Observation::Failed(_) | Observation::FailedUntagged(_) if fails_open => {}
                Observation::Failed(tag) => {
                    self.crashes.failed += 1;
                    self.blame(tag);
                }
                Observation::FailedUntagged(began) => {
                    self.crashes.failed += 1;
                    // A request keeps the version with which it began, and Envoy sends its ACK before
                    // a crashed worker has switched.
                    let Crashes { switched_at, ignored_until, .. } = self.crashes;
                    if switched_at.max(ignored_until).is_none_or(|at| at <= began) {
                        self.blame_loaded_version();
                    }
                }
                Observation::Restarted(count) => {
                    self.crashes.restarted = self.crashes.restarted.saturating_add(count);
                    if self.crashes.ignored_until.is_none_or(|until| until <= now) {
                        self.blame_loaded_version();
                    }
                }
                Observation::Skipped(tag) => {
                    self.reload(tag, now);
                    self.blame(tag);
                }
            }
        }
        let has_crashed = self.saved_state.published().is_some_and(|it| it.record.has_crashed);
        if has_crashed && self.obstacle_to_rollback().is_none() {
            self.roll_back_automatically(Harm::Crash, "it crashed in Envoy", now);
        }
        let [canary, baseline] = &self.rollout.counts;
        if let Some(why) =
            self.canary().and_then(|(percent, ..)| find_harm(canary, baseline, percent))
        {
            self.roll_back_automatically(Harm::Canary, &why, now);
        }
    }

    /// Envoy has had a hang, which began no later than `hung_by`.
    pub(in crate::machine) fn on_hang(&mut self, hang: Hang, hung_by: Instant, now: Instant) {
        if self.rollout_period().is_some_and(|period| period.includes(hung_by)) {
            // A hang takes its time to show, in which the watch may have ended.
            let ended = self.ended_rollout.take().map(|(rollout, _)| rollout);
            self.saved_state.rollout = self.saved_state.rollout.take().or(ended);
            self.mark_crashed(self.saved_state.latest().map(Version::id));
            if self.obstacle_to_rollback().is_none() {
                let why = match hang {
                    Hang::Worker => "Envoy stopped responding while it ran, and then ended",
                    Hang::Requests => "requests got stuck in Envoy's filters while it ran",
                };
                self.roll_back_automatically(Harm::Hang, why, now);
            }
        }
    }

    /// Why a crash of the published version does not roll it back. Whoever can crash a plugin must
    /// not gain more by that than the version that ran a few minutes ago.
    pub(crate) fn obstacle_to_rollback(&self) -> Option<&'static str> {
        let saved = &self.saved_state;
        let Some((new, baseline)) = saved.latest().zip(saved.baseline()) else {
            return Some("it is not being watched");
        };
        let is_signed = |version: &Version| !version.signatures.signers.is_empty();
        if baseline.record.has_crashed {
            Some("the version before it has crashed too")
        } else if is_signed(new) && !is_signed(baseline) {
            Some("the version before it is not signed")
        } else if !baseline.is_publishable() || self.todays_values(baseline).is_err() {
            Some("the version before it cannot run now")
        } else {
            None
        }
    }

    /// Call this before `proxies` takes the place of the known ones, so that a late report about the
    /// version before is not held against the one that Envoy has now.
    pub(in crate::machine) fn note_switch(&mut self, proxies: &[Proxy], now: Instant) {
        let ids = |proxies: &[Proxy]| -> BTreeSet<_> {
            proxies.iter().filter_map(|proxy| Some(proxy.loaded.label()?.id)).collect()
        };
        let (before, after) = (ids(&self.proxies), ids(proxies));
        if !before.is_empty() && !after.is_subset(&before) {
            self.crashes.switched_at = Some(now);
        }
        let mut gone = before.difference(&after);
        if self.crashes.version.is_some_and(|id| gone.any(|prefix| prefix.matches(&id))) {
            self.crashes.ignored_until = Some(now + REPORT_DELAY);
        }
    }

    fn roll_back_automatically(&mut self, harm: Harm, why: &str, now: Instant) {
        if let Some(rollout) = self.saved_state.rollout.take() {
            self.roll_back(rollout.baseline, Some((harm, why)), now);
        }
    }

    /// Adds to the counts of the canary or of its baseline, if they are from the current step.
    fn count(&mut self, tag: VersionTag, counts: Counts) {
        let is_this_step = self.canary().is_some_and(|(percent, ..)| percent == tag.percent);
        let rollout = self.saved_state.rollout.iter().filter(|_| is_this_step);
        let ids = rollout.flat_map(|rollout| [rollout.version, rollout.baseline]);
        for (_, total) in ids.zip(&mut self.rollout.counts).filter(|(id, _)| tag.id.matches(id)) {
            *total += counts;
        }
    }

    fn blame(&mut self, tag: VersionTag) {
        let id = self.saved_state.versions.iter().map(Version::id).find(|id| tag.id.matches(id));
        self.mark_crashed(id);
        self.count(tag, Counts { requests: 1, crashes: 1, ..Counts::default() });
    }

    /// Beside a baseline that is known to crash, it could be either version, so neither is blamed.
    fn blame_loaded_version(&mut self) {
        if !self.canary().is_some_and(|(_, baseline, _)| baseline.record.has_crashed) {
            let id =
                self.saved_state.versions.iter().map(Version::id).find(|id| self.is_loaded(*id));
            self.mark_crashed(id);
        }
    }

    fn mark_crashed(&mut self, id: Option<Digest>) {
        if let Some(position) = id.and_then(|id| self.saved_state.position_of(id)) {
            self.saved_state.versions[position].record.has_crashed = true;
            self.crashes.version = id;
        }
    }

    /// Requests go on skipping the plugin until it is reloaded, so a report that comes too early is
    /// followed by others.
    fn reload(&mut self, tag: VersionTag, now: Instant) {
        let Crashes { reloads, reloaded_at, .. } = &mut self.crashes;
        if tag.reloads == *reloads && reloaded_at.is_none_or(|at| at + RELOAD_INTERVAL <= now) {
            (*reloads, *reloaded_at) = (reloads.wrapping_add(1), Some(now));
        }
    }
}

/// How long Envoy's statistics may take to arrive.
const REPORT_DELAY: Duration = Duration::from_secs(2);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
