//! Makes every decision about one plugin: which version is published, and what to try when.
//!
//! The machine does no I/O. Its reconciler sends it events, and carries out what it decides.
//! `publish_decision` decides whether a new version goes to Envoy.

mod attempts;
mod denial;
mod events;
mod fail_strategy;
mod history;
mod lower_tags;
mod nack;
mod offers;
mod publish_decision;
mod releases;
mod rollback;
mod rollout;
mod schedule;
mod values;

use std::{path::PathBuf, sync::Arc};

use larder_cache::{Digest, DigestPrefix};
use tokio::time::Instant;

pub(crate) use self::{
    events::{Attempt, Candidate, Event, Role, TrialProblem},
    releases::releases,
    values::ValuesTrial,
};
use self::{
    lower_tags::LowerTags,
    rollout::{Crashes, RolloutState},
    schedule::Schedule,
    values::ValuesState,
};
use crate::model::{
    Failure, Period, PluginSpec, Proxy, Readings, RelayOrigin, RelayedSpec, Rollout, SavedState,
    State, Version,
};

/// The state machine of one plugin.
pub(crate) struct Machine {
    /// `None` once the plugin is removed. Its versions then stay, for proxies that still use them.
    spec: Option<Arc<PluginSpec>>,
    saved_state: SavedState,
    denied: Arc<[DigestPrefix]>,
    proxies: Vec<Proxy>,
    wanted_schedule: Schedule,
    fallback_schedule: Schedule,
    lower_tags: LowerTags,
    /// The wanted version, if it was pulled but is not published because of its trial, a rollback
    /// or a NACK. `larder promote` publishes it.
    held_back: Option<Version>,
    /// Whether the last attempt found a release that may not run. A rollback does not count.
    is_wanted_refused: bool,
    /// Increases when the attempts under way should be cancelled.
    epoch: u64,
    /// When the first attempt for this spec times out. The attempt keeps running, but the plugin
    /// reports an error and may try its fallback.
    overdue_at: Option<Instant>,
    /// Whether nothing is published yet and the first attempts are still under way.
    is_pending: bool,
    /// Until this time, a denied version stays published if there is no other version and an
    /// attempt may still find one.
    grace_until: Option<Instant>,
    /// Why the source could not confirm the published version.
    warning: Option<String>,
    fallback_failure: Option<Failure>,
    readings: Readings,
    values: ValuesState,
    rollout: RolloutState,
    /// The last rollout that ran to its end.
    ended_rollout: Option<(Rollout, Period)>,
    crashes: Crashes,
    cause: &'static str,
    random: fastrand::Rng,
}

impl Machine {
    pub(crate) fn new(
        mut saved_state: SavedState,
        spec: Option<Arc<PluginSpec>>,
        denied: Arc<[DigestPrefix]>,
        now: Instant,
        random: fastrand::Rng,
    ) -> Self {
        saved_state.relayed.take_if(|_| spec.is_some());
        let mut machine = Self {
            spec: None,
            saved_state,
            denied: Arc::new([]),
            proxies: Vec::new(),
            wanted_schedule: Schedule::due_at(now),
            fallback_schedule: Schedule::due_at(now),
            lower_tags: LowerTags::default(),
            held_back: None,
            is_wanted_refused: false,
            epoch: 0,
            overdue_at: None,
            is_pending: false,
            grace_until: None,
            warning: None,
            fallback_failure: None,
            readings: Readings::default(),
            values: ValuesState::default(),
            rollout: RolloutState::default(),
            ended_rollout: None,
            crashes: Crashes::default(),
            cause: "start",
            random,
        };
        machine.configure(spec, denied, now);
        machine.on_denial(now);
        // At a start, drop a denied version at once. The grace period only protects running proxies.
        machine.grace_until = None;
        machine.advance(now);
        if machine.saved_state.published().is_none() && machine.spec.is_some() {
            (machine.is_pending, machine.saved_state.last_error) = (true, None);
        }
        machine.sync_values(now);
        machine.sync_rollout(now);
        machine.cause = "start";
        machine
    }

