//! One task for each plugin, which feeds its machine and does what that decides.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use larder_cache::DigestPrefix;
use larder_fetcher::{Code, Fetcher, Outcome};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::{JoinSet, spawn_blocking},
    time::{Instant, MissedTickBehavior, interval_at, sleep_until},
};

use super::{
    Declaration, Shared, State,
    attempt::Attempts,
    chronicle::Chronicle,
    machine::{Event, Found, Machine, Role},
    memory::{Failure, Memory, Version},
    publisher::Publisher,
    repair::{Repair, is_cached, repair},
    vetting::{seek_signatures, vet},
};
use crate::envoy::Resource;

pub(super) enum Message {
    /// With whom to tell once the status shows what came of it. Silence means a refusal.
    Event(Event, oneshot::Sender<()>),
    /// Neither the file nor a control plane wants this plugin any more.
    Forget,
}

pub(super) struct Driver {
    name: String,
    shared: Arc<Shared>,
    machine: Machine,
    publisher: Arc<Mutex<Publisher>>,
    chronicle: Chronicle,
    mishap: Option<String>,
    rules: watch::Receiver<u64>,
}

type Attempted = (Role, Result<(Found, Outcome), Failure>);

impl Driver {
    pub(super) fn new(
        name: String,
        shared: Arc<Shared>,
        memory: Memory,
        declaration: Option<Arc<Declaration>>,
        denied: Arc<[DigestPrefix]>,
    ) -> Self {
        let machine =
            Machine::new(memory, declaration, denied, Instant::now(), fastrand::Rng::new());
        let publisher = Arc::new(Mutex::new(Publisher::new(name.clone(), shared.clone())));
        let (chronicle, rules) = (Chronicle::default(), shared.rules.subscribe());
        Self { name, shared, machine, publisher, chronicle, mishap: None, rules }
    }

    /// Publishes what was restored, before any attempt. Returns why that failed, if it did.
    pub(super) async fn open(&mut self) -> Option<String> {
        self.publish().await;
        self.mishap.clone()
    }

    pub(super) async fn serve(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        while self.run(&mut inbox).await.is_some() {
            self.offer(None);
            let (Self { name, shared, publisher, .. }, relayed) =
                (&self, self.machine.memory().relayed.clone());
            let publisher = publisher.clone();
            if let Ok(Err(error)) = spawn_blocking(move || publisher.lock().erase()).await {
                tracing::warn!(
                    plugin = name,
                    error = format!("{error:#}"),
                    "cannot forget a plugin"
                );
            }
            shared.statuses.send_modify(|all| drop(all.remove(name)));
            tracing::info!(plugin = name, "forgotten");
            let denied = {
                let mut roster = shared.roster.lock();
                if roster.retire(name) {
                    return;
                }
                roster.denied.clone()
            };
            self = Self::new(
                name.clone(),
                shared.clone(),
                Memory { relayed, ..Memory::default() },
                None,
                denied,
            );
        }
    }

