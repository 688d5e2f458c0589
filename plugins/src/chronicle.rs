//! Tells what becomes of a plugin: its status, its recent history, and the log for audits.

use std::time::SystemTime;

use larder_cache::Digest;
use larder_fetcher::Outcome;
use tokio::time::Instant;

use super::{
    Loaded, State, Status,
    history::releases,
    machine::Machine,
    memory::Accepted,
    proxies::Proxy,
    publisher::Published,
    setup::Delivery,
    status::{Happening, ProxyRuns, ProxyStatus, tag_of},
    version::Version,
};
use crate::{
    wire::{href, timestamp},
    words::{first_line, listed, short},
};

pub(super) struct Chronicle {
    name: String,
    delivery: Delivery,
    history: Vec<Happening>,
    /// The id and module of what was last logged as published. The outer `None` is before anything
    /// is, and the inner one is the stand-in.
    logged: Option<Option<(Digest, Digest)>>,
    accepted: Option<Accepted>,
    problem: Option<String>,
    last_check: Option<(SystemTime, Option<Outcome>)>,
    /// Since the sidecar started: whether an Envoy has run it, and whether one could have.
    was_loaded: bool,
    was_usable: bool,
}

impl Chronicle {
    pub(super) fn new(name: String, delivery: Delivery) -> Self {
        let (history, logged, accepted, problem, last_check) = Default::default();
        let (was_loaded, was_usable) = (false, false);
        Self {
            name,
            delivery,
            history,
            logged,
            accepted,
            problem,
            last_check,
            was_loaded,
            was_usable,
        }
    }

    pub(super) fn checked(&mut self, outcome: Option<Outcome>) {
        self.last_check = Some((SystemTime::now(), outcome));
    }

    /// Notes what has changed since the last call.
    pub(super) fn update(&mut self, machine: &Machine, published: &Published) -> Status {
        let mut status = self.status(machine, published);
        let problem = status.error.clone().or_else(|| status.warning.clone());
        if problem != self.problem {
            if let Some(problem) = &problem {
                tracing::warn!(plugin = self.name, state = %status.state, problem, "a plugin has a problem");
            }
            self.note(problem.as_deref().unwrap_or("the problem is over"));
            self.problem = problem;
        }
        self.audit(machine, published.error.as_deref());
        let accepted = machine.memory().accepted;
        if let Some(accepted) = accepted.filter(|now| self.accepted != Some(*now)) {
            self.note(&format!("Envoy accepted {}", accepted.module));
        }
        self.accepted = accepted;
        status.history.clone_from(&self.history);

        self.was_loaded |= status.proxies.iter().any(|proxy| proxy.sha256.is_some());
        self.was_usable |= status.is_usable();
        // An Envoy that reads files sends no ACK, so there a usable plugin is taken to have run.
        let has_no_ack =
            status.proxies.is_empty() && (self.delivery.by_files || !self.delivery.by_grpc);
        status.has_served = self.was_loaded || self.was_usable && has_no_ack;
        status
    }

    fn status(&self, machine: &Machine, published: &Published) -> Status {
        let (memory, failure) = (machine.memory(), machine.failure());
        let error = [published.error.as_deref(), failure.as_ref().map(|it| it.detail.as_str())];
        let error = error.into_iter().flatten().map(str::to_owned).reduce(|a, b| a + "\n" + &b);
        let running = memory.published();
        let proxies: Vec<_> =
            machine.proxies().iter().map(|it| proxy_status(it, machine, published)).collect();
        let all_keep_theirs = proxies.iter().all(|proxy| proxy.runs == ProxyRuns::Kept);
        let is_kept_out =
            published.kept_in_file.is_some() || proxies.iter().any(|it| it.runs == ProxyRuns::Kept);
        let state = match machine.state() {
            State::Ready if published.error.is_some() || is_kept_out => State::Degraded,
            State::Failed if !proxies.is_empty() && all_keep_theirs => State::Degraded,
            state => state,
        };
        let declared = machine.declaration().map(|it| it.wanted.request.source.to_string());
        // While an edit is being tried, `ready` is about the URL before it.
        let url = running.filter(|_| state == State::Ready).map(|it| it.url.clone()).or(declared);
        let url = url.or_else(|| Some(memory.relayed.as_ref()?.url.clone()));
        let due = machine.next_attempt().map(|due| due.saturating_duration_since(Instant::now()));
        let declared_here = machine.declaration().filter(|_| memory.relayed.is_none());
        let settings = running.map(|it| &it.settings);
        let settings = settings.or(machine.declaration().map(|it| &it.wanted.settings));
        Status {
            name: self.name.clone(),
            url: url.or_else(|| Some(running?.url.clone())).unwrap_or_default(),
            state,
            sha256: running.map(|version| version.module.hex()),
            previous: memory.previous().map(|version| version.module.hex()),
            accepted: memory.accepted.map(|accepted| accepted.module.hex()),
            held: machine.held().ok().map(|version| version.module.hex()),
            error,
            code: failure.map(|failure| failure.code),
            warning: machine.warning().map(|cause| format!("the source is failing: {cause}")),
            notice: self.notice(machine, published, &proxies),
            proxies,
            kind: memory.slot.kind,
            fail_strategy: running.map_or(memory.slot, |it| it.settings.slot).fail_strategy,
            vm_id: settings.map(|settings| settings.vm_id(&self.name)),
            fallback: running.is_some_and(|version| version.is_fallback),
            published_url: running.map(|version| version.url.clone()),
            tag: running.and_then(|version| tag_of(&version.url)),
            verdict: running.and_then(|version| version.verdict),
            trial_reason: running.and_then(|version| version.trial_reason.clone()),
            signed_by: running.map(|version| version.vetting.signers.clone()).unwrap_or_default(),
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
            relayed: memory.relayed.is_some(),
            removed: machine.is_removed(),
            is_declared: declared_here.is_some(),
            is_rejected: memory.is_rejected(),
            is_refused: machine.is_wanted_refused(),
            has_tried_all: machine.has_tried_all(),
            has_served: false,
        }
    }

