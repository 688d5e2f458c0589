//! Reports on a plugin: builds its status, keeps its recent history, and writes the audit log.

mod in_envoy;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use larder_cache::Digest;
use larder_fetcher::Outcome;
use tokio::time::Instant;

use self::in_envoy::{notice, progress, proxy_status};
use super::{ReconcileContext, publisher::PublishResult};
use crate::{
    machine::{Machine, releases},
    model::{HistoryEntry, Progress, ProxyRuns, State, Status, VersionRef, tag_of},
    text::{comma_list, first_line, href, timestamp},
};

pub(super) struct StatusRecorder {
    name: String,
    context: Arc<ReconcileContext>,
    history: Vec<HistoryEntry>,
    /// The id, the module and the values' revision of the version that was last logged as
    /// published. The outer `None` means that nothing has been logged, and the inner one is the
    /// stand-in.
    logged: Option<Option<(Digest, Digest, Option<Digest>)>>,
    accepted: Option<VersionRef>,
    problem: Option<String>,
    /// The number of crashes that was last logged, and when.
    logged_crashes: Option<(u64, Instant)>,
    /// The percentage of requests that the published version was last logged to get.
    logged_share: u8,
    last_check: Option<(SystemTime, Option<Outcome>)>,
    /// Whether an Envoy has run the plugin since the sidecar started.
    was_loaded: bool,
    /// Whether the plugin has been usable since the sidecar started.
    was_usable: bool,
}

impl StatusRecorder {
    pub(super) fn new(name: String, context: Arc<ReconcileContext>) -> Self {
        let (history, logged, accepted, problem, last_check) = Default::default();
        let (was_loaded, was_usable) = (false, false);
        Self {
            name,
            context,
            history,
            logged,
            accepted,
            problem,
            logged_crashes: None,
            logged_share: 100,
            last_check,
            was_loaded,
            was_usable,
        }
    }

    pub(super) fn record_check(&mut self, outcome: Option<Outcome>) {
        self.last_check = Some((SystemTime::now(), outcome));
    }

    /// Logs what has changed since the last call, and returns the new status.
    pub(super) fn update(&mut self, machine: &Machine, published: &PublishResult) -> Status {
        let mut status = self.status(machine, published);
        let problem = status.error.clone().or_else(|| status.warning.clone());
        if problem != self.problem {
            if let Some(problem) = &problem {
                tracing::warn!(plugin = self.name, state = %status.state, problem, "a plugin has a problem");
            }
            self.add_history(problem.as_deref().unwrap_or("the problem is over"));
            self.problem = problem;
        }
        self.write_audit_log(machine, published.error.as_deref());
        let accepted = machine.saved_state().accepted;
        if let Some(accepted) = accepted.filter(|now| self.accepted != Some(*now)) {
            self.add_history(&format!("Envoy accepted {}", accepted.module));
        }
        self.accepted = accepted;
        self.log_crashes(status.crashes);
        self.log_traffic_share(machine);
        status.history.clone_from(&self.history);

        self.was_loaded |= status.proxies.iter().any(|proxy| proxy.sha256.is_some());
        self.was_usable |= status.is_usable();
        // Where no ACK is sure to come, a usable plugin is taken to have run.
        let awaits_ack = self.context.options.awaits_ack();
        let has_no_ack = status.proxies.is_empty() && !awaits_ack;
        status.has_served = self.was_loaded || self.was_usable && has_no_ack;
        status.progress = progress(machine, &status, awaits_ack);
        status
    }

