//! Decides at the end of an attempt whether its version goes to Envoy.

use larder_fetcher::{Code, Policy};
use larder_preflight::Verdict;
use tokio::time::Instant;

use super::{Candidate, Machine, Role, TrialProblem};
use crate::model::{Failure, SavedState, TrialMode, Version, tag_of};

pub(super) enum Decision {
    /// Publish the version. The failure is a problem that does not block it.
    Publish(Version, Option<Failure>),
    /// Keep the version out until the operator promotes it.
    HoldBack(Version, Failure),
    /// Keep the version out, because the operator has rolled it back.
    RolledBack(Version, Failure),
    Fail(Failure),
}

impl Decision {
    /// Whether the release itself is at fault, so that another one may do better.
    pub(super) fn is_refusal(&self) -> bool {
        match self {
            Self::HoldBack(_, failure) => failure.is_refusal(),
            Self::Fail(failure) => failure.is_refusal() || failure.has_code(Code::NotFound),
            Self::Publish(..) | Self::RolledBack(..) => false,
        }
    }
}

impl Machine {
    /// Decides what to do with an attempt's result, schedules the next attempt, and applies the
    /// decision.
    pub(super) fn on_attempt_finished(
        &mut self,
        role: Role,
        result: Result<Candidate, Failure>,
        now: Instant,
    ) {
        let Some(spec) = self.spec.clone() else { return };
        let source_error =
            result.as_ref().ok().and_then(|candidate| candidate.source_error.clone());
        let lacks_trial = result.as_ref().is_ok_and(|candidate| {
            matches!(candidate.trial_problem, Some(TrialProblem::NotRun(_)))
        });
        let decision = match result {
            Ok(candidate) => self.decide(candidate, role, spec.trial),
            Err(failure) => Decision::Fail(failure),
        };

        match &decision {
            Decision::HoldBack(version, failure) if !lacks_trial => {
                self.record_refused(version, failure);
            }
            Decision::Fail(failure) if failure.is_refusal() => {
                self.record_refused_pull(spec.module_spec(role == Role::Fallback), failure);
            }
            _ => {}
        }
        let is_confirmed = !lacks_trial && source_error.is_none();
        match role {
            Role::Wanted => {
                self.schedule_next(role, &decision, is_confirmed, now);
                self.on_highest_tag_decided(&decision);
                self.apply_wanted(decision, source_error);
            }
            Role::LowerTag => self.on_lower_tag_decided(decision, now),
            Role::Fallback => {
                self.schedule_next(role, &decision, is_confirmed, now);
                self.apply_fallback(decision);
            }
        }
    }

    /// `is_confirmed` is false if the source did not answer, or the trial could not be run.
    fn schedule_next(&mut self, role: Role, decision: &Decision, is_confirmed: bool, now: Instant) {
        let Some(spec) = &self.spec else { return };
        let (is_done, asks_source) = match decision {
            Decision::Publish(..) => (true, false),
            // A rollback is no failure, so the source is not asked more often while a version runs.
            Decision::RolledBack(..) => (self.saved_state.published().is_some(), true),
            Decision::HoldBack(_, failure) | Decision::Fail(failure) => {
                (false, failure.is_module_fault)
            }
        };
        let is_fallback = role == Role::Fallback;
        let schedule =
            if is_fallback { &mut self.fallback_schedule } else { &mut self.wanted_schedule };
        if is_done && is_confirmed {
            let polls = spec.module_spec(is_fallback).policy() == Policy::Always;
            schedule.succeed(now, polls.then_some(spec.refresh_interval), self.random.f64());
        } else {
            schedule.asks_source |= asks_source;
            schedule.fail(now, self.random.f64());
        }
    }

    /// Checks a pulled version against `denyDigests`, the signature rules, earlier rollbacks and
    /// NACKs, and its trial, in that order.
    fn decide(&mut self, candidate: Candidate, role: Role, mode: TrialMode) -> Decision {
        let Candidate { mut version, signature_warning, trial_problem, current_verdict, .. } =
            candidate;
        if let Some(denial) = version.denial(&self.denied) {
            return Decision::Fail(denial.failure);
        }
        if let Some((id, verdict)) = current_verdict
            && let Some(position) = self.saved_state.position_of(id)
        {
            self.saved_state.versions[position].verdict = Some(verdict);
        }
        if let Some(saved) = self.saved_state.version(version.id()) {
            version.record = saved.record.clone();
            if matches!(trial_problem, Some(TrialProblem::NotRun(_))) {
                (version.verdict, version.trial_reason) =
                    (saved.verdict, saved.trial_reason.clone());
            }
        }
        if let Some(rejection) = self.saved_state.rejection_of(&version) {
            let decision =
                if rejection.is_rollback { Decision::RolledBack } else { Decision::HoldBack };
            return decision(version, rejection.failure.clone());
        }

        // A fallback only ever replaces another fallback, which is no longer declared.
        let current = self.current().filter(|it| role != Role::Fallback && it.id() != version.id());
        let has_range = self.spec.as_ref().is_some_and(|it| it.wanted.request.semver.is_some());
        let tag = tag_of(&version.url).filter(|_| has_range).map(|tag| format!(" (tag {tag})"));
        let module = format!("{}{}", version.module, tag.unwrap_or_default());
        let (failure, blocks) = match trial_problem.filter(|_| !version.record.is_promoted) {
            Some(TrialProblem::Failed(report)) => {
                let detail = format!("{module} failed its trial at {report}");
                (Some(Failure::new(Code::IncompatibleModule, detail)), true)
            }
            Some(TrialProblem::Inconclusive(report))
                if current.is_some_and(|it| it.verdict == Some(Verdict::Pass)) =>
            {
                let detail = format!(
                    "{module} is held back until `larder promote`, since the running version passes \
                     the trial and this one is inconclusive at {report}"
                );
                (Some(Failure::held_back(detail)).filter(|_| mode == TrialMode::Enforce), true)
            }
            Some(TrialProblem::Inconclusive(report))
                if role != Role::Fallback && self.may_find_passing_tag() =>
            {
                let detail = format!(
                    "{module} is held back in favour of a lower tag that passes the trial, since \
                     it is inconclusive at {report}"
                );
                (Some(Failure::held_back(detail)).filter(|_| mode == TrialMode::Enforce), true)
            }
            Some(TrialProblem::Regressed(difference)) if current.is_some() => {
                let held = match mode {
                    TrialMode::Enforce => "is held back until `larder promote`, since it ",
                    _ => "",
                };
                let detail = format!("{module} {held}does worse in its trial: {difference}");
                (Some(Failure::held_back(detail)), true)
            }
            Some(TrialProblem::NotRun(reason)) if version.verdict != Some(Verdict::Pass) => {
                let detail = format!("{module} has no verdict yet: {reason}");
                let blocks = current.is_some() || version.verdict == Some(Verdict::Fail);
                (Some(Failure::new(Code::Unavailable, detail)), blocks)
            }
            _ => (None, false),
        };
        match failure {
            Some(failure) if blocks && mode == TrialMode::Enforce => {
                Decision::HoldBack(version, failure)
            }
            failure => Decision::Publish(version, failure.or(signature_warning)),
        }
    }

