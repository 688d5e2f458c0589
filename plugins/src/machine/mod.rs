//! Every decision about one plugin, with no I/O: what runs, and what to try when.

mod denial;
mod events;
mod fail_strategy;
mod history;
mod results;
mod rollback;
mod track;

use std::{path::PathBuf, sync::Arc, time::Duration};

use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::{Code, Policy};
use larder_preflight::Verdict;
use tokio::time::Instant;

pub(super) use self::events::{Event, Found, Job, Role, TrialProblem};
use self::track::Track;
use super::{
    Declaration, Failure, ReplaceRule, State, TrialMode, Wish,
    memory::{Memory, Relayed},
    migration::migrate,
    proxies::Proxy,
    replace_rule::PublishReason,
    version::Version,
};

pub(super) struct Machine {
    /// `None` once it is removed. It then keeps what it runs, for proxies that still refer to it.
    declaration: Option<Arc<Declaration>>,
    memory: Memory,
    denied: Arc<[DigestPrefix]>,
    proxies: Vec<Proxy>,
    wanted: Track,
    fallback: Track,
    /// The wanted version, while only a trial, a rollback or Envoy's rejection keeps it out.
    held: Option<Version>,
    /// The last attempt found a release that may not run. A rollback does not count.
    is_wanted_refused: bool,
    /// Changes when the attempts under way become pointless.
    round: u64,
    /// When the first attempt for this declaration counts as failed, though it goes on.
    overdue_at: Option<Instant>,
    is_pending: bool,
    /// Until then, a denied version runs on if there is no other and one may be coming.
    grace_until: Option<Instant>,
    warning: Option<String>,
    fallback_failure: Option<Failure>,
    cause: &'static str,
    random: fastrand::Rng,
}

impl Machine {
    pub(super) fn new(
        mut memory: Memory,
        declaration: Option<Arc<Declaration>>,
        denied: Arc<[DigestPrefix]>,
        now: Instant,
        random: fastrand::Rng,
    ) -> Self {
        memory.relayed.take_if(|_| declaration.is_some());
        migrate(&mut memory);
        let mut machine = Self {
            declaration: None,
            memory,
            denied: Arc::new([]),
            proxies: Vec::new(),
            wanted: Track::due_at(now),
            fallback: Track::due_at(now),
            held: None,
            is_wanted_refused: false,
            round: 0,
            overdue_at: None,
            is_pending: false,
            grace_until: None,
            warning: None,
            fallback_failure: None,
            cause: "start",
            random,
        };
        machine.configure(declaration, denied, now);
        machine.on_denial(now);
        // At a start, drop a denied version at once. The grace period only protects running proxies.
        machine.grace_until = None;
        machine.settle(now);
        if machine.memory.published().is_none() && machine.declaration.is_some() {
            (machine.is_pending, machine.memory.trouble) = (true, None);
        }
        machine.cause = "start";
        machine
    }

    pub(super) fn handle(&mut self, event: Event, now: Instant) {
        let mut before = self.memory.published().map(Version::id);
        match event {
            Event::Configured(None, denied) if self.memory.relayed.is_some() => {
                self.configure(self.declaration.clone(), denied, now);
            }
            Event::Configured(declaration, denied) => {
                self.memory.relayed = None;
                self.configure(declaration, denied, now);
                // A new fail strategy changes the id, but it is still the version that was published.
                before = self.memory.published().map(Version::id);
            }
            Event::Relayed(both) => self.relay(both.0, both.1, now),
            Event::Finished(role, result) => self.finish(role, *result, now),
            Event::Proxies(proxies) => self.on_proxies(proxies, now),
            Event::Acknowledged(accepted) => {
                self.memory.accepted = accepted;
                self.drop_spare_versions();
            }
            Event::Refused(id, node, words) => self.on_nack(id, &node, &words, now),
            Event::Unavailable(module, failure) => {
                self.on_withdrawal(|version| version.module == module, "lost", failure, now);
                self.set_path(module, None);
            }
            Event::Restored(module, path) => {
                self.set_path(module, Some(path));
                if self.memory.published().map(Version::id) != before {
                    self.cause = "restored";
                    self.wanted.hurry(now);
                }
            }
            Event::Refresh(force) => {
                if force {
                    self.memory.rejections.clear();
                    self.start_over(now);
                }
                for track in [&mut self.wanted, &mut self.fallback] {
                    track.hurry(now);
                    track.asks_source = true;
                    track.reruns_trial |= force;
                }
            }
            Event::Missing => [&mut self.wanted, &mut self.fallback]
                .into_iter()
                .for_each(|track| track.hurry(now)),
            Event::Rollback(target) => self.roll_back(target, now),
            Event::Promote => self.promote(),
            Event::ConditionsChanged => {
                let tracks = [&mut self.wanted, &mut self.fallback].into_iter();
                tracks.filter(|track| track.may_be_failing()).for_each(|track| track.hurry(now));
            }
            Event::Vetted(vettings) => {
                let versions = self.memory.versions.iter_mut();
                versions.zip(vettings).for_each(|(version, vetting)| version.vetting = vetting);
                // An attempt under way may have passed the old rules.
                self.start_over(now);
                self.on_denial(now);
            }
            Event::Untrusted(id, failure) => {
                if let Some(place) = self.memory.place_of(id) {
                    self.memory.versions[place].vetting.refusal = Some(failure);
                    self.on_denial(now);
                }
            }
            Event::Tick => {}
        }
        self.settle(now);
        self.record_change(before);
    }

