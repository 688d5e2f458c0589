//! What follows from the end of an attempt: whether its version is published.

use larder_fetcher::{Code, Policy};
use larder_preflight::Verdict;
use tokio::time::Instant;

use super::{Found, Machine, Role, TrialProblem};
use crate::plugins::{Failure, TrialMode, memory::Memory, version::Version};

enum Decision {
    /// With what is wrong with the version all the same.
    Publish(Version, Option<Failure>),
    /// Only the operator can have it published.
    Hold(Version, Failure),
    /// The operator has rolled it back.
    RolledBack(Version, Failure),
    Fail(Failure),
}

impl Machine {
    pub(super) fn finish(&mut self, role: Role, result: Result<Found, Failure>, now: Instant) {
        let Some(declaration) = self.declaration.clone() else { return };
        let choice = match role {
            Role::Wanted => Some(&declaration.wanted),
            Role::Fallback => declaration.fallback.as_ref(),
        };
        let stale = result.as_ref().ok().and_then(|found| found.stale.clone());
        let lacks_trial = result
            .as_ref()
            .is_ok_and(|found| matches!(found.trial_problem, Some(TrialProblem::NotRun(_))));
        let decision = match result {
            Ok(found) => self.decide(found, role, declaration.trial),
            Err(failure) => Decision::Fail(failure),
        };

        let (is_done, asks_source) = match &decision {
            Decision::Publish(..) => (!lacks_trial, false),
            // A rollback is the user's wish, and no reason to ask more often while something runs.
            Decision::RolledBack(..) => (self.memory.published().is_some(), true),
            Decision::Hold(_, failure) | Decision::Fail(failure) => {
                (false, failure.is_module_fault)
            }
        };
        let track = if role == Role::Wanted { &mut self.wanted } else { &mut self.fallback };
        if is_done && stale.is_none() {
            let polls = choice.is_some_and(|choice| choice.policy() == Policy::Always);
            track.succeed(now, polls.then_some(declaration.refresh_interval), self.random.f64());
        } else {
            track.asks_source |= asks_source;
            track.fail(now, self.random.f64());
        }

        match (&decision, choice) {
            (Decision::Hold(version, failure), _) if !lacks_trial => {
                self.record_refused(version, failure);
            }
            (Decision::Fail(failure), Some(choice)) if failure.is_refusal() => {
                self.record_refused_pull(choice, failure);
            }
            _ => {}
        }
        match role {
            Role::Wanted => self.apply_wanted(decision, stale),
            Role::Fallback => self.apply_fallback(decision),
        }
    }

    fn decide(&mut self, found: Found, role: Role, mode: TrialMode) -> Decision {
        let Found { mut version, signature_warning, trial_problem, incumbent_verdict, .. } = found;
        if let Some(denial) = version.denial(&self.denied) {
            return Decision::Fail(denial.failure);
        }
        if let Some((id, verdict)) = incumbent_verdict
            && let Some(place) = self.memory.place_of(id)
        {
            self.memory.versions[place].verdict = Some(verdict);
        }
        if let Some(saved) = self.memory.version(version.id()) {
            version.record = saved.record.clone();
            if matches!(trial_problem, Some(TrialProblem::NotRun(_))) {
                (version.verdict, version.trial_reason) =
                    (saved.verdict, saved.trial_reason.clone());
            }
        }
        if let Some(rejection) = self.memory.rejection_of(&version) {
            let decision =
                if rejection.is_rollback { Decision::RolledBack } else { Decision::Hold };
            return decision(version, rejection.failure.clone());
        }

        // A fallback only ever replaces another fallback, which is no longer declared.
        let incumbent =
            self.incumbent().filter(|it| role == Role::Wanted && it.id() != version.id());
        let module = version.module;
        let (failure, blocks) = match trial_problem.filter(|_| !version.record.is_promoted) {
            Some(TrialProblem::Failed(report)) => {
                let detail = format!("{module} failed its trial at {report}");
                (Some(Failure::new(Code::IncompatibleModule, detail)), true)
            }
            Some(TrialProblem::Inconclusive(report))
                if incumbent.is_some_and(|it| it.verdict == Some(Verdict::Pass)) =>
            {
                let detail = format!(
                    "{module} is held back until `larder promote`, since the running version passes \
                     the trial and this one is inconclusive at {report}"
                );
                (Some(Failure::held_back(detail)).filter(|_| mode == TrialMode::Enforce), true)
            }
            Some(TrialProblem::NotRun(reason)) if version.verdict != Some(Verdict::Pass) => {
                let detail = format!("{module} has no verdict yet: {reason}");
                let blocks = incumbent.is_some() || version.verdict == Some(Verdict::Fail);
                (Some(Failure::new(Code::Unavailable, detail)), blocks)
            }
            _ => (None, false),
        };
        match failure {
            Some(failure) if blocks && mode == TrialMode::Enforce => {
                Decision::Hold(version, failure)
            }
            failure => Decision::Publish(version, failure.or(signature_warning)),
        }
    }