    fn apply_wanted(&mut self, decision: Decision, source_error: Option<String>) {
        (self.held_back, self.warning, self.is_wanted_refused) = (None, None, false);
        self.saved_state.last_error = match decision {
            Decision::Publish(version, problem) => {
                self.warning = source_error;
                self.publish_version(version, "wanted");
                // The source has gone back to the version that runs, which ends that rollback.
                if self.saved_state.automatic_rollback().is_some() {
                    self.saved_state.rollback_target = None;
                }
                problem
            }
            Decision::HoldBack(version, failure) => {
                (self.held_back, self.is_wanted_refused) = (Some(version), true);
                Some(failure)
            }
            Decision::RolledBack(version, failure) => {
                self.held_back = Some(version);
                self.return_to_rollback_target();
                Some(failure)
            }
            Decision::Fail(failure) => {
                self.is_wanted_refused = failure.is_refusal();
                Some(failure)
            }
        };
    }

    fn apply_fallback(&mut self, decision: Decision) {
        self.fallback_failure = match decision {
            Decision::Publish(version, problem) if self.needs_fallback() => {
                self.publish_version(Version { is_fallback: true, ..version }, "fallback");
                problem
            }
            Decision::Publish(..) => None,
            Decision::HoldBack(_, failure)
            | Decision::RolledBack(_, failure)
            | Decision::Fail(failure) => Some(failure),
        };
    }

    /// Makes this the published version.
    pub(super) fn publish_version(&mut self, mut version: Version, cause: &'static str) {
        if self.saved_state.latest().map(Version::id) != Some(version.id()) {
            self.begin_rollout(&mut version, cause != "wanted");
        }
        let (id, saved_state) = (version.id(), &mut self.saved_state);
        let saved = saved_state.position_of(id);
        // If this is already the newest version that is not rolled back, it keeps its position
        // behind the rolled-back ones.
        let position = saved.filter(|_| saved_state.latest().map(Version::id) == Some(id));
        // A rollback ends only with a new module, or new settings for its target. Any other saved
        // module may come from a mirror that lags.
        let target = saved_state.rollback_target.and_then(|id| saved_state.version(id));
        let is_new = !saved_state.has_module(version.module)
            || target.is_some_and(|it| it.module == version.module);
        if saved.is_none() && is_new && !version.is_fallback {
            saved_state.rollback_target = None;
        }
        saved.map(|saved| saved_state.versions.remove(saved));
        version.record.is_rolled_back = false;
        saved_state.refused.retain(|release| release.id != Some(id));
        saved_state.versions.reserve_exact(1);
        saved_state.versions.insert(position.unwrap_or(0), version);
        self.drop_denied_versions();
        self.drop_old_versions();
        self.cause = cause;
    }

    /// Applies `keepVersions`. Until Envoy has accepted the newest version, the versions that would
    /// remain after a NACK are kept too, and so is a rollout's baseline. Rolled-back versions are kept
    /// only while there is room.
    pub(super) fn drop_old_versions(&mut self) {
        let Some(count) = self.spec.as_ref().map(|it| it.keep_versions) else { return };
        let SavedState { versions, accepted, rollout, .. } = &mut self.saved_state;
        let good = || versions.iter().filter(|version| !version.record.is_rolled_back);
        let accepted = accepted.and_then(|it| good().position(|version| version.id() == it.id));
        let (accepted, published) =
            (accepted.unwrap_or(0), good().position(Version::is_publishable));
        let (mut positions, mut spare_positions) = (0.., 0..count.saturating_sub(good().count()));
        versions.retain(|version| match version.record.is_rolled_back {
            true => spare_positions.next().is_some(),
            false => positions.next().is_some_and(|position| {
                position < count
                    || (accepted..accepted + count).contains(&position)
                    || Some(position) == published
                    || rollout.as_ref().is_some_and(|it| it.baseline == version.id())
            }),
        });
    }
}
