//! Every decision about one plugin, with no I/O: what runs, and what to try when.

mod results;
mod retreats;
mod track;

use std::{sync::Arc, time::Duration};

use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::{Code, Policy};
use tokio::time::Instant;

use self::track::Track;
use super::{
    Choice, Declaration, State, TrialMode, Wish,
    memory::{Accepted, Failure, Memory, Relayed, Version, Vetting},
};

pub(super) struct Machine {
    /// `None` once it is removed. It then keeps what it runs, for proxies that still refer to it.
    declaration: Option<Arc<Declaration>>,
    memory: Memory,
    denied: Arc<[DigestPrefix]>,
    wanted: Track,
    fallback: Track,
    /// Changes when the attempts under way become pointless.
    round: u64,
    /// When the first attempt for this declaration counts as failed, though it goes on.
    overdue_at: Option<Instant>,
    is_pending: bool,
    /// Until then, a banned version runs on if there is no other and one may be coming.
    reprieve: Option<Instant>,
    warning: Option<String>,
    fallback_failure: Option<Failure>,
    cause: &'static str,
    random: fastrand::Rng,
}

pub(super) enum Event {
    Configured(Option<Arc<Declaration>>, Arc<[DigestPrefix]>),
    Relayed(Box<(Relayed, Wish)>),
    Finished(Role, Box<Result<Found, Failure>>),
    /// `None` is the stand-in.
    Acknowledged(Option<Accepted>),
    Refused(Digest, String),
    /// That module is no longer in the cache.
    Lost(Digest),
    /// The file of the running module is gone, though Envoy may still have it loaded.
    Missing,
    /// With `true`, also forget rollbacks and Envoy's refusals.
    Refresh(bool),
    Rollback,
    SecretsChanged,
    /// The signature rules have changed. It is about each version in turn.
    Vetted(Vec<Vetting>),
    /// Time has passed.
    Tick,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Wanted,
    Fallback,
}

pub(super) struct Job {
    pub(super) role: Role,
    pub(super) choice: Choice,
    pub(super) trial: TrialMode,
    /// Whether to look for more signatures, though those in the cache will do.
    pub(super) is_thorough: bool,
}

/// A version that may run.
pub(super) struct Found {
    pub(super) version: Version,
    /// Why the source could not confirm it.
    pub(super) stale: Option<String>,
    /// The failed trial or signature rule that a `warn` lets through.
    pub(super) caveat: Option<Failure>,
}

impl Machine {
    pub(super) fn new(
        memory: Memory,
        declaration: Option<Arc<Declaration>>,
        denied: Arc<[DigestPrefix]>,
        now: Instant,
        random: fastrand::Rng,
    ) -> Self {
        let mut machine = Self {
            declaration: None,
            memory,
            denied: Arc::new([]),
            wanted: Track::due_at(now),
            fallback: Track::due_at(now),
            round: 0,
            overdue_at: None,
            is_pending: false,
            reprieve: None,
            warning: None,
            fallback_failure: None,
            cause: "start",
            random,
        };
        machine.memory.relayed.take_if(|_| declaration.is_some());
        machine.configure(declaration, denied, now);
        machine.heed_ban(now);
        // No proxy is known to have it loaded, so there is nothing to spare.
        machine.reprieve = None;
        machine.settle(now);
        if machine.memory.versions.is_empty() && machine.declaration.is_some() {
            (machine.is_pending, machine.memory.trouble) = (true, None);
        }
        machine.cause = "start";
        machine
    }

