//! Decides which values of `pluginConfigFrom` the published version runs with.
//!
//! A version that is newly published gets today's values at once. When they change under a version,
//! the new ones are given a trial first, and the old ones stay in use meanwhile.

use std::time::Duration;

use larder_cache::Digest;
use larder_fetcher::Code;
use larder_preflight::Verdict;
use tokio::time::Instant;

use super::{Machine, TrialProblem};
use crate::model::{Failure, Readings, TrialMode, Values, Version};

#[derive(Default)]
pub(super) struct ValuesState {
    /// The id of the published version, which the other fields are about.
    pub(super) version: Option<Digest>,
    /// What the version runs with. Without values, a version that has sources cannot run.
    applied: Option<Values>,
    /// Whether a change has been applied to this version, so that a NACK is about that change.
    has_changed: bool,
    change: Option<Change>,
    /// Why today's values are not applied, or what is wrong with them all the same.
    pub(super) problem: Option<Failure>,
}

/// Today's values, while they differ from those that are applied.
struct Change {
    values: Values,
    stage: ChangeStage,
}

#[derive(Clone, Copy, PartialEq)]
enum ChangeStage {
    DueAt(Instant),
    OnTrial,
    /// `promote` would apply the values.
    HeldBack,
    Refused,
}

/// A trial of the published version with other values.
pub(crate) struct ValuesTrial {
    pub(crate) version: Version,
    pub(crate) values: Values,
    pub(crate) mode: TrialMode,
}

impl Machine {
    /// The published version with its values, unless those are missing or a canary's baseline is
    /// still waiting for its own.
    pub(crate) fn running(&self) -> Option<(&Version, Values)> {
        let version = self.saved_state.published()?;
        if let Some((.., None)) = self.canary() {
            return None;
        }
        match version.settings.configuration_from[..] {
            [] => Some((version, Values::NONE)),
            _ => Some((version, self.values.applied.clone()?)),
        }
    }

    /// The values for a baseline that runs beside the published version. If both have the same
    /// sources, they change together, once the published version has passed its trial with them.
    pub(super) fn values_beside(
        &self,
        baseline: &Version,
        published: &Version,
    ) -> Option<Result<Values, Failure>> {
        let is_same = baseline.settings.configuration_from == published.settings.configuration_from;
        let applied = self.values.applied.clone().filter(|_| is_same);
        applied.map(Ok).or_else(|| self.readings.values_for(&baseline.settings))
    }

    pub(crate) fn has_held_back_values(&self) -> bool {
        self.values.change.as_ref().is_some_and(|change| change.stage == ChangeStage::HeldBack)
    }

    /// Whether a NACK of this version is about a change of its values.
    pub(crate) fn have_values_changed(&self, version: Digest) -> bool {
        self.values.version == Some(version) && self.values.has_changed
    }

    /// The trial that a saved version needs before it can run with today's values, if any.
    pub(crate) fn trial_before_rollback(
        &self,
        version: &Version,
    ) -> Result<Option<ValuesTrial>, Failure> {
        let values = self.todays_values(version)?;
        let has_run = values.revision == version.record.values_revision;
        Ok((!has_run).then(|| self.values_trial(version, values)))
    }

    pub(crate) fn todays_values(&self, version: &Version) -> Result<Values, Failure> {
        let unread = || Err(Failure::bad_values("the values have not been read yet"));
        self.readings.values_for(&version.settings).unwrap_or_else(unread)
    }

    /// Returns the trial that is due, and marks it as running.
    pub(crate) fn begin_due_values_trial(&mut self, now: Instant) -> Option<ValuesTrial> {
        self.values_trial_at().filter(|due| *due <= now)?;
        let change = self.values.change.as_mut()?;
        change.stage = ChangeStage::OnTrial;
        let values = change.values.clone();
        Some(self.values_trial(self.saved_state.published()?, values))
    }

    pub(super) fn values_trial_at(&self) -> Option<Instant> {
        match self.values.change.as_ref()?.stage {
            ChangeStage::DueAt(due) => Some(due),
            _ => None,
        }
    }

    pub(super) fn on_readings(&mut self, readings: Readings, now: Instant) {
        if readings.has_changed_since(&self.readings) {
            self.retry_failing_attempts(now);
        }
        self.readings = readings;
    }