    /// Updates the plugin's state for one event.
    pub(crate) fn handle(&mut self, event: Event, now: Instant) {
        let mut before = self.saved_state.published().map(Version::id);
        match event {
            Event::Configured(None, denied) if self.saved_state.relayed.is_some() => {
                self.configure(self.spec.clone(), denied, now);
            }
            Event::Configured(spec, denied) => {
                self.saved_state.relayed = None;
                self.configure(spec, denied, now);
                // A new fail strategy changes the id, but it is still the version that was published.
                before = self.saved_state.published().map(Version::id);
                self.values.version = self.values.version.and(before);
            }
            Event::Denied(denied) => self.configure(self.spec.clone(), denied, now),
            Event::Relayed(both) => self.on_relayed_spec(both.0, both.1, now),
            Event::TagsListed(tags) => self.on_tags_listed(tags),
            Event::Finished(role, result) => self.on_attempt_finished(role, *result, now),
            Event::Proxies(proxies) => self.on_proxies(proxies, now),
            Event::Acked(accepted) => {
                self.saved_state.accepted = accepted;
                self.drop_old_versions();
            }
            Event::Nacked(id, node, message) => self.on_nack(id, &node, &message, now),
            Event::Unavailable(module, failure) => {
                self.on_withdrawal(|version| version.module == module, "lost", failure, now);
                self.set_path(module, None);
            }
            Event::Restored(module, path) => {
                self.set_path(module, Some(path));
                if self.saved_state.published().map(Version::id) != before {
                    self.cause = "restored";
                    self.wanted_schedule.retry_now(now);
                }
            }
            Event::Refresh(force) => {
                if force {
                    self.saved_state.rejections.clear();
                    // A release that was promoted and then rolled back has to pass its trial.
                    for Version { record, .. } in &mut self.saved_state.versions {
                        record.is_promoted &= !record.is_rolled_back;
                    }
                    self.retry_values();
                    self.restart_attempts(now);
                }
                for schedule in [&mut self.wanted_schedule, &mut self.fallback_schedule] {
                    schedule.retry_now(now);
                    schedule.asks_source = true;
                    schedule.reruns_trial |= force;
                }
            }
            Event::RepairFailed => [&mut self.wanted_schedule, &mut self.fallback_schedule]
                .into_iter()
                .for_each(|schedule| schedule.retry_now(now)),
            Event::Rollback(target) => self.roll_back(target, None, now),
            Event::Promote => self.promote(),
            Event::ConditionsChanged => self.retry_failing_attempts(now),
            Event::SignaturesVerified(statuses) => {
                let versions = self.saved_state.versions.iter_mut();
                versions
                    .zip(statuses)
                    .for_each(|(version, signatures)| version.signatures = signatures);
                // An attempt under way may have passed the old rules.
                self.restart_attempts(now);
                self.on_denial(now);
            }
            Event::Untrusted(id, failure) => {
                if let Some(position) = self.saved_state.position_of(id) {
                    self.saved_state.versions[position].signatures.refusal = Some(failure);
                    self.on_denial(now);
                }
            }
            Event::ValuesRead(readings) => self.on_readings(readings, now),
            Event::ValuesTried(both) => self.on_values_tried(both.0, both.1, now),
            Event::ValuesNacked(revision) => self.on_values_nack(revision),
            Event::Observed(observations) => self.on_observations(observations, now),
            Event::Hung(hang, hung_by) => self.on_hang(hang, hung_by, now),
            Event::Tick => {}
        }
        self.advance(now);
        self.sync_values(now);
        self.sync_rollout(now);
        self.record_change(before);
    }

    /// When to send [`Event::Tick`] and call [`Self::begin_due_attempt`].
    pub(crate) fn next_wake(&self) -> Option<Instant> {
        let fallback = self.fallback_schedule.due().filter(|_| self.needs_fallback());
        let times = [
            self.next_attempt_at(),
            fallback,
            self.overdue_at,
            self.grace_until,
            self.values_trial_at(),
            self.phase_ends_at(),
        ];
        times.into_iter().flatten().min()
    }

