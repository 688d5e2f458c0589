//! Runs one attempt: pulls the module, and gives it a trial.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use larder_fetcher::{Outcome, Policy};
use larder_preflight::{Report, Runner, Verdict, find_regression};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    ReconcileContext,
    publisher::Publisher,
    repair::is_cached,
    signatures::fetch_signatures,
    trials::{Trials, problem_of},
};
use crate::{
    machine::{Attempt, Candidate, Role, TrialProblem},
    model::{Failure, Readings, RunRecord, SignatureStatus, TrialMode, Values, Version},
    supervisor::propagate_panic,
    text::first_line,
};

pub(super) struct AttemptResult {
    pub(super) role: Role,
    pub(super) result: Result<(Candidate, Outcome), Failure>,
    /// Under `semver`, the tags in the range, highest first.
    pub(super) tags: Vec<String>,
}

impl AttemptResult {
    pub(super) fn failed(role: Role, failure: Failure) -> Self {
        Self { role, result: Err(failure), tags: Vec::new() }
    }
}

/// Runs the attempts of one plugin.
#[derive(Clone)]
pub(super) struct AttemptRunner {
    context: Arc<ReconcileContext>,
    publisher: Arc<Mutex<Publisher>>,
    /// When an attempt was last seen waiting in the queue for pulls or for trials.
    last_queued: Arc<Mutex<Option<Instant>>>,
    trials: Trials,
    readings: watch::Receiver<Readings>,
}

impl AttemptRunner {
    pub(super) fn new(
        context: Arc<ReconcileContext>,
        publisher: Arc<Mutex<Publisher>>,
        trials: Trials,
        readings: watch::Receiver<Readings>,
    ) -> Self {
        Self { context, publisher, last_queued: Arc::default(), trials, readings }
    }

    pub(super) fn last_queued(&self) -> Option<Instant> {
        *self.last_queued.lock()
    }

    /// Pulls the module and runs its trial. Under `semver`, the module is that of the highest tag.
    pub(super) async fn run(self, mut attempt: Box<Attempt>) -> AttemptResult {
        attempt.module_spec.request.takes_lease = false;
        let (role, request) = (attempt.role, &mut attempt.module_spec.request);
        let (mut tags, mut list_error) = (Vec::new(), None);
        if request.semver.is_some() {
            match Box::pin(
                self.context.fetcher.tags_in_range(request, attempt.running_tag.as_deref()),
            )
            .await
            {
                Ok(listed) => (tags, list_error) = (listed.tags, listed.failure),
                Err(error) => return AttemptResult::failed(role, error.into()),
            }
            // The cache may have a higher tag that the registry has withdrawn since.
            if let Some(tag) = attempt.running_tag.take().filter(|_| list_error.is_some()) {
                tags = vec![tag];
            }
            *request = request.for_tag(&tags[0]).unwrap_or_else(|| request.clone());
        }
        if list_error.is_some() {
            // The registry has just failed, so it is not asked to confirm a cached tag.
            request.policy = Some(Policy::IfNotPresent);
        }
        let url = Some(request.source.to_string());
        let mut result = self.run_for_one_url(attempt).await;
        match &mut result {
            Ok((candidate, outcome)) if list_error.is_some() => {
                (candidate.source_error, *outcome) =
                    (list_error.map(|it| it.to_string()), Outcome::Stale);
            }
            Ok(_) => {}
            Err(failure) => {
                if let Some(tag) = tags.first() {
                    failure.detail = format!("the tag {tag}: {}", failure.detail);
                }
            }
        }
        if let Err(failure) = &mut result {
            failure.url = url.filter(|_| failure.is_refusal());
        }
        AttemptResult { role, result, tags }
    }

    /// Notes when the pull or the trial waits in a queue.
    async fn run_for_one_url(
        &self,
        attempt: Box<Attempt>,
    ) -> Result<(Candidate, Outcome), Failure> {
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
        // A thousand attempts may be waiting, so each large step is boxed and takes room only while it runs.
        let work = Box::pin(self.fetch_and_run_trial(attempt, awaits_trial.clone()));
        tokio::select! {
            result = work => result,
            never = watch_queues => never,
        }
    }

