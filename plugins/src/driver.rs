//! One task for each plugin, which feeds its machine and does what that decides.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select},
};
use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::{Code, Outcome};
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
    repair::{REPAIR_INTERVAL, Repairs, check_loadable, is_cached, lost, repair},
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
    /// The attempts whose modules the next publishing releases.
    ended_attempts: Vec<Role>,
    /// Whether an Envoy keeps its own version in place of the published one.
    is_kept_out: bool,
    /// The id of a version that a rollback has asked for, and whose module is missing.
    awaited_version: Option<Digest>,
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
        let publisher = Arc::new(Mutex::new(Publisher::new(name.clone(), shared.clone())));
        Self {
            machine: Machine::new(memory, declaration, denied, now, fastrand::Rng::new()),
            attempts: Attempts::new(name.clone(), shared.clone(), publisher.clone()),
            publisher,
            ended_attempts: Vec::new(),
            is_kept_out: false,
            awaited_version: None,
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
        let mut conditions = self.next_change_of_conditions();
        let (mut repairing, mut seeking) = (JoinSet::new(), JoinSet::new());
        loop {
            if round != self.machine.round() {
                (running, round) = (JoinSet::new(), self.machine.round());
                self.ended_attempts.extend([Role::Wanted, Role::Fallback]);
                refreshes.append(&mut begun_refreshes);
                conditions = self.next_change_of_conditions();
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
                    self.ended_attempts.push(role);
                    Event::Finished(role, Box::new(result.map(|(found, _)| found)))
                }
                () = &mut conditions => {
                    conditions = self.next_change_of_conditions();
                    Event::ConditionsChanged
                }
                () = at(self.machine.next_wake()) => Event::Tick,
                () = at(self.forget_at), if inbox.is_empty() => return Some(()),
                () = sleep_until(self.repair_at) => {
                    self.repair_at = Instant::now() + REPAIR_INTERVAL;
                    if repairing.is_empty() {
                        repairing.spawn(self.repair());
                        continue;
                    }
                    // Files come back even while a pull hangs.
                    Event::Tick
                }
                Ok(()) = self.rules.changed() => {
                    seeking = JoinSet::new();
                    let versions = self.machine.memory().versions.clone();
                    let declaration = self.machine.declaration().cloned();
                    seeking.spawn(seek_signatures(self.shared.clone(), declaration, versions));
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
        match request {
            Request::Event(event) => {
                if let Event::Refresh(force) = event {
                    let choices = self.machine.declaration().filter(|_| force).into_iter();
                    for choice in choices.flat_map(|it| it.fallback.iter().chain([&it.wanted])) {
                        self.shared.fetcher.restart(&choice.request);
                    }
                    self.repair_now();
                }
                Ok(event)
            }
            Request::Nack(resource, node, words) => Ok(self.on_nack(resource, node, words).await),
            Request::Rollback(to) => {
                let target = self.machine.rollback_target(to)?;
                let (id, is_missing) = (target.id(), target.path.is_none().then(|| lost(target)));
                if let Some(failure) =
                    check_loadable(&self.shared, target).await.err().or(is_missing)
                {
                    self.awaited_version = Some(id);
                    self.repair_now();
                    return Err(format!("that version cannot run for now: {}", failure.detail));
                }
                Ok(Event::Rollback(id))
            }
            Request::Promote if self.is_kept_out && self.machine.state() == State::Ready => {
                Ok(Event::Promote)
            }
            Request::Promote => match check_loadable(&self.shared, self.machine.held()?).await {
                Ok(()) => Ok(Event::Promote),
                Err(failure) => Err(format!("that version cannot run: {}", failure.detail)),
            },
            Request::CheckAgain => {
                self.attempts.forget_reports();
                self.withdraw_unloadable(None).await;
                self.repair_now();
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
        } else if is_cached(&self.shared, version).await {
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
        let (latest, mut event) = (self.machine.memory().latest().map(Version::id), Event::Tick);
        for (version, failure) in failed {
            self.repair_older_at = now + AFTER_FAILED_OLDER_REPAIR;
            if Some(version.id()) == latest {
                (self.repair_at, event) = (now + AFTER_FAILED_REPAIR, Event::Missing);
            }
            if failure.has_code(Code::UntrustedModule) {
                self.machine.handle(Event::Untrusted(version.id(), failure), now);
            }
        }
        event
    }

    fn repair_now(&mut self) {
        (self.repair_at, self.repair_older_at) = (Instant::now(), Instant::now());
    }

    fn repair(&mut self) -> impl Future<Output = Repairs> + use<> {
        let (memory, awaited) = (self.machine.memory(), self.awaited_version.take());
        let needed = memory.latest().into_iter().chain(awaited.and_then(|id| memory.version(id)));
        let older = memory.versions.iter().filter(|version| !version.record.is_rolled_back).skip(1);
        // A registry may have deleted an old release for good, so those are asked for less often.
        let older = older.filter(|_| self.repair_older_at <= Instant::now());
        let declaration = self.machine.declaration().cloned();
        repair(
            self.shared.clone(),
            declaration,
            needed.cloned().collect(),
            older.cloned().collect(),
        )
    }

    async fn handle(&mut self, event: Event) {
        let before = self.machine.memory().published().map(|version| version.module);
        if let Some(until) = self.attempts.last_queued() {
            self.machine.note_queued(until);
        }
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
            && let Err(failure) = check_loadable(&self.shared, version).await
        {
            self.machine.handle(Event::Unavailable(version.module, failure), Instant::now());
        }
    }

    async fn publish(&mut self) {
        let (publisher, snapshot) = (self.publisher.clone(), Snapshot::of(&self.machine));
        let ended_attempts = std::mem::take(&mut self.ended_attempts);
        let publish = move || {
            let mut publisher = publisher.lock();
            ended_attempts.into_iter().for_each(|role| publisher.hold.end_trial(role));
            publisher.publish(&snapshot)
        };
        let Some(published) = joined(spawn_blocking(publish).await) else { return };
        self.publish_error.clone_from(&published.error);
        self.plan_to_forget(&published);
        let status = self.chronicle.update(&self.machine, &published);
        self.is_kept_out = published.kept_in_file.is_some() || status.is_kept_out();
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

    async fn vet(&self) -> Event {
        let (fetcher, versions) =
            (self.shared.fetcher.clone(), self.machine.memory().versions.clone());
        let vet_all = move || versions.iter().map(|version| vet(&fetcher, version)).collect();
        joined(spawn_blocking(vet_all).await).map_or(Event::Tick, Event::Vetted)
    }

    fn next_change_of_conditions(&self) -> BoxFuture<'static, ()> {
        let own = self.machine.declaration().and_then(|it| it.wanted.request.secret.clone());
        let names = self.shared.registry_secrets.iter().cloned().chain(own).collect();
        let (secrets, hosts) =
            (self.shared.secrets.next_change(names), self.shared.fetcher.next_recovery());
        select(secrets.boxed(), hosts.boxed()).map(drop).boxed()
    }
}

/// Never ends for `None`.
async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// The longest back-off of an attempt.
const AFTER_FAILED_REPAIR: Duration = Duration::from_secs(30);
const AFTER_FAILED_OLDER_REPAIR: Duration = Duration::from_secs(300);
/// How long a removed plugin outlasts its last proxy, which may only be restarting.
const UNUSED_TIME: Duration = Duration::from_secs(10);
/// Envoy's longest back-off between two tries to reach a sidecar that was down.
const RECONNECT_TIME: Duration = Duration::from_secs(30);