    pub(crate) fn state(&self) -> State {
        let has_problem = self.saved_state.last_error.is_some() || self.values.problem.is_some();
        match self.saved_state.published() {
            Some(_) if self.running().is_none() => match self.values.problem {
                Some(_) => State::Failed,
                None => State::Pending,
            },
            Some(running) if running.is_fallback || has_problem => State::Degraded,
            Some(_) => State::Ready,
            None if self.is_pending => State::Pending,
            None => State::Failed,
        }
    }

    /// The last error, followed by the fallback's error if the fallback is needed and has failed
    /// too.
    pub(crate) fn failure(&self) -> Option<Failure> {
        let values = self.values.problem.as_ref();
        let mut failure = self.saved_state.last_error.as_ref().or(values)?.clone();
        if let Some(second) = values.filter(|it| it.detail != failure.detail) {
            failure.detail += &format!("\n{}", second.detail);
        }
        if let Some(second) = self.fallback_failure.as_ref().filter(|_| self.needs_fallback()) {
            failure.detail += &format!("\nthe fallback failed too: {}", second.detail);
        }
        Some(failure)
    }

    pub(crate) fn saved_state(&self) -> &SavedState {
        &self.saved_state
    }

    pub(crate) fn spec(&self) -> Option<&PluginSpec> {
        self.spec.as_deref()
    }

    /// Whether neither the file nor a control plane names the plugin any more.
    pub(crate) fn is_removed(&self) -> bool {
        self.spec.is_none() && self.saved_state.relayed.is_none()
    }

    pub(crate) fn proxies(&self) -> &[Proxy] {
        &self.proxies
    }

    pub(crate) fn is_wanted_refused(&self) -> bool {
        self.is_wanted_refused
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// Why the published version last changed. This is the audit log's `cause`.
    pub(crate) fn cause(&self) -> &'static str {
        self.cause
    }

    /// Takes over a new spec and a new `denyDigests`, and restarts the attempts if the change calls
    /// for that.
    fn configure(
        &mut self,
        spec: Option<Arc<PluginSpec>>,
        denied: Arc<[DigestPrefix]>,
        now: Instant,
    ) {
        if spec != self.spec {
            // Removing a plugin forgets nothing, because the next edit may undo the removal.
            if let Some(spec) = &spec {
                if self.saved_state.apply_fail_strategy(spec)
                    && self.saved_state.published().is_some()
                {
                    self.cause = "wanted";
                }
                self.saved_state.slot = spec.wanted.settings.slot;
                self.saved_state.scope = spec.scope.clone();
            }
            self.overdue_at = spec.as_ref().map(|it| now + it.first_attempt_timeout);
            self.spec = spec;
            self.drop_old_versions();
            self.restart_attempts(now);
        }
        if denied != self.denied {
            self.denied = denied;
            if self.saved_state.last_error.is_some() {
                self.restart_attempts(now);
            }
            self.on_denial(now);
        }
    }

    fn on_relayed_spec(
        &mut self,
        origin: RelayOrigin,
        RelayedSpec { slot, spec, .. }: RelayedSpec,
        now: Instant,
    ) {
        self.saved_state.relayed = Some(origin);
        let is_new = self.spec.is_none() && self.saved_state.published().is_none();
        self.configure(spec.clone().ok(), self.denied.clone(), now);
        match spec {
            Ok(_) if is_new => (self.is_pending, self.saved_state.last_error) = (true, None),
            Ok(_) => {}
            Err(failure) => {
                (self.saved_state.slot, self.saved_state.last_error) = (slot, Some(failure))
            }
        }
    }

    fn set_path(&mut self, module: Digest, path: Option<PathBuf>) {
        let versions =
            self.saved_state.versions.iter_mut().filter(|version| version.module == module);
        versions.for_each(|version| version.path.clone_from(&path));
    }

    /// The version that is published, or will be once a denied one has gone.
    fn good_version(&self) -> Option<&Version> {
        let mut versions = self.saved_state.versions.iter();
        versions.find(|version| version.is_publishable() && version.denial(&self.denied).is_none())
    }

    /// The version that a new release would replace. Envoy may run it even if its module is missing.
    fn current(&self) -> Option<&Version> {
        let mut versions = self.saved_state.versions.iter();
        versions.find(|it| !it.record.is_rolled_back && it.denial(&self.denied).is_none())
    }
}

#[cfg(test)]
mod tests;
