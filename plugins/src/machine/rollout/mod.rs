//! Moves a new version through its rollout: the steps of its canary, and then the watch.

mod canary_rule;
mod harm;

use std::time::{Duration, SystemTime};

use larder_cache::Digest;
use tokio::time::Instant;

pub(super) use self::harm::Crashes;
use super::Machine;
use crate::{
    model::{
        CanaryStatus, Counts, Failure, Period, Phase, Rollout, RolloutStatus, Values, Version,
    },
    text::{short_digest, timestamp},
};

/// What is known of the rollout under way besides its saved part. After a restart, a step therefore
/// begins again.
#[derive(Default)]
pub(in crate::machine) struct RolloutState {
    /// The new version's id and its share of requests, which the next three fields are about.
    step: Option<(Digest, u8)>,
    /// How much of the step or the watch had passed at that moment.
    elapsed: Option<(Duration, Instant)>,
    /// The sampled requests of the new version, and those of the baseline.
    pub(in crate::machine) counts: [Counts; 2],
    pub(in crate::machine) has_unsplit_requests: bool,
    /// When an Envoy was first seen to run the new version.
    pub(in crate::machine) running_since: Option<Instant>,
}

impl Machine {
    /// During a canary: the new version's share of requests, and the baseline with its values. The
    /// values are `None` until they have been read.
    pub(crate) fn canary(&self) -> Option<(u8, &Version, Option<Values>)> {
        let (rollout, published) =
            (self.saved_state.rollout.as_ref()?, self.saved_state.published()?);
        let Phase::Canary { percent, .. } = rollout.phase else { return None };
        let baseline = self.saved_state.baseline().filter(|it| it.is_publishable())?;
        let values = self.values_beside(baseline, published).transpose().ok()?;
        (published.id() == rollout.version).then_some((percent, baseline, values))
    }

    pub(crate) fn rollout_status(&self, now: Instant) -> Option<RolloutStatus> {
        let (rollout, baseline) =
            (self.saved_state.rollout.as_ref()?, self.saved_state.baseline()?);
        let canary = match (rollout.phase, self.canary()) {
            (Phase::Canary { step, percent }, Some(_)) => Some(CanaryStatus {
                percent,
                step: step + 1,
                steps: self.spec.as_ref().map_or(step + 1, |spec| spec.rollout.steps.len()),
                counts: self.rollout.counts[0],
                baseline_counts: self.rollout.counts[1],
            }),
            _ => None,
        };
        let left = self.phase_ends_at().map(|end| end.saturating_duration_since(now));
        let until = left.map(|left| timestamp(SystemTime::now() + left));
        Some(RolloutStatus { baseline: baseline.module.hex(), until, canary })
    }

    /// The time in which a hang would be held against the published version. A version that has been
    /// blamed once has none, so that the next hang is put down to another plugin.
    pub(crate) fn rollout_period(&self) -> Option<Period> {
        let saved = &self.saved_state;
        let version =
            saved.latest().filter(|it| !it.record.has_crashed && !saved.scope.is_disabled)?;
        match (&saved.rollout, &self.ended_rollout) {
            (Some(_), _) => Some(Period { since: self.rollout.running_since?, until: None }),
            (None, Some((ended, period))) if ended.version == version.id() => Some(*period),
            (None, _) => None,
        }
    }

    /// Whether Envoy gives the canary none of its requests, because it draws no random value before
    /// the plugin. Such a step would prove nothing.
    pub(crate) fn is_split_broken(&self) -> bool {
        let RolloutState { counts: [canary, baseline], has_unsplit_requests, .. } = &self.rollout;
        self.canary().is_some_and(|(percent, ..)| {
            let expected = baseline.requests * u64::from(percent) / 100;
            canary.requests == 0 && (*has_unsplit_requests || expected >= 30)
        })
    }

    /// Call this just before `version` is published in the place of another. `is_chosen` is true if
    /// the operator has asked for it, and it then gets no canary.
    ///
    /// A version that has run before needs no rollout. But one that was rolled back gets another if
    /// it returns by itself, as it does after `refresh --force`.
    pub(in crate::machine) fn begin_rollout(&mut self, version: &mut Version, is_chosen: bool) {
        let saved = self.saved_state.version(version.id());
        let is_trusted = saved.is_some_and(|it| is_chosen || !it.record.is_rolled_back);
        let is_new = !is_trusted && !version.is_fallback;
        version.record.has_crashed &= !is_new;
        if let Some(Rollout { version: canary, phase: Phase::Canary { .. }, .. }) =
            self.saved_state.rollout.take()
        {
            self.abandon_canary(canary, version);
        }
        let (Some(spec), Some(baseline)) = (&self.spec, self.good_version().filter(|_| is_new))
        else {
            return;
        };
        let phase = match spec.rollout.steps.first() {
            Some(first) if !is_chosen && !baseline.is_fallback => {
                Phase::Canary { step: 0, percent: first.percent }
            }
            _ if spec.rollout.watch.is_zero() => return,
            _ => Phase::Watch { since: None },
        };
        self.saved_state.rollout =
            Some(Rollout { version: version.id(), baseline: baseline.id(), phase });
    }

