//! One attempt at a choice: fetch it, and put it through its trial.

use std::{collections::VecDeque, sync::Arc};

use larder_cache::Digest;
use larder_fetcher::{Code, Fetcher, Outcome};
use larder_preflight::{Report, Runner, Verdict};
use parking_lot::Mutex;

use super::{
    TrialMode,
    machine::{Found, Job},
    memory::{Failure, Version, Vetting},
    redact::Redactor,
    repair::is_cached,
    vetting::seek,
};

/// Belongs to one plugin.
#[derive(Clone)]
pub(super) struct Attempts {
    name: String,
    fetcher: Fetcher,
    /// `None` under `host: none`.
    runner: Option<Runner>,
    /// The latest verdicts by version, since the runner does not store those of a small container.
    judged: Arc<Mutex<VecDeque<(Digest, Report)>>>,
}

impl Attempts {
    pub(super) fn new(name: String, fetcher: Fetcher, runner: Option<Runner>) -> Self {
        Self { name, fetcher, runner, judged: Arc::default() }
    }

    pub(super) async fn run(self, job: Job) -> Result<(Found, Outcome), Failure> {
        let answer = self.fetcher.fetch(&job.choice.request).await?;
        let mut version = Version {
            url: job.choice.request.source.to_string(),
            module: answer.module.digest,
            manifest: answer.manifest,
            index: answer.index,
            size: answer.module.size,
            path: answer.module.path,
            settings: job.choice.settings,
            verdict: None,
            is_fallback: false,
            vetting: Vetting::default(),
        };
        let mut approval = answer.approval;
        // For a rule that only warns, a fetch asks no server that it would not ask anyway.
        if answer.failure.is_none()
            && (approval.warning.is_some() || job.is_thorough && answer.outcome != Outcome::Pulled)
        {
            approval = seek(&self.fetcher, &job.choice.request, &version).await.unwrap_or(approval);
        }
        version.vetting.signers = approval.signers;
        let mut caveat = approval.warning.map(Failure::from);
        if let Some(runner) = self.runner.as_ref().filter(|_| job.trial != TrialMode::Off) {
            let report = self.judge(runner, &version).await;
            version.verdict = Some(report.verdict);
            if report.verdict == Verdict::Fail {
                let detail =
                    format!("{} failed its trial at {}: {report}", version.module, report.stage);
                let failure = Failure::new(Code::IncompatibleModule, detail);
                if job.trial == TrialMode::Enforce {
                    return Err(failure);
                }
                caveat = Some(failure);
            }
        }
        let stale = answer.failure.map(|failure| failure.to_string());
        Ok((Found { version, stale, caveat }, answer.outcome))
    }

    async fn judge(&self, runner: &Runner, version: &Version) -> Report {
        let id = version.id();
        if let Some((_, report)) = self.judged.lock().iter().find(|(judged, _)| *judged == id) {
            return report.clone();
        }
        let plugin = version.settings.for_trial(&self.name);
        let mut report = runner.trial(&version.path, &plugin).await;
        let redactor = Redactor::new(&plugin);
        report.logs.iter_mut().for_each(|line| *line = redactor.apply(line));
        if report.verdict == Verdict::Inconclusive {
            let (plugin, module, reason) =
                (&self.name, version.module, redactor.apply(&report.reason));
            tracing::warn!(plugin, %module, reason, "the trial is inconclusive, which blocks nothing");
        }
        // A module that was removed meanwhile has not had its trial.
        if is_cached(&self.fetcher, version).await {
            let mut judged = self.judged.lock();
            judged.push_front((id, report.clone()));
            judged.truncate(REMEMBERED);
        }
        report
    }
}

const REMEMBERED: usize = 4;