    /// Says where what Envoy does differs from what the state suggests.
    fn notice(
        &self,
        machine: &Machine,
        published: &Published,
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
                short(&module)
            ))
        } else if proxies.iter().any(|proxy| proxy.runs == ProxyRuns::Kept) {
            Some(format!(
                "an Envoy keeps the version that it runs, which a new Envoy would not get{remedy}"
            ))
        } else if published.was_directory_deleted && proxies.is_empty() {
            Some("envoy.dir was deleted and restored; an Envoy from before then sees no more updates until it restarts".into())
        } else if !proxies.is_empty() || published.has_file && !self.delivery.by_grpc {
            None
        } else if published.has_file {
            Some("no Envoy is subscribed to this name; one may be reading its file".into())
        } else {
            self.delivery.by_grpc.then(|| "not in use: no Envoy is subscribed to this name".into())
        };
        let removal = machine.is_removed().then(|| match published.has_file {
            true => "no longer declared, but served until you delete its file in envoy.dir".into(),
            false => "no longer declared, but served while an Envoy is subscribed".to_owned(),
        });
        removal.into_iter().chain(usage).reduce(|first, second| first + "; " + &second)
    }

    fn audit(&mut self, machine: &Machine, publish_error: Option<&str>) {
        let now = machine.memory().published();
        let identity = now.map(|version| (version.id(), version.module));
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
            previous = self.logged.flatten().map(|(_, module)| module.hex()),
            manifest_digest = text(now.and_then(|version| version.manifest)),
            index_digest = text(now.and_then(|version| version.index)),
            config_hash = now.map(|version| version.settings.hash().hex()),
            verdict = now.map(|version| version.verdict.map_or("none".into(), |it| it.to_string())),
            signed_by = now.and_then(|version| listed(&version.vetting.signers)),
            stand_in = now.is_none(),
            error = publish_error,
            "published"
        );
        let what = now.map_or("the stand-in".into(), |it| format!("{} from {}", it.module, it.url));
        self.note(&format!("published {what} ({cause})"));
        self.logged = Some(identity);
    }

    fn note(&mut self, what: &str) {
        self.history
            .insert(0, Happening { at: timestamp(SystemTime::now()), what: first_line(what) });
        self.history.truncate(MAX_HAPPENINGS);
    }
}

fn proxy_status(proxy: &Proxy, machine: &Machine, published: &Published) -> ProxyStatus {
    let (resource, label) = (&published.resource, proxy.loaded.label());
    let mut versions = machine.memory().versions.iter();
    let version: Option<&Version> = label.and_then(|it| versions.find(|v| it.id.matches(&v.id())));
    ProxyStatus {
        node: proxy.node.id.clone(),
        envoy_version: proxy.node.release_in_words(),
        runs: match proxy.loaded {
            Loaded::Nothing => ProxyRuns::Nothing,
            Loaded::StandIn => ProxyRuns::StandIn,
            Loaded::Version(label) if resource.runs(&label) => ProxyRuns::Published,
            Loaded::Version(label) if resource.leaves_alone(&label) => ProxyRuns::Kept,
            Loaded::Version(_) => ProxyRuns::Outdated,
        },
        sha256: label.map(|label| label.module.hex()),
        url: version.map(|version| version.url.clone()),
        tag: version.and_then(|version| tag_of(&version.url)),
        verdict: version.and_then(|version| version.verdict),
    }
}

const MAX_HAPPENINGS: usize = 20;