    /// A canary that never had all traffic is nothing to go back to, so it does not stay saved.
    fn abandon_canary(&mut self, id: Digest, successor: &Version) {
        if let Some(position) = self.saved_state.position_of(id) {
            let canary = self.saved_state.versions.remove(position);
            let successor = successor.module.hex();
            let detail = format!("replaced by {} while it was a canary", short_digest(&successor));
            self.record_refused(&canary, &Failure::held_back(detail));
        }
    }

    /// Gives the new version all traffic. Its watch follows.
    pub(in crate::machine) fn finish_canary(&mut self) {
        if let Some(Rollout { phase: phase @ Phase::Canary { .. }, .. }) =
            &mut self.saved_state.rollout
        {
            *phase = Phase::Watch { since: None };
        }
    }

    /// Brings the rollout up to date with the versions, the Envoys and the time. Call this after
    /// every event.
    pub(in crate::machine) fn sync_rollout(&mut self, now: Instant) {
        let saved = &self.saved_state;
        let is_latest =
            saved.rollout.as_ref().map(|it| it.version) == saved.latest().map(Version::id);
        let has_baseline = saved.baseline().is_some_and(|it| !it.record.is_rolled_back);
        self.saved_state.rollout.take_if(|_| !is_latest || !has_baseline);

        self.sync_clock(now);
        let is_due = self.phase_ends_at().is_some_and(|end| end <= now);
        let Some((rollout, spec)) = self.saved_state.rollout.as_mut().zip(self.spec.as_ref())
        else {
            return;
        };
        if let Phase::Canary { step, .. } = rollout.phase {
            let step = step + usize::from(is_due);
            // The step is looked up every time, since an edit may have changed or removed it.
            rollout.phase = match spec.rollout.steps.get(step) {
                Some(next) => Phase::Canary { step, percent: next.percent },
                None => Phase::Watch { since: None },
            };
            if is_due {
                let RolloutState { step, running_since, .. } = self.rollout;
                self.rollout = RolloutState { step, running_since, ..RolloutState::default() };
            }
        } else if is_due {
            let period = self.rollout.running_since.map(|since| Period { since, until: Some(now) });
            self.ended_rollout = self.saved_state.rollout.take().zip(period);
        }
        let is_unwatched = |it: &mut Rollout| matches!(it.phase, Phase::Watch { .. });
        self.saved_state.rollout.take_if(|it| is_unwatched(it) && spec.rollout.watch.is_zero());
        self.sync_clock(now);
        if self.saved_state.rollout.is_none() {
            self.drop_old_versions();
        }
    }

    /// When the step or the watch ends, if it has begun.
    pub(in crate::machine) fn phase_ends_at(&self) -> Option<Instant> {
        let (spec, (elapsed, at)) = (&self.spec.as_ref()?.rollout, self.rollout.elapsed?);
        let duration = match self.saved_state.rollout.as_ref()?.phase {
            Phase::Canary { step, .. } => spec.steps.get(step)?.duration,
            Phase::Watch { .. } => spec.watch,
        };
        Some(at + duration.saturating_sub(elapsed))
    }

    /// Whether an Envoy has loaded the version with this id.
    pub(in crate::machine) fn is_loaded(&self, id: Digest) -> bool {
        self.proxies.iter().any(|it| it.loaded.label().is_some_and(|label| label.id.matches(&id)))
    }

    /// Time without an Envoy proves nothing. So a step begins again when the last Envoy leaves, and
    /// the watch begins when the first one runs the version.
    fn sync_clock(&mut self, now: Instant) {
        let is_loaded =
            self.saved_state.rollout.as_ref().is_some_and(|it| self.is_loaded(it.version));
        let is_idle =
            self.proxies.is_empty() || self.saved_state.scope.is_disabled || self.is_split_broken();
        let Some(rollout) = &mut self.saved_state.rollout else {
            return self.rollout = RolloutState::default();
        };
        let state = &mut self.rollout;
        let step = match rollout.phase {
            Phase::Canary { percent, .. } => Some((rollout.version, percent)),
            Phase::Watch { .. } => Some((rollout.version, 100)),
        };
        if state.step != step {
            let is_same_version = state.step.is_some_and(|(id, _)| id == rollout.version);
            let running_since = state.running_since.filter(|_| is_same_version);
            *state = RolloutState { step, running_since, ..RolloutState::default() };
        }
        state.running_since = state.running_since.or(is_loaded.then_some(now));
        state.elapsed = match &mut rollout.phase {
            Phase::Canary { .. } if is_idle => None,
            Phase::Canary { .. } => state.elapsed.or(Some((Duration::ZERO, now))),
            Phase::Watch { since: None } if !is_loaded => None,
            Phase::Watch { since } => state.elapsed.or_else(|| {
                Some((since.get_or_insert_with(SystemTime::now).elapsed().unwrap_or_default(), now))
            }),
        };
    }
}
