//! Runs the trials of one plugin, and keeps its settings out of their reports.

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock},
};

use larder_cache::Digest;
use larder_credentials::Secrets;
use larder_preflight::{Plugin, PluginTests, Report, Runner, Stage, Verdict};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::{ReconcileContext, Redactor, repair::is_cached, value_reader};
use crate::{
    machine::{TrialProblem, ValuesTrial},
    model::{Delivery, Failure, SharedSettings, TrialMode, Values, Version},
    supervisor::propagate_panic,
};

/// The plugin `name` as Envoy would set it up, with today's values from Secrets and files. An error
/// says why those cannot be had.
pub async fn trial_plugin(
    name: &str,
    settings: &SharedSettings,
    secrets: &Secrets,
    delivery: &dyn Delivery,
) -> Result<Plugin, String> {
    let origins = settings.configuration_from.iter().map(|it| it.origin.clone()).collect();
    let values = value_reader::read(secrets, &origins).await.values_for(settings);
    let values = values.transpose().map_err(|failure| failure.detail)?.unwrap_or(Values::NONE);
    plugin_with(name, settings, &values, delivery).await.map_err(|failure| failure.detail)
}

async fn plugin_with(
    name: &str,
    settings: &SharedSettings,
    values: &Values,
    delivery: &dyn Delivery,
) -> Result<Plugin, Failure> {
    let Some(revision) = values.revision else { return Ok(settings.for_trial(name, delivery)) };
    let (owned, values) = (settings.clone(), values.clone());
    let merged = propagate_panic(spawn_blocking(move || values.merge_into(&owned)).await);
    let merged = merged.transpose()?.flatten();
    let merged = merged.ok_or_else(|| Failure::bad_values("the sidecar is stopping"))?;
    let mut plugin = merged.for_trial(name, delivery);
    plugin.secret_revision = Some(format!("{} {revision}", settings.hash()));
    Ok(plugin)
}

#[derive(Clone)]
pub(super) struct Trials {
    name: String,
    context: Arc<ReconcileContext>,
    /// The latest reports that are no pass, since the trial runner does not store all of those on disk.
    reports: Arc<Mutex<VecDeque<(ReportKey, Report)>>>,
}

/// The version's id, the revision of its values, and the tests.
type ReportKey = (Digest, Option<Digest>, PluginTests);

impl Trials {
    pub(super) fn new(name: String, context: Arc<ReconcileContext>) -> Self {
        Self { name, context, reports: Arc::default() }
    }

    /// Call this when the same trial might now have another result.
    pub(super) fn forget_reports(&self) {
        self.reports.lock().clear();
    }

    /// Fails if the values cannot be merged into the version's configuration.
    pub(super) async fn check_merge(
        &self,
        version: &Version,
        values: &Values,
    ) -> Result<(), Failure> {
        match values.revision {
            Some(_) => self.plugin(version, values).await.map(drop),
            None => Ok(()),
        }
    }

    /// Tries a version that has run before with other values. The declared tests are left out. They
    /// may be written for a newer release or for the old key, and must not keep a revoked key in use.
    pub(super) async fn try_values(
        &self,
        trial: &ValuesTrial,
    ) -> Result<Option<TrialProblem>, Failure> {
        let ValuesTrial { version, values, mode } = trial;
        self.check_merge(version, values).await?;
        let Some(runner) = self.context.current_runner().filter(|_| *mode != TrialMode::Off) else {
            return Ok(None);
        };
        let report = self.report(&runner, version, values, &PluginTests::default()).await;
        Ok(report.map_or_else(|reason| Some(TrialProblem::NotRun(reason)), |it| problem_of(&it)))
    }

    /// Returns the trial's report, or why the trial could not be run.
    pub(super) async fn report(
        &self,
        runner: &Runner,
        version: &Version,
        values: &Values,
        tests: &PluginTests,
    ) -> Result<Report, String> {
        const GONE: &str = "the trial could not be run: the module has left the cache";
        let key = (version.id(), values.revision, tests.clone());
        if let Some((_, report)) = self.reports.lock().iter().find(|(known, _)| *known == key) {
            return Ok(report.clone());
        }
        let mut plugin = self.plugin(version, values).await.map_err(|failure| failure.detail)?;
        plugin.tests = tests.clone();
        let mut report = runner.trial(version.path.as_deref().ok_or(GONE)?, &plugin).await;
        if report.could_not_run {
            return Err(report.reason);
        }
        if !is_cached(&self.context, version).await {
            return Err(GONE.into());
        }
        if report.verdict == Verdict::Pass {
            // It holds no text from the plugin.
            return Ok(report);
        }
        let redacted = spawn_blocking(move || {
            redact(&mut report, &plugin);
            report
        });
        let report = propagate_panic(redacted.await).ok_or("the sidecar is stopping")?;
        if report.verdict == Verdict::Inconclusive {
            let (plugin, module, reason) = (&self.name, version.module, &report.reason);
            tracing::warn!(plugin, %module, reason, "the trial is inconclusive");
        }
        let mut reports = self.reports.lock();
        reports.push_front((key, report.clone()));
        reports.truncate(MAX_REPORTS);
        Ok(report)
    }

    async fn plugin(&self, version: &Version, values: &Values) -> Result<Plugin, Failure> {
        plugin_with(&self.name, &version.settings, values, &*self.context.delivery).await
    }
}

pub(super) fn problem_of(report: &Report) -> Option<TrialProblem> {
    let text = format!("{}: {report}", report.stage);
    match report.verdict {
        Verdict::Pass => None,
        Verdict::Fail => Some(TrialProblem::Failed(text)),
        Verdict::Inconclusive => Some(TrialProblem::Inconclusive(text)),
    }
}

/// Hides the plugin's settings in a report, which goes into the status, the log and `stateDir`.
fn redact(report: &mut Report, plugin: &Plugin) {
    let (redactor, has_secrets) =
        (LazyLock::new(|| Redactor::new(plugin)), plugin.secret_revision.is_some());
    // No redaction finds a secret that the plugin has encoded, so such a plugin's text is left out.
    if has_secrets {
        report.logs.clear();
    }
    report.logs.iter_mut().for_each(|line| *line = redactor.apply(line));
    let tests = std::mem::take(&mut report.tests);
    let failure = tests.iter().find_map(|test| Some((&test.name, test.mismatches.first()?)));
    match failure.filter(|_| report.stage == Stage::Tests) {
        Some((name, mismatch)) => {
            let actual = match mismatch.has_text() {
                false => mismatch.actual.clone(),
                true if has_secrets => "something else, which `larder check` shows".into(),
                true => redactor.apply(&mismatch.actual),
            };
            let (what, expected) = (&mismatch.what, redactor.apply(&mismatch.expected));
            report.reason = format!("{name:?} failed on {what}: expected {expected}, got {actual}");
        }
        // Such a reason names the headers and properties that the plugin read, which may come from
        // its settings.
        None if has_secrets || report.verdict == Verdict::Inconclusive => {
            report.reason = redactor.apply(&report.reason);
        }
        None => {}
    }
}

const MAX_REPORTS: usize = 4;
