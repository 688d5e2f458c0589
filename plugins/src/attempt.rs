//! One attempt at a choice: fetch it, and put it through its trial.

use std::{
    collections::VecDeque,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use larder_cache::Digest;
use larder_fetcher::Outcome;
use larder_preflight::{Report, Runner, Verdict};
use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    Failure, Shared, TrialMode,
    machine::{Found, Job, TrialProblem},
    publisher::Publisher,
    redact::Redactor,
    repair::is_cached,
    version::{RunRecord, Version, Vetting},
    vetting::seek,
};
use crate::{supervisor::joined, words::first_line};

/// Belongs to one plugin.
#[derive(Clone)]
pub(super) struct Attempts {
    name: String,
    shared: Arc<Shared>,
    publisher: Arc<Mutex<Publisher>>,
    /// When an attempt was last seen waiting for its turn to pull or to be tried.
    last_queued: Arc<Mutex<Option<Instant>>>,
    /// The latest reports by version, since the runner does not store those of a small container.
    reports: Arc<Mutex<VecDeque<(Digest, Report)>>>,
}

impl Attempts {
    pub(super) fn new(name: String, shared: Arc<Shared>, publisher: Arc<Mutex<Publisher>>) -> Self {
        Self { name, shared, publisher, last_queued: Arc::default(), reports: Arc::default() }
    }

    pub(super) fn last_queued(&self) -> Option<Instant> {
        *self.last_queued.lock()
    }

    /// For when the same trial may now end otherwise.
    pub(super) fn forget_reports(&self) {
        self.reports.lock().clear();
    }

    pub(super) async fn run(self, mut job: Job) -> Result<(Found, Outcome), Failure> {
        job.choice.request.takes_lease = false;
        let (request, awaits_trial) =
            (job.choice.request.clone(), Arc::new(AtomicBool::new(false)));
        let watch_queues = async {
            loop {
                sleep(QUEUE_CHECK_INTERVAL).await;
                if awaits_trial.load(Ordering::Relaxed) || self.shared.fetcher.is_queued(&request) {
                    *self.last_queued.lock() = Some(Instant::now());
                }
            }
        };
        // Boxed, since a thousand of these may be waiting.
        let attempt = Box::pin(self.fetch_and_try(job, awaits_trial.clone()));
        tokio::select! {
            result = attempt => result,
            never = watch_queues => never,
        }
    }

    async fn fetch_and_try(
        &self,
        job: Job,
        awaits_trial: Arc<AtomicBool>,
    ) -> Result<(Found, Outcome), Failure> {
        let answer = self.shared.fetcher.fetch(&job.choice.request).await?;
        let (publisher, role, module) = (self.publisher.clone(), job.role, answer.module.digest);
        joined(spawn_blocking(move || publisher.lock().hold.begin_trial(role, module)).await);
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
            approval = seek(&self.shared, &job.choice.request, &version).await.unwrap_or(approval);
        }
        version.vetting.signers = approval.signers;
        let mut found = Found {
            version,
            stale: answer.failure.map(|failure| failure.to_string()),
            signature_warning: approval.warning.map(Failure::from),
            trial_problem: None,
            incumbent_verdict: None,
        };
        if let Some(runner) = self.shared.runner().filter(|_| job.trial != TrialMode::Off) {
            let mut runner = runner.reporting_queue_to(awaits_trial);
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
        if !is_cached(&self.shared, version).await {
            return Err(GONE.into());
        }
        let redactor = LazyLock::new(|| Redactor::new(&plugin));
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
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
