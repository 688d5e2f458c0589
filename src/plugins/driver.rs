//! One task for each plugin, which feeds its machine and does what that decides.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::{Code, Fetcher, Outcome};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::{JoinSet, spawn_blocking},
    time::{Instant, sleep_until},
};

use super::{
    Declaration, Failure, Node, Shared, State,
    attempt::Attempts,
    chronicle::Chronicle,
    machine::{Event, Found, Machine, Role},
    memory::Memory,
    publisher::{Published, Publisher, Snapshot},
    repair::{Repairs, check_loadable, is_cached, lost, repair},
    version::Version,
    vetting::{seek_signatures, vet},
};
use crate::{envoy::Resource, supervisor::joined};

pub(super) enum Message {
    /// The sender fires once the status reflects the request, or with why it was refused.
    Request(Request, Reply),
    /// Neither the file nor a control plane wants this plugin any more.
    Forget,
}

pub(super) type Reply = oneshot::Sender<Result<(), String>>;

/// All but the first need a look at the disk before they become an event.
pub(super) enum Request {
    Event(Event),
    /// That Envoy has rejected that resource, in those words.
    Nack(Arc<Resource>, Arc<Node>, String),
    /// To the previous version, or to the one with that digest.
    Rollback(Option<DigestPrefix>),
    Promote,
    /// Modules must now fit another version of Envoy.
    CheckAgain,
}