    async fn fetch_and_run_trial(
        &self,
        attempt: Box<Attempt>,
        awaits_trial: Arc<AtomicBool>,
    ) -> Result<(Candidate, Outcome), Failure> {
        let (fetcher, request) = (&self.context.fetcher, &attempt.module_spec.request);
        let answer = match attempt.module_spec.plane {
            Some(plane) => Box::pin(fetcher.fetch_for(plane, request)).await?.1,
            None => Box::pin(fetcher.fetch(request)).await?,
        };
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
            settings: attempt.module_spec.settings.clone(),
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
                Box::pin(fetch_signatures(&self.context, &attempt.module_spec.request, &version))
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
        let runner = self.context.current_runner().filter(|_| attempt.trial != TrialMode::Off);
        let runner = runner.map(|runner| runner.reporting_queue_to(awaits_trial));
        if attempt.reruns_trial {
            self.trials.forget_reports();
        }
        let runner = runner.map(|it| if attempt.reruns_trial { it.ignoring_stored() } else { it });
        // The version will get today's values, so the trial is repeated if they change meanwhile.
        loop {
            let values = self.values_for(&candidate.version).await?;
            self.trials.check_merge(&candidate.version, &values).await?;
            if let Some(runner) = &runner {
                Box::pin(self.run_trial(runner, &mut candidate, &values, &attempt)).await;
            }
            if self.values_for(&candidate.version).await?.revision == values.revision {
                return Ok((candidate, answer.outcome));
            }
        }
    }

    async fn values_for(&self, version: &Version) -> Result<Values, Failure> {
        let mut readings = self.readings.clone();
        let read = readings.wait_for(|all| all.values_for(&version.settings).is_some()).await;
        let values = read.ok().and_then(|all| all.values_for(&version.settings));
        values.unwrap_or_else(|| Err(Failure::bad_values("the sidecar is stopping")))
    }

    async fn run_trial(
        &self,
        runner: &Runner,
        candidate: &mut Candidate,
        values: &Values,
        attempt: &Attempt,
    ) {
        let version = &mut candidate.version;
        (version.verdict, version.trial_reason) = (None, None);
        let report = match self.trials.report(runner, version, values, &attempt.tests).await {
            Ok(report) => report,
            Err(reason) => return candidate.trial_problem = Some(TrialProblem::NotRun(reason)),
        };
        version.verdict = Some(report.verdict);
        version.trial_reason = match report.verdict {
            Verdict::Pass => report.exchanges().and_then(|summary| summary.problem),
            _ => Some(first_line(&format!("{}: {report}", report.stage))),
        };
        candidate.trial_problem = problem_of(&report);

        let Some(current) = &attempt.current else { return };
        let is_compared = !current.is_fallback
            && attempt.role != Role::Fallback
            && !attempt.saved_versions.contains(&version.id());
        match report.verdict {
            // The current version's saved verdict may come from another build or other limits, or
            // be missing.
            Verdict::Inconclusive => {
                let report = self.report_of_current(runner, current, attempt).await;
                candidate.current_verdict =
                    report.ok().flatten().map(|it| (current.id(), it.verdict_before_tests()));
            }
            Verdict::Pass if is_compared => {
                match self.report_of_current(runner, current, attempt).await {
                    Ok(running) => {
                        // Tests and new settings both say that other answers may be meant.
                        let compares_answers =
                            attempt.tests.is_empty() && current.settings == version.settings;
                        let regression =
                            running.and_then(|it| find_regression(&it, &report, compares_answers));
                        candidate.trial_problem =
                            regression.map(|it| TrialProblem::Regressed(it.to_string()));
                    }
                    Err(reason) => {
                        (version.verdict, candidate.trial_problem) =
                            (None, Some(TrialProblem::NotRun(reason)));
                    }
                }
            }
            Verdict::Pass | Verdict::Fail => {}
        }
    }

    /// Returns `None` if the version's module or its values are gone, so that it cannot be tried.
    async fn report_of_current(
        &self,
        runner: &Runner,
        current: &Version,
        attempt: &Attempt,
    ) -> Result<Option<Report>, String> {
        let Ok(values) = self.values_for(current).await else { return Ok(None) };
        let can_be_tried = current.path.is_some()
            && is_cached(&self.context, current).await
            && self.trials.check_merge(current, &values).await.is_ok();
        if !can_be_tried {
            return Ok(None);
        }
        self.trials.report(runner, current, &values, &attempt.tests).await.map(Some)
    }
}

const QUEUE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
