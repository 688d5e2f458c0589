//! One attempt at a choice: fetch it, and put it through its trial.

use std::{collections::VecDeque, sync::Arc};

use larder_cache::Digest;
use larder_fetcher::Outcome;
use larder_preflight::{Report, Runner, Verdict};
use parking_lot::Mutex;

use super::{
    Failure, Shared, TrialMode,
    machine::{Found, Job, TrialProblem},
    redact::Redactor,
    repair::is_cached,
    version::{RunRecord, Version, Vetting},
    vetting::seek,
};
use crate::words::first_line;

/// Belongs to one plugin.
#[derive(Clone)]
pub(super) struct Attempts {
    name: String,
    shared: Arc<Shared>,
    /// The latest reports by version, since the runner does not store those of a small container.
    reports: Arc<Mutex<VecDeque<(Digest, Report)>>>,
}

impl Attempts {
    pub(super) fn new(name: String, shared: Arc<Shared>) -> Self {
        Self { name, shared, reports: Arc::default() }
    }

    /// For when the same trial may now end otherwise.
    pub(super) fn forget_reports(&self) {
        self.reports.lock().clear();
    }

    pub(super) async fn run(self, job: Job) -> Result<(Found, Outcome), Failure> {
        let fetcher = &self.shared.fetcher;
        let answer = fetcher.fetch(&job.choice.request).await?;
        let mut version = Version {
            url: job.choice.request.source.to_string(),
            module: answer.module.digest,
            manifest: answer.manifest,
            index: answer.index,
            size: answer.module.size,
            path: Some(answer.module.path),
            settings: job.choice.settings,
            verdict: None,
            trial_reason: None,
            is_fallback: false,
            vetting: Vetting::default(),
            record: RunRecord::default(),
        };
        let mut approval = answer.approval;
        // For a rule that only warns, a fetch asks no server that it would not ask anyway.
        if answer.failure.is_none()
            && (approval.warning.is_some() || job.is_thorough && answer.outcome != Outcome::Pulled)
        {
            approval = seek(fetcher, &job.choice.request, &version).await.unwrap_or(approval);
        }
        version.vetting.signers = approval.signers;
        let mut found = Found {
            version,
            stale: answer.failure.map(|failure| failure.to_string()),
            signature_warning: approval.warning.map(Failure::from),
            trial_problem: None,
            incumbent_verdict: None,
        };
        if let Some(mut runner) = self.shared.runner().filter(|_| job.trial != TrialMode::Off) {
            if job.reruns_trial {
                self.forget_reports();
                runner = runner.ignoring_stored();
            }
            self.try_out(&runner, &mut found, job.incumbent).await;
        }
        Ok((found, answer.outcome))
    }

    async fn try_out(&self, runner: &Runner, found: &mut Found, incumbent: Option<Version>) {
        let report = match self.report(runner, &found.version).await {
            Ok(report) => report,
            Err(reason) => return found.trial_problem = Some(TrialProblem::NotRun(reason)),
        };
        let text = format!("{}: {report}", report.stage);
        found.version.verdict = Some(report.verdict);
        found.version.trial_reason = (report.verdict != Verdict::Pass).then(|| first_line(&text));
        found.trial_problem = match report.verdict {
            Verdict::Pass => None,
            Verdict::Fail => Some(TrialProblem::Failed(text)),
            Verdict::Inconclusive => Some(TrialProblem::Inconclusive(text)),
        };
        // Its saved verdict may come from another build or other limits, or it may have none.
        if let Some(incumbent) = incumbent.filter(|_| report.verdict == Verdict::Inconclusive) {
            let report = self.report(runner, &incumbent).await;
            found.incumbent_verdict = report.ok().map(|report| (incumbent.id(), report.verdict));
        }
    }

    /// An error is why the trial could not be run.
    async fn report(&self, runner: &Runner, version: &Version) -> Result<Report, String> {
        const GONE: &str = "the trial could not be run: the module has left the cache";
        let id = version.id();
        if let Some((_, report)) = self.reports.lock().iter().find(|(known, _)| *known == id) {
            return Ok(report.clone());
        }
        let plugin = version.settings.for_trial(&self.name);
        let mut report = runner.trial(version.path.as_deref().ok_or(GONE)?, &plugin).await;
        if report.could_not_run {
            return Err(report.reason);
        }
        if !is_cached(&self.shared.fetcher, version).await {
            return Err(GONE.into());
        }
        let redactor = Redactor::new(&plugin);
        report.logs.iter_mut().for_each(|line| *line = redactor.apply(line));
        if report.verdict == Verdict::Inconclusive {
            // It names the headers and properties that the plugin read, which its settings may give.
            report.reason = redactor.apply(&report.reason);
            let (plugin, module, reason) = (&self.name, version.module, &report.reason);
            tracing::warn!(plugin, %module, reason, "the trial is inconclusive");
        }
        let mut reports = self.reports.lock();
        reports.push_front((id, report.clone()));
        reports.truncate(REMEMBERED);
        Ok(report)
    }
}

const REMEMBERED: usize = 4;
