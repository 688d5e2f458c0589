//! Reports on a plugin: builds its status, keeps its recent history, and writes the audit log.

use std::{sync::Arc, time::SystemTime};

use larder_cache::Digest;
use larder_fetcher::Outcome;
use tokio::time::Instant;

use super::{ReconcileContext, publisher::PublishResult};
use crate::{
    machine::{Machine, releases},
    model::{
        HistoryEntry, Loaded, Proxy, ProxyRuns, ProxyStatus, State, Status, Version, VersionRef,
        tag_of,
    },
    text::{comma_list, first_line, href, short_digest, timestamp},
};

pub(super) struct StatusRecorder {
    name: String,
    context: Arc<ReconcileContext>,
    history: Vec<HistoryEntry>,
    /// The id, the module and the values' revision of the version that was last logged as published. The outer `None`
    /// means that nothing has been logged, and the inner one is the stand-in.
    logged: Option<Option<(Digest, Digest, Option<Digest>)>>,
    accepted: Option<VersionRef>,
    problem: Option<String>,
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
        status.history.clone_from(&self.history);

        self.was_loaded |= status.proxies.iter().any(|proxy| proxy.sha256.is_some());
        self.was_usable |= status.is_usable();
        // An Envoy that reads files sends no ACK, so there a usable plugin is taken to have run.
        let has_no_ack = status.proxies.is_empty()
            && (self.context.options.writes_files() || !self.context.options.serves_grpc);
        status.has_served = self.was_loaded || self.was_usable && has_no_ack;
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
        let declared = machine.spec().map(|it| it.wanted.request.source.to_string());
        // While an edited URL is being tried, the state `ready` refers to the old URL, so that one
        // is shown.
        let url = running.filter(|_| state == State::Ready).map(|it| it.url.clone()).or(declared);
        let url = url.or_else(|| Some(saved_state.relayed.as_ref()?.url.clone()));
        let due =
            machine.next_attempt_at().map(|due| due.saturating_duration_since(Instant::now()));
        let declared_here = machine.spec().filter(|_| saved_state.relayed.is_none());
        let settings = running.map(|it| &it.settings);
        let settings = settings.or(machine.spec().map(|it| &it.wanted.settings));
        Status {
            name: self.name.clone(),
            url: url.or_else(|| Some(running?.url.clone())).unwrap_or_default(),
            state,
            sha256: running.map(|version| version.module.hex()),
            previous: saved_state.previous().map(|version| version.module.hex()),
            accepted: saved_state.accepted.map(|accepted| accepted.module.hex()),
            held: machine.held_back().ok().map(|version| version.module.hex()),
            error,
            code: failure.map(|failure| failure.code),
            warning: machine.warning().map(|cause| format!("the source is failing: {cause}")),
            notice: self.notice(machine, published, &proxies),
            proxies,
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
        }
    }

    /// Says where what Envoy does differs from what the state suggests.
    fn notice(
        &self,
        machine: &Machine,
        published: &PublishResult,
        proxies: &[ProxyStatus],
    ) -> Option<String> {
        let remedy = match machine.state() {
            State::Ready => "; `larder promote` replaces it",
            _ => "",
        };
        let usage = if let Some(kept) = &published.kept_in_file {
            let module = kept.module.hex();
            Some(format!(
                "its file still names {}, which a new Envoy may be unable to load{remedy}",
                short_digest(&module)
            ))
        } else if proxies.iter().any(|proxy| proxy.runs == ProxyRuns::Kept) {
            Some(format!(
                "an Envoy keeps the version that it runs, which a new Envoy would not get{remedy}"
            ))
        } else if published.was_directory_deleted && proxies.is_empty() {
            Some("envoy.dir was deleted and restored; an Envoy from before then sees no more updates until it restarts".into())
        } else if !proxies.is_empty() || published.has_file && !self.context.options.serves_grpc {
            None
        } else if published.has_file {
            Some("no Envoy is subscribed to this name; one may be reading its file".into())
        } else {
            self.context
                .options
                .serves_grpc
                .then(|| "not in use: no Envoy is subscribed to this name".into())
        };
        let removal = machine.is_removed().then(|| match published.has_file {
            true => "no longer declared, but served until you delete its file in envoy.dir".into(),
            false => "no longer declared, but served while an Envoy is subscribed".to_owned(),
        });
        removal.into_iter().chain(usage).reduce(|first, second| first + "; " + &second)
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

    fn add_history(&mut self, what: &str) {
        self.history
            .insert(0, HistoryEntry { at: timestamp(SystemTime::now()), what: first_line(what) });
        self.history.truncate(MAX_HISTORY);
    }
}

fn proxy_status(proxy: &Proxy, machine: &Machine, published: &PublishResult) -> ProxyStatus {
    let (publication, label) = (&published.publication, proxy.loaded.label());
    let mut versions = machine.saved_state().versions.iter();
    let version: Option<&Version> = label.and_then(|it| versions.find(|v| it.id.matches(&v.id())));
    ProxyStatus {
        node: proxy.node.id.clone(),
        envoy_version: proxy.node.version_text(),
        runs: match proxy.loaded {
            Loaded::Nothing => ProxyRuns::Nothing,
            Loaded::StandIn => ProxyRuns::StandIn,
            Loaded::Version(label) if publication.runs(&label) => ProxyRuns::Published,
            Loaded::Version(label) if publication.must_not_replace(&label) => ProxyRuns::Kept,
            Loaded::Version(_) => ProxyRuns::Outdated,
        },
        sha256: label.map(|label| label.module.hex()),
        url: version.map(|version| version.url.clone()),
        tag: version.and_then(|version| tag_of(&version.url)),
        verdict: version.and_then(|version| version.verdict),
    }
}

const MAX_HISTORY: usize = 20;