    fn apply_wanted(&mut self, decision: Decision, stale: Option<String>) {
        (self.held, self.warning, self.is_wanted_refused) = (None, None, false);
        self.memory.trouble = match decision {
            Decision::Publish(version, problem) => {
                self.warning = stale;
                self.adopt(version, "wanted");
                problem
            }
            Decision::Hold(version, failure) => {
                (self.held, self.is_wanted_refused) = (Some(version), true);
                Some(failure)
            }
            Decision::RolledBack(version, failure) => {
                self.held = Some(version);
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
                self.adopt(Version { is_fallback: true, ..version }, "fallback");
                problem
            }
            Decision::Publish(..) => None,
            Decision::Hold(_, failure)
            | Decision::RolledBack(_, failure)
            | Decision::Fail(failure) => Some(failure),
        };
    }

    /// Makes it the published version.
    pub(super) fn adopt(&mut self, mut version: Version, cause: &'static str) {
        let (id, memory) = (version.id(), &mut self.memory);
        let saved = memory.place_of(id);
        // The latest version stays behind those that were rolled back, so that the order is kept.
        let place = saved.filter(|_| memory.latest().map(Version::id) == Some(id));
        // Any other module that is saved may come from a mirror that lags.
        let target = memory.rollback_target.and_then(|id| memory.version(id));
        let is_new = !memory.has_module(version.module)
            || target.is_some_and(|it| it.module == version.module);
        if saved.is_none() && is_new && !version.is_fallback {
            memory.rollback_target = None;
        }
        saved.map(|saved| memory.versions.remove(saved));
        version.record.is_rolled_back = false;
        memory.refused.retain(|release| release.id != Some(id));
        memory.versions.insert(place.unwrap_or(0), version);
        self.drop_denied_versions();
        self.drop_spare_versions();
        self.cause = cause;
    }

    /// Until Envoy has accepted the newest version, this also keeps those that a NACK would leave.
    /// Versions that were rolled back get the places that remain.
    pub(super) fn drop_spare_versions(&mut self) {
        let Some(count) = self.declaration.as_ref().map(|it| it.keep_versions) else { return };
        let Memory { versions, accepted, .. } = &mut self.memory;
        let good = || versions.iter().filter(|version| !version.record.is_rolled_back);
        let accepted = accepted.and_then(|it| good().position(|version| version.id() == it.id));
        let (accepted, published) =
            (accepted.unwrap_or(0), good().position(Version::is_publishable));
        let (mut places, mut spare_places) = (0.., 0..count.saturating_sub(good().count()));
        versions.retain(|version| match version.record.is_rolled_back {
            true => spare_places.next().is_some(),
            false => places.next().is_some_and(|place| {
                place < count
                    || (accepted..accepted + count).contains(&place)
                    || Some(place) == published
            }),
        });
    }
}