    fn status(&self, machine: &Machine, published: &PublishResult) -> Status {
        let (saved_state, failure) = (machine.saved_state(), machine.failure());
        let error = [published.error.as_deref(), failure.as_ref().map(|it| it.detail.as_str())];
        let error = error.into_iter().flatten().map(str::to_owned).reduce(|a, b| a + "\n" + &b);
        let running = machine.running().map(|(version, _)| version);
        let proxies: Vec<_> =
            machine.proxies().iter().map(|it| proxy_status(it, machine, published)).collect();
        let all_keep_theirs = proxies.iter().all(|proxy| proxy.runs == ProxyRuns::Kept);
        let envoy_keeps_own_version =
            published.kept_in_file.is_some() || proxies.iter().any(|it| it.runs == ProxyRuns::Kept);
        let state = match machine.state() {
            State::Ready if published.error.is_some() || envoy_keeps_own_version => State::Degraded,
            State::Failed if !proxies.is_empty() && all_keep_theirs => State::Degraded,
            state => state,
        };
        let declared = machine.spec().map(|it| it.wanted.request.url());
        // While an edited URL is being tried, the state `ready` refers to the old URL, so that one
        // is shown.
        let url = running.filter(|_| state == State::Ready).map(|it| it.url.clone()).or(declared);
        let url = url.or_else(|| Some(saved_state.relayed.as_ref()?.url.clone()));
        let due =
            machine.next_attempt_at().map(|due| due.saturating_duration_since(Instant::now()));
        let declared_here = machine.spec().filter(|_| saved_state.relayed.is_none());
        let settings = running.map(|it| &it.settings);
        let settings = settings.or(machine.spec().map(|it| &it.wanted.settings));
        let (gate_offer, has_gate) =
            (machine.gate_offer(), self.context.options.has_gate && declared_here.is_some());
        Status {
            name: self.name.clone(),
            url: url.or_else(|| Some(running?.url.clone())).unwrap_or_default(),
            semver: machine
                .spec()
                .and_then(|it| Some(it.wanted.request.semver.as_ref()?.to_string())),
            state,
            sha256: running.map(|version| version.module.hex()),
            previous: saved_state.previous().map(|version| version.module.hex()),
            accepted: saved_state.accepted.map(|accepted| accepted.module.hex()),
            held: machine.held_back().ok().map(|version| version.module.hex()),
            error,
            code: failure.map(|failure| failure.code),
            warning: machine.warning().map(|cause| format!("the source is failing: {cause}")),
            notice: notice(machine, published, &proxies, &self.context.options),
            proxies,
            progress: Progress::UnderWay,
            rollout: machine.rollout_status(Instant::now()),
            automatic_rollback: saved_state.automatic_rollback(),
            crashes: machine.crash_count(),
            disabled: saved_state.scope.is_disabled,
            kind: saved_state.slot.kind,
            fail_strategy: running.map_or(saved_state.slot, |it| it.settings.slot).fail_strategy,
            vm_id: settings
                .map(|settings| settings.effective_vm_id(&self.name, &*self.context.delivery)),
            fallback: running.is_some_and(|version| version.is_fallback),
            published_url: running.map(|version| version.url.clone()),
            tag: running.and_then(|version| tag_of(&version.url)),
            verdict: running.and_then(|version| version.verdict),
            trial_reason: running.and_then(|version| version.trial_reason.clone()),
            signed_by: running
                .map(|version| version.signatures.signers.clone())
                .unwrap_or_default(),
            outcome: self.last_check.and_then(|(_, outcome)| Some(outcome?.to_string())),
            size: running.map(|version| version.size),
            path: running.and_then(|it| Some(it.path.as_ref()?.to_string_lossy().into_owned())),
            href: running.map(|version| href(&version.module)),
            manifest_digest: running.and_then(|version| version.manifest),
            index_digest: running.and_then(|version| version.index),
            gate_digest: gate_offer.current.filter(|_| has_gate).map(|module| module.image),
            gate_offer: Arc::new(gate_offer),
            last_check: self.last_check.map(|(at, _)| timestamp(at)),
            next_attempt: due.map(|due| timestamp(SystemTime::now() + due)),
            history: Vec::new(),
            releases: releases(machine).into(),
            config_error: None,
            secret: declared_here.and_then(|it| it.wanted.request.secret.clone()),
            relayed: saved_state.relayed.is_some(),
            removed: machine.is_removed(),
            is_declared: declared_here.is_some(),
            is_nacked: saved_state.is_nacked(),
            is_refused: machine.is_wanted_refused(),
            has_tried_all: machine.has_tried_all() && state != State::Pending,
            has_served: false,
            rollout_period: machine.rollout_period(),
        }
    }

    /// Logs the published version and adds it to the history, if it has changed since the last
    /// call.
    fn write_audit_log(&mut self, machine: &Machine, publish_error: Option<&str>) {
        let now = machine.running().map(|(version, _)| version);
        let identity = now.map(|it| (it.id(), it.module, it.record.values_revision));
        if machine.state() == State::Pending || self.logged == Some(identity) {
            return;
        }
        let cause =
            if now.is_none() && machine.cause() == "start" { "failed" } else { machine.cause() };
        let text = |digest: Option<Digest>| digest.map(|digest| digest.to_string());
        tracing::info!(
            plugin = self.name,
            cause,
            url = now.map(|version| version.url.as_str()),
            sha256 = now.map(|version| version.module.hex()),
            previous = self.logged.flatten().map(|(_, module, _)| module.hex()),
            manifest_digest = text(now.and_then(|version| version.manifest)),
            index_digest = text(now.and_then(|version| version.index)),
            config_hash = now.map(|version| version.settings.hash().hex()),
            verdict = now.map(|version| version.verdict.map_or("none".into(), |it| it.to_string())),
            signed_by = now.and_then(|version| comma_list(&version.signatures.signers)),
            stand_in = now.is_none(),
            error = publish_error,
            "published"
        );
        let what = now.map_or("the stand-in".into(), |it| format!("{} from {}", it.module, it.url));
        self.add_history(&format!("published {what} ({cause})"));
        self.logged = Some(identity);
    }

    /// A plugin may crash on every request, so this logs at most once a minute.
    fn log_crashes(&mut self, crashes: u64) {
        let is_due =
            |(logged, at): (u64, Instant)| crashes > logged && at.elapsed() >= CRASH_LOG_INTERVAL;
        if self.logged_crashes.map_or(crashes > 0, is_due) {
            tracing::warn!(plugin = self.name, crashes, "a plugin has crashed in Envoy");
            self.add_history("it crashed in Envoy");
            self.logged_crashes = Some((crashes, Instant::now()));
        }
    }

    fn log_traffic_share(&mut self, machine: &Machine) {
        let percent = match machine.saved_state().scope.is_disabled {
            true => 0,
            false => machine.canary().map_or(100, |(percent, ..)| percent),
        };
        if std::mem::replace(&mut self.logged_share, percent) != percent {
            let sha256 = machine.saved_state().published().map(|version| version.module.hex());
            tracing::info!(plugin = self.name, sha256, percent, "share of requests changed");
            self.add_history(&format!("the published version gets {percent}% of requests"));
        }
    }

    fn add_history(&mut self, what: &str) {
        self.history
            .insert(0, HistoryEntry { at: timestamp(SystemTime::now()), what: first_line(what) });
        self.history.truncate(MAX_HISTORY);
    }
}

const MAX_HISTORY: usize = 20;
const CRASH_LOG_INTERVAL: Duration = Duration::from_secs(60);
