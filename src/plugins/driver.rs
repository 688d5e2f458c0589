//! One task for each plugin, which feeds its machine and does what that decides.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use larder_cache::Digest;
use larder_fetcher::{Code, Outcome};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinSet, spawn_blocking},
    time::{Instant, MissedTickBehavior, interval_at, sleep_until},
};

use super::{
    Shared, State,
    attempt::Attempts,
    chronicle::Chronicle,
    machine::{Event, Found, Machine, Role},
    memory::Failure,
    publisher::Publisher,
};

/// An event, and whom to tell once the status shows what came of it.
pub(super) type Message = (Event, Option<oneshot::Sender<()>>);

pub(super) struct Driver {
    name: String,
    shared: Arc<Shared>,
    machine: Machine,
    publisher: Arc<Mutex<Publisher>>,
    chronicle: Chronicle,
    mishap: Option<String>,
}

type Attempted = (Role, Result<(Found, Outcome), Failure>);

impl Driver {
    pub(super) fn new(name: String, shared: Arc<Shared>, machine: Machine) -> Self {
        let publisher = Arc::new(Mutex::new(Publisher::new(name.clone(), shared.clone())));
        Self { name, shared, machine, publisher, chronicle: Chronicle::default(), mishap: None }
    }

    /// Publishes what was restored, before any attempt. Returns why that failed, if it did.
    pub(super) async fn open(&mut self) -> Option<String> {
        self.publish().await;
        self.mishap.clone()
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        let attempts = Attempts::new(
            self.name.clone(),
            self.shared.fetcher.clone(),
            self.shared.runner.clone(),
        );
        let (mut running, mut round) = (JoinSet::<Attempted>::new(), self.machine.round());
        // A refresh is answered by an attempt that begins after it.
        let (mut refreshes, mut begun_refreshes) = (Vec::new(), Vec::new());
        let mut secrets = self.next_change_of_secrets();
        let mut repair = JoinSet::new();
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
                running.spawn(attempts.clone().run(job).map(move |result| (role, result)));
            }

            let (wake, mut answered) = (self.machine.next_wake(), Vec::new());
            let event = tokio::select! {
                message = inbox.recv() => {
                    let Some((event, waiter)) = message else { return };
                    let waiters = if matches!(event, Event::Refresh(_)) { &mut refreshes } else { &mut answered };
                    waiters.retain(|waiter: &oneshot::Sender<()>| !waiter.is_closed());
                    waiters.extend(waiter);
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
                    if repair.is_empty() {
                        repair.spawn(self.repair());
                    }
                    Event::Tick
                }
                Some(Ok(is_lost)) = repair.join_next() => if is_lost { Event::Missing } else { continue },
            };
            self.handle(event).await;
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
            && !self.is_cached(module).await
        {
            self.machine.handle(Event::Lost(module), Instant::now());
        }
        self.publish().await;
    }

    async fn publish(&mut self) {
        let (publisher, memory) = (self.publisher.clone(), self.machine.memory().clone());
        let is_pending = self.machine.state() == State::Pending;
        let published = spawn_blocking(move || publisher.lock().publish(&memory, is_pending)).await;
        self.mishap = published
            .unwrap_or_else(|error| Err(error.into()))
            .err()
            .map(|error| format!("{error:#}"));
        let status = self.chronicle.update(&self.name, &self.machine, self.mishap.as_deref());
        self.shared.statuses.send_modify(|all| drop(all.insert(self.name.clone(), status)));
    }

    /// Envoy also refuses a good module whose file is gone, and that must not be held against it.
    async fn unless_lost(&self, event: Event) -> Event {
        let Event::Refused(id, _) = &event else { return event };
        let refused = self.machine.memory().versions.iter().find(|version| version.id() == *id);
        match refused.map(|version| version.module) {
            Some(module) if !self.is_cached(module).await => Event::Lost(module),
            _ => event,
        }
    }

    async fn is_cached(&self, module: Digest) -> bool {
        let store = self.shared.fetcher.store().clone();
        !matches!(spawn_blocking(move || store.module(&module)).await, Ok(Ok(None)))
    }

    /// Pulls damaged or deleted modules again. Says whether the running one is beyond that.
    fn repair(&self) -> impl Future<Output = bool> + use<> {
        let fetcher = self.shared.fetcher.clone();
        let modules: Vec<_> =
            self.machine.memory().versions.iter().map(|version| version.module).collect();
        async move {
            let mut is_lost = false;
            for (place, module) in modules.into_iter().enumerate() {
                let failure = fetcher.module(module).await.err();
                is_lost |= place == 0
                    && failure.is_some_and(|error| error.code() != Code::UntrustedModule);
            }
            is_lost
        }
    }

    fn next_change_of_secrets(&self) -> BoxFuture<'static, ()> {
        let own = self.machine.declaration().and_then(|it| it.wanted.request.secret.clone());
        let names = self.shared.registry_secrets.iter().cloned().chain(own).collect();
        self.shared.secrets.next_change(names).boxed()
    }
}

const UPKEEP: Duration = Duration::from_secs(10);