    pub(super) fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Configured(None, denied) if self.memory.relayed.is_some() => {
                self.configure(self.declaration.clone(), denied, now);
            }
            Event::Configured(declaration, denied) => {
                self.memory.relayed = None;
                self.configure(declaration, denied, now);
            }
            Event::Relayed(both) => self.relay(both.0, both.1, now),
            Event::Finished(role, result) => self.finish(role, *result, now),
            Event::Acknowledged(accepted) => {
                self.memory.accepted = accepted;
                self.drop_spare_versions();
            }
            Event::Refused(id, words) => self.heed_refusal(id, &words, now),
            Event::Lost(module) => {
                let detail = format!("{module} has gone from the cache, and is being pulled again");
                self.withdraw(
                    |version| version.module == module,
                    "lost",
                    Failure::new(Code::NotCached, detail),
                    now,
                );
            }
            Event::Refresh(forgives) => {
                self.memory.rejections.retain(|_| !forgives);
                for track in [&mut self.wanted, &mut self.fallback] {
                    track.hurry(now);
                    track.asks_source = true;
                }
            }
            Event::Missing => [&mut self.wanted, &mut self.fallback]
                .into_iter()
                .for_each(|track| track.hurry(now)),
            Event::Rollback => self.roll_back(),
            Event::SecretsChanged => {
                let tracks = [&mut self.wanted, &mut self.fallback].into_iter();
                tracks.filter(|track| track.may_be_failing()).for_each(|track| track.hurry(now));
            }
            Event::Vetted(vettings) => {
                let versions = self.memory.versions.iter_mut();
                versions.zip(vettings).for_each(|(version, vetting)| version.vetting = vetting);
                // An attempt under way may have passed the old rules.
                self.start_over(now);
                self.heed_ban(now);
            }
            Event::Tick => {}
        }
        self.settle(now);
    }

    /// The next attempt that is due, which then counts as running.
    pub(super) fn next_job(&mut self, now: Instant) -> Option<Job> {
        let declaration = self.declaration.clone()?;
        let (role, track, choice) = if self.wanted.begin(now) {
            (Role::Wanted, &self.wanted, &declaration.wanted)
        } else if self.needs_fallback() && self.fallback.begin(now) {
            (Role::Fallback, &self.fallback, declaration.fallback.as_ref()?)
        } else {
            return None;
        };
        let mut choice = choice.clone();
        if track.asks_source && choice.policy() == Policy::IfNotPresent {
            choice.request.policy = Some(Policy::Always);
        }
        choice.request.version.take_if(|_| track.asks_source);
        Some(Job { role, choice, trial: declaration.trial, is_thorough: track.asks_source })
    }

    /// When to send [`Event::Tick`] and ask for jobs.
    pub(super) fn next_wake(&self) -> Option<Instant> {
        let fallback = self.fallback.due().filter(|_| self.needs_fallback());
        [self.next_attempt(), fallback, self.overdue_at, self.reprieve].into_iter().flatten().min()
    }

    pub(super) fn next_attempt(&self) -> Option<Instant> {
        self.wanted.due().filter(|_| self.declaration.is_some())
    }

    pub(super) fn state(&self) -> State {
        match self.memory.versions.first() {
            Some(running) if running.is_fallback || self.memory.trouble.is_some() => {
                State::Degraded
            }
            Some(_) => State::Ready,
            None if self.is_pending => State::Pending,
            None => State::Failed,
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
                let fingerprint = Some(declaration.fingerprint());
                if fingerprint != self.memory.declared {
                    self.memory.rejections.retain(|rejection| !rejection.is_rollback);
                }
                (self.memory.declared, self.memory.slot) =
                    (fingerprint, declaration.wanted.settings.slot);
            }
            self.overdue_at = declaration.as_ref().map(|it| now + it.patience);
            self.declaration = declaration;
            self.start_over(now);
        }
        if denied != self.denied {
            self.denied = denied;
            if self.memory.trouble.is_some() {
                self.start_over(now);
            }
            self.heed_ban(now);
        }
    }

    fn relay(&mut self, relayed: Relayed, Wish { slot, declaration, .. }: Wish, now: Instant) {
        self.memory.relayed = Some(relayed);
        let is_new = self.declaration.is_none() && self.memory.versions.is_empty();
        self.configure(declaration.clone().ok(), self.denied.clone(), now);
        match declaration {
            Ok(_) if is_new => (self.is_pending, self.memory.trouble) = (true, None),
            Ok(_) => {}
            Err(failure) => (self.memory.slot, self.memory.trouble) = (slot, Some(failure)),
        }
    }

    fn heed_ban(&mut self, now: Instant) {
        if let Some(ban) = self.memory.versions.first().and_then(|it| it.ban(&self.denied)) {
            self.start_over(now);
            // The cache would only offer it again. One that lacks signatures may yet get them.
            self.wanted.asks_source = ban.cause == "denyDigests";
            self.memory.trouble = Some(ban.failure);
            self.reprieve.get_or_insert(now + REPRIEVE);
        }
    }

    fn start_over(&mut self, now: Instant) {
        (self.wanted, self.fallback) = (Track::due_at(now), Track::due_at(now));
        (self.warning, self.fallback_failure) = (None, None);
        self.round += 1;
    }

    /// Applies what follows from the time and from attempts that have ended.
    fn settle(&mut self, now: Instant) {
        if self.has_tried_all() {
            (self.overdue_at, self.reprieve, self.is_pending) = (None, None, false);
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
        self.is_pending &= !self.fallback.has_ended && self.memory.versions.is_empty();
        self.reprieve.take_if(|until| *until <= now);

        let is_banned = |version: &Version| version.ban(&self.denied).is_some();
        let versions = &mut self.memory.versions;
        if self.reprieve.is_some() && versions.iter().all(is_banned) {
            versions.truncate(1);
        } else {
            if let Some(ban) = versions.first().and_then(|running| running.ban(&self.denied)) {
                self.cause = ban.cause;
            }
            versions.retain(|version| !is_banned(version));
            self.reprieve = None;
        }
    }

    fn needs_fallback(&self) -> bool {
        let mut versions = self.memory.versions.iter();
        let good = versions.find(|version| version.ban(&self.denied).is_none());
        self.declaration.as_ref().is_some_and(|declaration| declaration.fallback.is_some())
            && self.memory.trouble.is_some()
            && good.is_none_or(|version| version.is_fallback)
    }
}

/// Envoy waits 60 s in all.
const LATE_FALLBACK: Duration = Duration::from_secs(15);
const REPRIEVE: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests;
