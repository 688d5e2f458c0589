//! Tells what becomes of a plugin: its status, its recent history, and the log for audits.

use std::time::SystemTime;

use larder_cache::Digest;
use larder_fetcher::Outcome;
use tokio::time::Instant;

use super::{
    State, Status,
    machine::Machine,
    memory::{Accepted, Version},
    status::Happening,
};
use crate::wire::href;
use crate::{wire::timestamp, words::listed};

#[derive(Default)]
pub(super) struct Chronicle {
    history: Vec<Happening>,
    /// The outer `None` is before anything is published, and the inner one is the stand-in.
    running: Option<Option<Version>>,
    accepted: Option<Accepted>,
    problem: Option<String>,
    last_check: Option<(SystemTime, Option<Outcome>)>,
}

impl Chronicle {
    pub(super) fn checked(&mut self, outcome: Option<Outcome>) {
        self.last_check = Some((SystemTime::now(), outcome));
    }

    /// Notes what has changed since the last call. `mishap` is why publishing failed.
    pub(super) fn update(&mut self, name: &str, machine: &Machine, mishap: Option<&str>) -> Status {
        let (memory, failure) = (machine.memory(), machine.failure());
        let error = [mishap, failure.as_ref().map(|failure| failure.detail.as_str())];
        let error = error.into_iter().flatten().map(str::to_owned).reduce(|a, b| a + "\n" + &b);
        let warning = machine.warning().map(|cause| format!("the source is failing: {cause}"));
        let problem = error.clone().or_else(|| warning.clone());
        if problem != self.problem {
            if let Some(problem) = &problem {
                tracing::warn!(plugin = name, state = %machine.state(), problem, "a plugin has a problem");
            }
            self.note(problem.as_deref().unwrap_or("the problem is over"));
            self.problem = problem;
        }
        self.audit(name, machine, mishap);
        if let Some(accepted) = memory.accepted.filter(|now| self.accepted != Some(*now)) {
            self.note(&format!("Envoy accepted {}", accepted.module));
        }
        self.accepted = memory.accepted;

        let running = memory.versions.first();
        let state = match machine.state() {
            State::Ready if mishap.is_some() => State::Degraded,
            state => state,
        };
        let declared = machine.declaration().map(|it| it.wanted.request.source.to_string());
        // While an edit is being tried, `ready` is about the URL before it.
        let url = running.filter(|_| state == State::Ready).map(|it| it.url.clone()).or(declared);
        let url = url.or_else(|| Some(memory.relayed.as_ref()?.url.clone()));
        let due = machine.next_attempt().map(|due| due.saturating_duration_since(Instant::now()));
        let declared_here = machine.declaration().filter(|_| memory.relayed.is_none());
        Status {
            name: name.to_owned(),
            url: url.unwrap_or_default(),
            state,
            sha256: running.map(|version| version.module.hex()),
            previous: memory.versions.get(1).map(|version| version.module.hex()),
            accepted: memory.accepted.map(|accepted| accepted.module.hex()),
            error,
            code: failure.map(|failure| failure.code),
            warning,
            kind: memory.slot.kind,
            fail_strategy: memory.slot.fail_strategy,
            fallback: running.is_some_and(|version| version.is_fallback),
            verdict: running.and_then(|version| version.verdict),
            signed_by: running.map(|version| version.vetting.signers.clone()).unwrap_or_default(),
            outcome: self.last_check.and_then(|(_, outcome)| Some(outcome?.to_string())),
            size: running.map(|version| version.size),
            path: running.map(|version| version.path.to_string_lossy().into_owned()),
            href: running.map(|version| href(&version.module)),
            manifest_digest: running.and_then(|version| version.manifest),
            index_digest: running.and_then(|version| version.index),
            last_check: self.last_check.map(|(at, _)| timestamp(at)),
            next_attempt: due.map(|due| timestamp(SystemTime::now() + due)),
            history: self.history.clone(),
            config_error: None,
            secret: declared_here.and_then(|it| it.wanted.request.secret.clone()),
            relayed: memory.relayed.is_some(),
            is_declared: declared_here.is_some(),
            is_rejected: memory.is_rejected(),
            has_tried_all: machine.has_tried_all(),
        }
    }

    fn audit(&mut self, name: &str, machine: &Machine, mishap: Option<&str>) {
        let now = machine.memory().versions.first();
        let before = self.running.as_ref().map(Option::as_ref);
        let id = |version: Option<&Version>| version.map(Version::id);
        if machine.state() == State::Pending || before.map(id) == Some(id(now)) {
            return;
        }
        let cause =
            if now.is_none() && machine.cause() == "start" { "failed" } else { machine.cause() };
        let text = |digest: Option<Digest>| digest.map(|digest| digest.to_string());
        tracing::info!(
            plugin = name,
            cause,
            url = now.map(|version| version.url.as_str()),
            sha256 = now.map(|version| version.module.hex()),
            previous = before.flatten().map(|version| version.module.hex()),
            manifest_digest = text(now.and_then(|version| version.manifest)),
            index_digest = text(now.and_then(|version| version.index)),
            config_hash = now.map(|version| version.settings.hash().hex()),
            verdict = now.map(|version| version.verdict.map_or("none".into(), |it| it.to_string())),
            signed_by = now.and_then(|version| listed(&version.vetting.signers)),
            stand_in = now.is_none(),
            error = mishap,
            "published"
        );
        let what = now.map_or("the stand-in".into(), |it| format!("{} from {}", it.module, it.url));
        self.note(&format!("published {what} ({cause})"));
        self.running = Some(now.cloned());
    }

    fn note(&mut self, what: &str) {
        let what = what.lines().next().unwrap_or_default().chars().take(MAX_CHARS).collect();
        self.history.insert(0, Happening { at: timestamp(SystemTime::now()), what });
        self.history.truncate(MAX_HAPPENINGS);
    }
}

const MAX_HAPPENINGS: usize = 20;
const MAX_CHARS: usize = 500;
