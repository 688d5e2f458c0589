//! Runs one attempt: pulls the module, and gives it a trial.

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
    ReconcileContext, Redactor, publisher::Publisher, repair::is_cached,
    signatures::fetch_signatures,
};
use crate::{
    machine::{Attempt, Candidate, TrialProblem},
    model::{Failure, RunRecord, SignatureStatus, TrialMode, Version},
    supervisor::propagate_panic,
    text::first_line,
};

/// Runs the attempts of one plugin.
#[derive(Clone)]
pub(super) struct AttemptRunner {
    name: String,
    context: Arc<ReconcileContext>,
    publisher: Arc<Mutex<Publisher>>,
    /// When an attempt was last seen waiting in the queue for pulls or for trials.
    last_queued: Arc<Mutex<Option<Instant>>>,
    /// The latest trial reports by version id. They are kept here because the trial runner stores
    /// no report on disk if the container was too small for the trial.
    reports: Arc<Mutex<VecDeque<(Digest, Report)>>>,
}

impl AttemptRunner {
    pub(super) fn new(
        name: String,
        context: Arc<ReconcileContext>,
        publisher: Arc<Mutex<Publisher>>,
    ) -> Self {
        Self { name, context, publisher, last_queued: Arc::default(), reports: Arc::default() }
    }

    pub(super) fn last_queued(&self) -> Option<Instant> {
        *self.last_queued.lock()
    }

    /// Call this when the same trial might now have another result.
    pub(super) fn forget_reports(&self) {
        self.reports.lock().clear();
    }

    /// Pulls the module and runs its trial, and notes meanwhile when either waits in a queue.
    pub(super) async fn run(self, mut attempt: Attempt) -> Result<(Candidate, Outcome), Failure> {
        attempt.module_spec.request.takes_lease = false;
        let (request, awaits_trial) =
            (attempt.module_spec.request.clone(), Arc::new(AtomicBool::new(false)));
        let watch_queues = async {
            loop {
                sleep(QUEUE_CHECK_INTERVAL).await;
                if awaits_trial.load(Ordering::Relaxed) || self.context.fetcher.is_queued(&request)
                {
                    *self.last_queued.lock() = Some(Instant::now());
                }
            }
        };
        // The future is boxed, because it is large and a thousand of them may be waiting.
        let work = Box::pin(self.fetch_and_run_trial(attempt, awaits_trial.clone()));
        tokio::select! {
            result = work => result,
            never = watch_queues => never,
        }
    }

    async fn fetch_and_run_trial(
        &self,
        attempt: Attempt,
        awaits_trial: Arc<AtomicBool>,
    ) -> Result<(Candidate, Outcome), Failure> {
        let answer = self.context.fetcher.fetch(&attempt.module_spec.request).await?;
        let (publisher, role, module) =
            (self.publisher.clone(), attempt.role, answer.module.digest);
        propagate_panic(
            spawn_blocking(move || publisher.lock().hold.begin_trial(role, module)).await,
        );
        let mut version = Version {
            url: attempt.module_spec.request.source.to_string(),
            module: answer.module.digest,
            manifest: answer.manifest,
            index: answer.index,
            size: answer.module.size,
            path: Some(answer.module.path),
            settings: attempt.module_spec.settings,
            verdict: None,
            trial_reason: None,
            is_fallback: false,
            signatures: SignatureStatus::default(),
            record: RunRecord::default(),
        };
        let mut signature_check = answer.signature_check;
        // A fetch does not contact the registry just for a rule that only warns, so signatures that
        // such a rule lacks are fetched here.
        if answer.failure.is_none()
            && (signature_check.warning.is_some()
                || attempt.fetches_signatures && answer.outcome != Outcome::Pulled)
        {
            signature_check =
                fetch_signatures(&self.context, &attempt.module_spec.request, &version)
                    .await
                    .unwrap_or(signature_check);
        }
        version.signatures.signers = signature_check.signers;
        let mut candidate = Candidate {
            version,
            source_error: answer.failure.map(|failure| failure.to_string()),
            signature_warning: signature_check.warning.map(Failure::from),
            trial_problem: None,
            current_verdict: None,
        };
        if let Some(runner) =
            self.context.current_runner().filter(|_| attempt.trial != TrialMode::Off)
        {
            let mut runner = runner.reporting_queue_to(awaits_trial);
            if attempt.reruns_trial {
                self.forget_reports();
                runner = runner.ignoring_stored();
            }
            self.run_trial(&runner, &mut candidate, attempt.current).await;
        }
        Ok((candidate, answer.outcome))
    }

    async fn run_trial(
        &self,
        runner: &Runner,
        candidate: &mut Candidate,
        current: Option<Version>,
    ) {
        let report = match self.report(runner, &candidate.version).await {
            Ok(report) => report,
            Err(reason) => return candidate.trial_problem = Some(TrialProblem::NotRun(reason)),
        };
        let text = format!("{}: {report}", report.stage);
        candidate.version.verdict = Some(report.verdict);
        candidate.version.trial_reason =
            (report.verdict != Verdict::Pass).then(|| first_line(&text));
        candidate.trial_problem = match report.verdict {
            Verdict::Pass => None,
            Verdict::Fail => Some(TrialProblem::Failed(text)),
            Verdict::Inconclusive => Some(TrialProblem::Inconclusive(text)),
        };
        // The current version's saved verdict may come from another build or other limits, or be
        // missing.
        if let Some(current) = current.filter(|_| report.verdict == Verdict::Inconclusive) {
            let report = self.report(runner, &current).await;
            candidate.current_verdict = report.ok().map(|report| (current.id(), report.verdict));
        }
    }

    /// Returns the trial's report, or why the trial could not be run.
    async fn report(&self, runner: &Runner, version: &Version) -> Result<Report, String> {
        const GONE: &str = "the trial could not be run: the module has left the cache";
        let id = version.id();
        if let Some((_, report)) = self.reports.lock().iter().find(|(known, _)| *known == id) {
            return Ok(report.clone());
        }
        let plugin = version.settings.for_trial(&self.name, &*self.context.delivery);
        let mut report = runner.trial(version.path.as_deref().ok_or(GONE)?, &plugin).await;
        if report.could_not_run {
            return Err(report.reason);
        }
        if !is_cached(&self.context, version).await {
            return Err(GONE.into());
        }
        let redactor = LazyLock::new(|| Redactor::new(&plugin));
        report.logs.iter_mut().for_each(|line| *line = redactor.apply(line));
        if report.verdict == Verdict::Inconclusive {
            // The reason names the headers and properties that the plugin read, which may come from
            // its settings.
            report.reason = redactor.apply(&report.reason);
            let (plugin, module, reason) = (&self.name, version.module, &report.reason);
            tracing::warn!(plugin, %module, reason, "the trial is inconclusive");
        }
        let mut reports = self.reports.lock();
        reports.push_front((id, report.clone()));
        reports.truncate(MAX_REPORTS);
        Ok(report)
    }
}

const MAX_REPORTS: usize = 4;
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