    /// Compares the published version's values with today's. Call this after every event.
    pub(super) fn sync_values(&mut self, now: Instant) {
        let published = self.saved_state.published();
        let Some(version) = published.filter(|it| !it.settings.configuration_from.is_empty())
        else {
            return self.values = ValuesState::default();
        };
        let is_new_version = self.values.version != Some(version.id());
        if is_new_version {
            self.values = ValuesState { version: Some(version.id()), ..ValuesState::default() };
        }
        let state = &mut self.values;
        let today = match self.readings.values_for(&version.settings) {
            None => return,
            Some(Err(failure)) => return (state.problem, state.change) = (Some(failure), None),
            Some(Ok(today)) => today,
        };
        if state.applied.as_ref().is_some_and(|applied| applied.revision == today.revision) {
            // A problem with values that were applied under `trial: warn` still holds.
            if state.change.take().is_some()
                || state.problem.as_ref().is_some_and(|it| !it.is_module_fault)
            {
                state.problem = None;
            }
        } else if is_new_version || version.record.values_revision == today.revision {
            self.apply_values(today);
        } else if state.change.as_ref().is_none_or(|it| it.values.revision != today.revision) {
            state.change = Some(Change { values: today, stage: ChangeStage::DueAt(now) });
        }
    }

    /// Applies the values that were tried, or holds them back as a release would be.
    pub(super) fn on_values_tried(
        &mut self,
        trial: ValuesTrial,
        result: Result<Option<TrialProblem>, Failure>,
        now: Instant,
    ) {
        let is_current = |change: &&mut Change| {
            change.stage == ChangeStage::OnTrial && change.values.revision == trial.values.revision
        };
        let Some(change) = self.values.change.as_mut().filter(is_current) else { return };
        let held_back = |report| {
            Failure::held_back(format!(
                "pluginConfigFrom: the new values are held back until `larder promote`, since they \
                 do not pass the trial at {report}"
            ))
        };
        let enforces = trial.mode == TrialMode::Enforce;
        let (stage, failure) = match result {
            Err(failure) => (ChangeStage::Refused, failure),
            Ok(Some(TrialProblem::NotRun(reason))) if enforces => {
                (ChangeStage::DueAt(now + RETRY_DELAY), Failure::bad_values(&reason))
            }
            Ok(Some(TrialProblem::Failed(report))) if enforces => {
                (ChangeStage::HeldBack, held_back(report))
            }
            Ok(Some(TrialProblem::Inconclusive(report)))
                if enforces && trial.version.verdict == Some(Verdict::Pass) =>
            {
                (ChangeStage::HeldBack, held_back(report))
            }
            Ok(problem) => {
                self.apply_change();
                if let Some(TrialProblem::Failed(report)) = problem {
                    let detail =
                        format!("pluginConfigFrom: the values failed their trial at {report}");
                    self.values.problem = Some(Failure::new(Code::IncompatibleModule, detail));
                }
                return;
            }
        };
        (change.stage, self.values.problem) = (stage, Some(failure));
    }

    /// The version stops being offered, and an Envoy that runs it keeps the values that it has. The
    /// earlier values are not offered again, because they may have been revoked.
    pub(super) fn on_values_nack(&mut self, revision: Option<Digest>) {
        let Some(values) = self.values.applied.take_if(|it| it.revision == revision) else {
            return;
        };
        self.values.change = Some(Change { values, stage: ChangeStage::Refused });
        self.values.problem = Some(Failure::bad_values(
            "Envoy rejected the new values; its log says why, and `larder refresh --force` offers them again",
        ));
        self.record_values_revision(None);
    }

    /// Gives values that were held back or refused another trial.
    pub(super) fn retry_values(&mut self) {
        self.values.change = None;
    }

    /// Makes the published version run with the changed values.
    pub(super) fn apply_change(&mut self) {
        if let Some(change) = self.values.change.take() {
            self.apply_values(change.values);
            (self.values.has_changed, self.cause) = (true, "pluginConfigFrom");
        }
    }

    fn apply_values(&mut self, values: Values) {
        self.record_values_revision(values.revision);
        (self.values.applied, self.values.change, self.values.problem) = (Some(values), None, None);
    }

    fn record_values_revision(&mut self, revision: Option<Digest>) {
        if let Some(version) = self.saved_state.versions.iter_mut().find(|it| it.is_publishable()) {
            version.record.values_revision = revision;
        }
    }

    /// A version that is known to fail its trial would fail with any values, so it gets none.
    fn values_trial(&self, version: &Version, values: Values) -> ValuesTrial {
        let mode = match &self.spec {
            _ if version.verdict == Some(Verdict::Fail) => TrialMode::Off,
            Some(spec) => spec.trial,
            None => TrialMode::default(),
        };
        ValuesTrial { version: version.clone(), values, mode }
    }
}

/// How long after a trial that could not be run the next one starts.
const RETRY_DELAY: Duration = Duration::from_secs(5);