    /// The next attempt that is due, which then counts as running.
    pub(super) fn next_job(&mut self, now: Instant) -> Option<Job> {
        let declaration = self.declaration.clone()?;
        let (role, track, choice) = if self.wanted.begin(now) {
            (Role::Wanted, &mut self.wanted, &declaration.wanted)
        } else if self.needs_fallback() && self.fallback.begin(now) {
            (Role::Fallback, &mut self.fallback, declaration.fallback.as_ref()?)
        } else {
            return None;
        };
        let mut choice = choice.clone();
        if track.asks_source && choice.policy() == Policy::IfNotPresent {
            choice.request.policy = Some(Policy::Always);
        }
        choice.request.version.take_if(|_| track.asks_source);
        Some(Job {
            role,
            choice,
            trial: declaration.trial,
            is_thorough: track.asks_source,
            reruns_trial: std::mem::take(&mut track.reruns_trial),
            incumbent: self.incumbent().cloned(),
        })
    }

    /// When to send [`Event::Tick`] and ask for jobs.
    pub(super) fn next_wake(&self) -> Option<Instant> {
        let fallback = self.fallback.due().filter(|_| self.needs_fallback());
        let times = [self.next_attempt(), fallback, self.overdue_at, self.grace_until];
        times.into_iter().flatten().min()
    }

    pub(super) fn next_attempt(&self) -> Option<Instant> {
        self.wanted.due().filter(|_| self.declaration.is_some())
    }

    pub(super) fn state(&self) -> State {
        match self.memory.published() {
            Some(running) if running.is_fallback || self.memory.trouble.is_some() => {
                State::Degraded
            }
            Some(_) => State::Ready,
            None if self.is_pending => State::Pending,
            None => State::Failed,
        }
    }

    pub(super) fn replace_rule(&self) -> ReplaceRule {
        let (memory, mode) = (&self.memory, self.declaration.as_ref().map(|it| it.trial));
        let reason = match memory.published().map(|version| (version, Some(version.id()))) {
            Some((version, id)) if id == memory.latest().map(Version::id) => {
                match version.verdict {
                    _ if version.record.is_promoted || id == memory.rollback_target => {
                        PublishReason::Chosen
                    }
                    _ if version.is_fallback => PublishReason::Substitute,
                    Some(Verdict::Inconclusive) | None if mode == Some(TrialMode::Enforce) => {
                        PublishReason::Inconclusive
                    }
                    _ => PublishReason::Wanted,
                }
            }
            _ => PublishReason::Substitute,
        };
        let refused = || memory.refused.iter();
        ReplaceRule {
            denied: self.denied.clone(),
            untrusted: refused().filter(|it| it.is_untrusted).filter_map(|it| it.id).collect(),
            known: (memory.versions.iter().map(Version::id))
                .chain(refused().filter_map(|release| release.id))
                .chain(memory.accepted.map(|accepted| accepted.id))
                .collect(),
            reason,
        }
    }

    /// An attempt was waiting in a queue until then, which does not count towards its timeout.
    pub(super) fn note_queued(&mut self, until: Instant) {
        if let Some((overdue_at, declaration)) =
            self.overdue_at.as_mut().zip(self.declaration.as_ref())
        {
            *overdue_at = (until + declaration.patience).max(*overdue_at);
        }
    }

    /// Whether each choice that matters has had one attempt.
    pub(super) fn has_tried_all(&self) -> bool {
        self.declaration.is_none()
            || self.wanted.has_ended && (self.fallback.has_ended || !self.needs_fallback())
    }

    /// Whether the declaration's first attempt has ended, or is overdue.
    pub(super) fn has_settled(&self) -> bool {
        self.overdue_at.is_none()
    }