    /// Ends with `Some` when the plugin is to be forgotten.
    async fn run(&mut self, inbox: &mut mpsc::UnboundedReceiver<Message>) -> Option<()> {
        let attempts = Attempts::new(
            self.name.clone(),
            self.shared.fetcher.clone(),
            self.shared.runner.clone(),
        );
        let (mut running, mut round) = (JoinSet::<Attempted>::new(), self.machine.round());
        // A refresh is answered by an attempt that begins after it.
        let (mut refreshes, mut begun_refreshes) = (Vec::new(), Vec::new());
        let mut wishes = Vec::new();
        let mut secrets = self.next_change_of_secrets();
        let (mut repairing, mut seeking) = (JoinSet::new(), JoinSet::new());
        let mut upkeep = interval_at(Instant::now() + UPKEEP, UPKEEP);
        upkeep.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if round != self.machine.round() {
                (running, round) = (JoinSet::new(), self.machine.round());
                refreshes.append(&mut begun_refreshes);
                secrets = self.next_change_of_secrets();
            }
            while let Some(job) = self.machine.next_job(Instant::now()) {
                let role = job.role;
                if role == Role::Wanted {
                    begun_refreshes.append(&mut refreshes);
                }
                // Otherwise a panic would leave the attempt running for ever.
                let attempt = AssertUnwindSafe(attempts.clone().run(job)).catch_unwind();
                let cut_short =
                    |_| Err(Failure::new(Code::Unavailable, "the attempt was cut short".into()));
                running.spawn(attempt.map(move |result| (role, result.unwrap_or_else(cut_short))));
            }

            let (wake, mut answered) = (self.machine.next_wake(), Vec::new());
            let event = tokio::select! {
                message = inbox.recv() => {
                    let Message::Event(event, waiter) = message? else { return Some(()) };
                    if matches!(event, Event::Rollback) && !self.has_file(1).await {
                        continue;
                    }
                    let waiters = match event {
                        Event::Refresh(_) => &mut refreshes,
                        Event::Relayed(..) => &mut wishes,
                        _ => &mut answered,
                    };
                    waiters.retain(|waiter: &oneshot::Sender<()>| !waiter.is_closed());
                    waiters.push(waiter);
                    self.unless_lost(event).await
                }
                Some(Ok((role, result))) = running.join_next() => {
                    if role == Role::Wanted {
                        self.chronicle.checked(result.as_ref().ok().map(|(_, outcome)| *outcome));
                        answered.append(&mut begun_refreshes);
                    }
                    Event::Finished(role, Box::new(result.map(|(found, _)| found)))
                }
                () = &mut secrets => {
                    secrets = self.next_change_of_secrets();
                    Event::SecretsChanged
                }
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => Event::Tick,
                _ = upkeep.tick() => {
                    if repairing.is_empty() {
                        repairing.spawn(self.chore(repair));
                    }
                    Event::Tick
                }
                Ok(()) = self.rules.changed() => {
                    seeking = JoinSet::new();
                    seeking.spawn(self.chore(seek_signatures));
                    continue;
                }
                Some(_) = seeking.join_next() => self.vet().await,
                Some(Ok(outcome)) = repairing.join_next() => {
                    self.publisher.lock().doubt_files(outcome == Repair::Done);
                    if outcome == Repair::Failed {
                        upkeep.reset_after(AFTER_FAILED_REPAIR);
                        Event::Missing
                    } else {
                        Event::Tick
                    }
                }
            };
            self.handle(event).await;
            if self.machine.has_settled() {
                answered.append(&mut wishes);
            }
            for waiter in answered {
                let _ = waiter.send(());
            }
        }
    }

    async fn handle(&mut self, event: Event) {
        let running =
            |machine: &Machine| machine.memory().versions.first().map(|version| version.module);
        let before = running(&self.machine);
        self.machine.handle(event, Instant::now());
        // Envoy must never be given a path that leads nowhere.
        while let Some(module) = running(&self.machine).filter(|module| Some(*module) != before)
            && !self.has_file(0).await
        {
            self.machine.handle(Event::Lost(module), Instant::now());
        }
        self.publish().await;
    }

    async fn publish(&mut self) {
        let (publisher, memory) = (self.publisher.clone(), self.machine.memory().clone());
        let (resource, stored) =
            match spawn_blocking(move || publisher.lock().publish(&memory)).await {
                Ok((resource, stored)) => (Some(resource), stored),
                Err(error) => (None, Err(error.into())),
            };
        self.mishap = stored.err().map(|error| format!("{error:#}"));
        let status = self.chronicle.update(&self.name, &self.machine, self.mishap.as_deref());
        self.shared.statuses.send_modify(|all| drop(all.insert(self.name.clone(), status)));
        // Last, so that the status is never behind what a stream has sent.
        if let Some(resource) = resource {
            let is_pending = self.machine.state() == State::Pending;
            self.offer((!is_pending).then_some(resource));
        }
    }

    /// Shows the resource to the gRPC streams, and wakes them only if that is news.
    fn offer(&self, resource: Option<Arc<Resource>>) {
        self.shared.board.send_if_modified(|board| {
            if board.get(&self.name) == resource.as_ref() {
                return false;
            }
            match resource {
                Some(resource) => board.insert(self.name.clone(), resource),
                None => board.remove(&self.name),
            };
            true
        });
    }

    /// Envoy also refuses a good module whose file is gone, and that must not be held against it.
    async fn unless_lost(&self, event: Event) -> Event {
        let Event::Refused(id, _) = &event else { return event };
        let refused = self.machine.memory().versions.iter().find(|version| version.id() == *id);
        match refused {
            Some(version) if !is_cached(&self.shared.fetcher, version).await => {
                Event::Lost(version.module)
            }
            _ => event,
        }
    }

    /// Whether there is a version at that place, and Envoy could load it.
    async fn has_file(&self, place: usize) -> bool {
        match self.machine.memory().versions.get(place) {
            Some(version) => is_cached(&self.shared.fetcher, version).await,
            None => false,
        }
    }

    fn chore<T>(&self, start: fn(Fetcher, Option<Declaration>, Vec<Version>) -> T) -> T {
        let (declaration, memory) = (self.machine.declaration().cloned(), self.machine.memory());
        start(self.shared.fetcher.clone(), declaration, memory.versions.clone())
    }

    async fn vet(&self) -> Event {
        let (fetcher, versions) =
            (self.shared.fetcher.clone(), self.machine.memory().versions.clone());
        let vet_all = move || versions.iter().map(|version| vet(&fetcher, version)).collect();
        spawn_blocking(vet_all).await.map_or(Event::Tick, Event::Vetted)
    }

    fn next_change_of_secrets(&self) -> BoxFuture<'static, ()> {
        let own = self.machine.declaration().and_then(|it| it.wanted.request.secret.clone());
        let names = self.shared.registry_secrets.iter().cloned().chain(own).collect();
        self.shared.secrets.next_change(names).boxed()
    }
}

const UPKEEP: Duration = Duration::from_secs(10);
/// The longest back-off of an attempt.
const AFTER_FAILED_REPAIR: Duration = Duration::from_secs(30);