pub(super) struct Driver {
    name: String,
    shared: Arc<Shared>,
    machine: Machine,
    attempts: Attempts,
    publisher: Arc<Mutex<Publisher>>,
    chronicle: Chronicle,
    publish_error: Option<String>,
    rules: watch::Receiver<u64>,
    /// When to look for missing files next, and when to include the older versions' modules.
    repair_at: Instant,
    repair_older_at: Instant,
    /// When to forget a removed plugin that no proxy uses.
    forget_at: Option<Instant>,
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
        let now = Instant::now();
        let is_whole = memory.versions.iter().all(|version| version.path.is_some());
        Self {
            machine: Machine::new(memory, declaration, denied, now, fastrand::Rng::new()),
            attempts: Attempts::new(name.clone(), shared.clone()),
            publisher: Arc::new(Mutex::new(Publisher::new(name.clone(), shared.clone()))),
            chronicle: Chronicle::new(name.clone(), shared.delivery),
            publish_error: None,
            rules: shared.rules.subscribe(),
            repair_at: if is_whole { now + REPAIR_INTERVAL } else { now },
            repair_older_at: now,
            forget_at: None,
            name,
            shared,
        }
    }

    /// Publishes what was restored, before any attempt. Returns why that failed, if it did.
    pub(super) async fn open(&mut self) -> Option<String> {
        self.handle(Event::Tick).await;
        self.publish_error.clone()
    }

    pub(super) fn spawn(self, inbox: mpsc::UnboundedReceiver<Message>) {
        let job = format!("runs the plugin {:?}", self.name);
        self.shared.supervisor.clone().spawn(job, self.serve(inbox));
    }

    async fn serve(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        while self.run(&mut inbox).await.is_some() {
            self.offer(None);
            let (Self { name, shared, publisher, .. }, relayed) =
                (&self, self.machine.memory().relayed.clone());
            let publisher = publisher.clone();
            if let Some(Err(error)) = joined(spawn_blocking(move || publisher.lock().erase()).await)
            {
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
        let (mut running, mut round) = (JoinSet::<Attempted>::new(), self.machine.round());
        // A refresh is answered by an attempt that begins after it.
        let (mut refreshes, mut begun_refreshes) = (Vec::new(), Vec::new());
        let mut wishes = Vec::new();
        let mut secrets = self.next_change_of_secrets();
        let (mut repairing, mut seeking) = (JoinSet::new(), JoinSet::new());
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
                // One release that makes an attempt panic must not end the other plugins.
                let attempt = AssertUnwindSafe(self.attempts.clone().run(job)).catch_unwind();
                let cut_short =
                    |_| Err(Failure::new(Code::Unavailable, "the attempt was cut short".into()));
                running.spawn(attempt.map(move |result| (role, result.unwrap_or_else(cut_short))));
            }

            let mut answered = Vec::new();
            let event = tokio::select! {
                message = inbox.recv() => {
                    let Message::Request(request, reply) = message? else { return Some(()) };
                    let event = match self.event_for(request).await {
                        Ok(event) => event,
                        Err(refusal) => {
                            let _ = reply.send(Err(refusal));
                            continue;
                        }
                    };
                    let replies = match event {
                        Event::Refresh(_) => &mut refreshes,
                        Event::Relayed(..) => &mut wishes,
                        _ => &mut answered,
                    };
                    replies.retain(|reply: &Reply| !reply.is_closed());
                    replies.push(reply);
                    event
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
                    Event::ConditionsChanged
                }
                () = at(self.machine.next_wake()) => Event::Tick,
                () = at(self.forget_at), if inbox.is_empty() => return Some(()),
                () = sleep_until(self.repair_at) => {
                    self.repair_at = Instant::now() + REPAIR_INTERVAL;
                    if repairing.is_empty() {
                        repairing.spawn(self.background_task(repair, self.versions_to_repair()));
                    }
                    Event::Tick
                }
                Ok(()) = self.rules.changed() => {
                    seeking = JoinSet::new();
                    let versions = self.machine.memory().versions.clone();
                    seeking.spawn(self.background_task(seek_signatures, versions));
                    continue;
                }
                Some(result) = seeking.join_next() => {
                    joined(result);
                    self.vet().await
                }
                Some(result) = repairing.join_next() => {
                    self.on_repairs(joined(result).unwrap_or_default()).await
                }
            };
            self.handle(event).await;
            if self.machine.has_settled() {
                answered.append(&mut wishes);
            }
            for reply in answered {
                let _ = reply.send(Ok(()));
            }
        }
    }

    /// An error is why the request is refused.
    async fn event_for(&mut self, request: Request) -> Result<Event, String> {
        let fetcher = &self.shared.fetcher;
        match request {
            Request::Event(event) => Ok(event),
            Request::Nack(resource, node, words) => Ok(self.on_nack(resource, node, words).await),
            Request::Rollback(to) => {
                let target = self.machine.rollback_target(to)?;
                let loadable = check_loadable(fetcher, target).await;
                if let Some(failure) =
                    loadable.err().or(target.path.is_none().then(|| lost(target)))
                {
                    (self.repair_at, self.repair_older_at) = (Instant::now(), Instant::now());
                    return Err(format!("that version cannot run for now: {}", failure.detail));
                }
                Ok(Event::Rollback(target.id()))
            }
            Request::Promote => match check_loadable(fetcher, self.machine.held()?).await {
                Ok(()) => Ok(Event::Promote),
                Err(failure) => Err(format!("that version cannot run: {}", failure.detail)),
            },
            Request::CheckAgain => {
                self.attempts.forget_reports();
                self.withdraw_unloadable(None).await;
                (self.repair_at, self.repair_older_at) = (Instant::now(), Instant::now());
                Ok(Event::ConditionsChanged)
            }
        }
    }

    /// Envoy also refuses a good module whose file is gone, and that must not be held against it.
    async fn on_nack(&self, resource: Arc<Resource>, node: Arc<Node>, words: String) -> Event {
        let memory = self.machine.memory();
        let Some(version) = resource.identity.and_then(|it| memory.version(it.id)) else {
            return Event::Tick;
        };
        let had_file = move || resource.copy.as_ref().is_none_or(|copy| copy.is_intact());
        if joined(spawn_blocking(had_file).await) == Some(true) {
            Event::Refused(version.id(), node, words)
        } else if is_cached(&self.shared.fetcher, version).await {
            // Publishing writes the file again.
            Event::Tick
        } else {
            Event::Unavailable(version.module, lost(version))
        }
    }

    async fn on_repairs(&mut self, Repairs { restored, failed }: Repairs) -> Event {
        let now = Instant::now();
        for module in restored {
            self.machine.handle(Event::Restored(module.digest, module.path), now);
        }
        for (id, failure) in failed.iter().filter(|(_, it)| it.has_code(Code::UntrustedModule)) {
            self.machine.handle(Event::Untrusted(*id, failure.clone()), now);
        }
        self.publisher.lock().check_file_again();
        if !failed.is_empty() {
            self.repair_older_at = now + AFTER_FAILED_OLDER_REPAIR;
        }
        let latest = self.machine.memory().latest().map(Version::id);
        if failed.iter().any(|(id, _)| Some(*id) == latest) {
            self.repair_at = now + AFTER_FAILED_REPAIR;
            return Event::Missing;
        }
        Event::Tick
    }

    /// A registry may have deleted an old release for good, so those are asked for less often.
    fn versions_to_repair(&self) -> Vec<Version> {
        let memory = self.machine.memory();
        if self.repair_older_at > Instant::now() {
            return memory.latest().into_iter().cloned().collect();
        }
        memory.versions.iter().filter(|version| !version.record.is_rolled_back).cloned().collect()
    }

    async fn handle(&mut self, event: Event) {
        let before = self.machine.memory().published().map(|version| version.module);
        let proxies = self.shared.roster.lock().proxies.of(&self.name);
        if proxies != self.machine.proxies() {
            self.machine.handle(Event::Proxies(proxies), Instant::now());
        }
        self.machine.handle(event, Instant::now());
        self.withdraw_unloadable(before).await;
        self.publish().await;
    }

    /// Envoy must never be given a module that it cannot load. `known_good` needs no check.
    async fn withdraw_unloadable(&mut self, known_good: Option<Digest>) {
        while let Some(version) = self.machine.memory().published()
            && Some(version.module) != known_good
            && let Err(failure) = check_loadable(&self.shared.fetcher, version).await
        {
            self.machine.handle(Event::Unavailable(version.module, failure), Instant::now());
        }
    }

    async fn publish(&mut self) {
        let (publisher, snapshot) = (self.publisher.clone(), Snapshot::of(&self.machine));
        let published = spawn_blocking(move || publisher.lock().publish(&snapshot)).await;
        let Some(published) = joined(published) else { return };
        self.publish_error.clone_from(&published.error);
        self.plan_to_forget(&published);
        let status = self.chronicle.update(&self.machine, &published);
        self.shared.statuses.send_modify(|all| drop(all.insert(self.name.clone(), status)));
        // Last, so that the status is never behind what a stream has sent.
        self.offer((self.machine.state() != State::Pending).then_some(published.resource));
    }

    /// An Envoy that reads files never says so, and counts as a user for as long as the file exists.
    fn plan_to_forget(&mut self, published: &Published) {
        if self.machine.is_removed() && self.machine.proxies().is_empty() && !published.has_file {
            let after_start = self.shared.started + RECONNECT_TIME;
            self.forget_at.get_or_insert(after_start.max(Instant::now() + UNUSED_TIME));
        } else {
            self.forget_at = None;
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

    fn background_task<T>(
        &self,
        start: fn(Fetcher, Option<Declaration>, Vec<Version>) -> T,
        versions: Vec<Version>,
    ) -> T {
        start(self.shared.fetcher.clone(), self.machine.declaration().cloned(), versions)
    }

    async fn vet(&self) -> Event {
        let (fetcher, versions) =
            (self.shared.fetcher.clone(), self.machine.memory().versions.clone());
        let vet_all = move || versions.iter().map(|version| vet(&fetcher, version)).collect();
        joined(spawn_blocking(vet_all).await).map_or(Event::Tick, Event::Vetted)
    }

    fn next_change_of_secrets(&self) -> BoxFuture<'static, ()> {
        let own = self.machine.declaration().and_then(|it| it.wanted.request.secret.clone());
        let names = self.shared.registry_secrets.iter().cloned().chain(own).collect();
        self.shared.secrets.next_change(names).boxed()
    }
}

/// Never ends for `None`.
async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

const REPAIR_INTERVAL: Duration = Duration::from_secs(10);
/// The longest back-off of an attempt.
const AFTER_FAILED_REPAIR: Duration = Duration::from_secs(30);
const AFTER_FAILED_OLDER_REPAIR: Duration = Duration::from_secs(300);
/// How long a removed plugin outlasts its last proxy, which may only be restarting.
const UNUSED_TIME: Duration = Duration::from_secs(10);
/// Envoy's longest back-off between two tries to reach a sidecar that was down.
const RECONNECT_TIME: Duration = Duration::from_secs(30);