    pub(super) fn failure(&self) -> Option<Failure> {
        let mut failure = self.memory.trouble.clone()?;
        if let Some(second) = self.fallback_failure.as_ref().filter(|_| self.needs_fallback()) {
            failure.detail += &format!("\nthe fallback failed too: {}", second.detail);
        }
        Some(failure)
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub(super) fn declaration(&self) -> Option<&Declaration> {
        self.declaration.as_deref()
    }

    /// Whether neither the file nor a control plane names the plugin any more.
    pub(super) fn is_removed(&self) -> bool {
        self.declaration.is_none() && self.memory.relayed.is_none()
    }

    pub(super) fn proxies(&self) -> &[Proxy] {
        &self.proxies
    }

    pub(super) fn is_wanted_refused(&self) -> bool {
        self.is_wanted_refused
    }

    pub(super) fn round(&self) -> u64 {
        self.round
    }

    pub(super) fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// Why what runs last changed.
    pub(super) fn cause(&self) -> &'static str {
        self.cause
    }

    fn configure(
        &mut self,
        declaration: Option<Arc<Declaration>>,
        denied: Arc<[DigestPrefix]>,
        now: Instant,
    ) {
        if declaration != self.declaration {
            // A removal forgets nothing, since it may be a slip that the next edit undoes.
            if let Some(declaration) = &declaration {
                if self.memory.apply_fail_strategy(declaration) && self.memory.published().is_some()
                {
                    self.cause = "wanted";
                }
                self.memory.slot = declaration.wanted.settings.slot;
            }
            self.overdue_at = declaration.as_ref().map(|it| now + it.patience);
            self.declaration = declaration;
            self.drop_spare_versions();
            self.start_over(now);
        }
        if denied != self.denied {
            self.denied = denied;
            if self.memory.trouble.is_some() {
                self.start_over(now);
            }
            self.on_denial(now);
        }
    }

    fn relay(&mut self, relayed: Relayed, Wish { slot, declaration, .. }: Wish, now: Instant) {
        self.memory.relayed = Some(relayed);
        let is_new = self.declaration.is_none() && self.memory.published().is_none();
        self.configure(declaration.clone().ok(), self.denied.clone(), now);
        match declaration {
            Ok(_) if is_new => (self.is_pending, self.memory.trouble) = (true, None),
            Ok(_) => {}
            Err(failure) => (self.memory.slot, self.memory.trouble) = (slot, Some(failure)),
        }
    }

    fn set_path(&mut self, module: Digest, path: Option<PathBuf>) {
        let versions = self.memory.versions.iter_mut().filter(|version| version.module == module);
        versions.for_each(|version| version.path.clone_from(&path));
    }

    fn start_over(&mut self, now: Instant) {
        (self.wanted, self.fallback) = (Track::due_at(now), Track::due_at(now));
        (self.warning, self.fallback_failure, self.held) = (None, None, None);
        self.round += 1;
    }

    /// Applies what follows from the time and from attempts that have ended.
    fn settle(&mut self, now: Instant) {
        if self.has_tried_all() {
            (self.overdue_at, self.grace_until, self.is_pending) = (None, None, false);
        }
        if self.overdue_at.take_if(|at| *at <= now).is_some() {
            let had_no_trouble = self.memory.trouble.is_none();
            if !self.wanted.has_ended {
                let patience = self.declaration.as_ref().map(|it| it.patience).unwrap_or_default();
                let detail = format!("the first attempt has taken over {patience:?}, and goes on");
                self.memory.trouble = Some(Failure::new(Code::Unavailable, detail));
            }
            self.is_pending &= had_no_trouble && self.needs_fallback();
            self.overdue_at = self.is_pending.then_some(now + LATE_FALLBACK);
        }
        self.is_pending &= !self.fallback.has_ended && self.memory.published().is_none();
        self.grace_until.take_if(|until| *until <= now);
        self.drop_denied_versions();
    }

    /// The version that is published, or will be once a denied one has gone.
    fn good_version(&self) -> Option<&Version> {
        let mut versions = self.memory.versions.iter();
        versions.find(|version| version.is_publishable() && version.denial(&self.denied).is_none())
    }

    /// The version that a new release would replace. Envoy may run it even if its module is missing.
    fn incumbent(&self) -> Option<&Version> {
        let mut versions = self.memory.versions.iter();
        versions.find(|it| !it.record.is_rolled_back && it.denial(&self.denied).is_none())
    }

    fn needs_fallback(&self) -> bool {
        self.declaration.as_ref().is_some_and(|declaration| declaration.fallback.is_some())
            && self.memory.trouble.is_some()
            && self.good_version().is_none_or(|version| version.is_fallback)
    }
}

/// Envoy waits 60 s in all.
const LATE_FALLBACK: Duration = Duration::from_secs(15);

#[cfg(test)]
mod tests;
