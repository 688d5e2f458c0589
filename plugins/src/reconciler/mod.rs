//! Runs one task for each plugin. The task sends events to the plugin's machine, and does the I/O
//! that the machine's decisions call for: pulls, trials, saving and publishing.

mod attempt;
mod commands;
mod context;
mod filter_file;
mod hold;
mod plugin_table;
mod publisher;
mod redact;
mod repair;
pub(crate) mod signatures;
mod status;
mod subscription_table;
mod trials;
mod value_reader;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select},
};
use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::Code;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    task::{JoinSet, spawn_blocking},
    time::{Instant, sleep_until},
};

use self::{
    attempt::{AttemptResult, AttemptRunner},
    commands::{Message, Reply},
    publisher::{PublishInput, PublishResult, Publisher},
    repair::{REPAIR_INTERVAL, check_loadable},
    signatures::{fetch_all_signatures, verify_signatures},
    status::StatusRecorder,
    trials::Trials,
    value_reader::ValueReader,
};
pub(crate) use self::{
    commands::Command, context::ReconcileContext, plugin_table::PluginTable,
    repair::restore_directories, signatures::SignatureFetches,
};
pub use self::{filter_file::filter_file_path, redact::Redactor, trials::trial_plugin};
use crate::{
    machine::{Event, Machine, Role},
    model::{Failure, PluginSpec, Readings, SavedState, State},
    supervisor::propagate_panic,
    text::error_text,
};

pub(crate) struct Reconciler {
    name: String,
    context: Arc<ReconcileContext>,
    machine: Machine,
    attempts: AttemptRunner,
    trials: Trials,
    value_reader: ValueReader,
    readings: watch::Receiver<Readings>,
    publisher: Arc<Mutex<Publisher>>,
    /// The attempts that have ended. The next call of `publish` stops protecting their modules for
    /// a trial.
    ended_attempts: Vec<Role>,
    /// Whether an Envoy keeps its own version in place of the published one.
    envoy_keeps_own_version: bool,
    /// Whether the plugin has been turned off, so that Envoy may have a filter that lets all pass.
    was_disabled: bool,
    /// The id of a version that a rollback has asked for, and whose module is missing.
    awaited_version: Option<Digest>,
    recorder: StatusRecorder,
    publish_error: Option<String>,
    rules_generation: watch::Receiver<u64>,
    /// When to look for missing files next, and when to include the older versions' modules.
    repair_at: Instant,
    repair_older_at: Instant,
    /// When to forget a removed plugin that no proxy uses.
    forget_at: Option<Instant>,
}

impl Reconciler {
    pub(crate) fn new(
        name: String,
        context: Arc<ReconcileContext>,
        saved_state: SavedState,
        spec: Option<Arc<PluginSpec>>,
        denied: Arc<[DigestPrefix]>,
    ) -> Self {
        let now = Instant::now();
        let has_all_modules = saved_state.versions.iter().all(|version| version.path.is_some());
        let publisher = Arc::new(Mutex::new(Publisher::new(name.clone(), context.clone())));
        let trials = Trials::new(name.clone(), context.clone());
        let value_reader = ValueReader::new(context.secrets.clone());
        Self {
            was_disabled: saved_state.scope.is_disabled,
            machine: Machine::new(saved_state, spec, denied, now, fastrand::Rng::new()),
            attempts: AttemptRunner::new(
                context.clone(),
                publisher.clone(),
                trials.clone(),
                value_reader.subscribe(),
            ),
            trials,
            readings: value_reader.subscribe(),
            value_reader,
            publisher,
            ended_attempts: Vec::new(),
            envoy_keeps_own_version: false,
            awaited_version: None,
            recorder: StatusRecorder::new(name.clone(), context.clone()),
            publish_error: None,
            rules_generation: context.rules_generation.subscribe(),
            repair_at: if has_all_modules { now + REPAIR_INTERVAL } else { now },
            repair_older_at: now,
            forget_at: None,
            name,
            context,
        }
    }

    /// Publishes the saved version, before any attempt. Returns why that failed, if it did.
    pub(crate) async fn publish_saved(&mut self) -> Option<String> {
        self.handle(Event::Tick).await;
        self.publish_error.clone()
    }

    pub(crate) fn spawn(self, inbox: mpsc::UnboundedReceiver<Message>) {
        let job = format!("runs the plugin {:?}", self.name);
        self.context.supervisor.clone().spawn(job, Box::new(self).serve(inbox));
    }

    /// Runs the plugin until it is forgotten, and starts afresh if it is wanted again by then.
    ///
    /// A thousand of these futures may be alive, so whatever is large or rarely runs is boxed.
    async fn serve(mut self: Box<Self>, mut inbox: mpsc::UnboundedReceiver<Message>) {
        while self.run(&mut inbox).await.is_some() {
            self.context.delivery.remove(&self.name);
            let (Self { name, context, publisher, .. }, relayed) =
                (&*self, self.machine.saved_state().relayed.clone());
            let publisher = publisher.clone();
            if let Some(Err(error)) =
                propagate_panic(spawn_blocking(move || publisher.lock().erase()).await)
            {
                tracing::warn!(plugin = name, error = error_text(&error), "cannot forget a plugin");
            }
            context.statuses.send_modify(|all| drop(all.remove(name)));
            tracing::info!(plugin = name, "forgotten");
            let denied = {
                let mut table = context.table.lock();
                if table.unregister(name) {
                    return;
                }
                table.denied.clone()
            };
            *self = Self::new(
                name.clone(),
                context.clone(),
                SavedState { relayed, ..SavedState::default() },
                None,
                denied,
            );
        }
    }

    /// Handles events. Returns `Some` when the plugin is to be forgotten, and `None` when the inbox
    /// closes.
    async fn run(&mut self, inbox: &mut mpsc::UnboundedReceiver<Message>) -> Option<()> {
        let (mut running, mut epoch) = (JoinSet::<AttemptResult>::new(), self.machine.epoch());
        // A refresh is answered by an attempt that begins after it, and by the lower tags that follow.
        let (mut refreshes, mut begun_refreshes, mut ended_refreshes) =
            (Vec::new(), Vec::new(), Vec::new());
        let mut relayed_specs = Vec::new();
        let mut conditions = self.next_change_of_conditions();
        let (mut repairing, mut signature_fetches) = (JoinSet::new(), JoinSet::new());
        let mut values_trial = JoinSet::new();
        loop {
            self.value_reader.follow(&self.machine);
            if epoch != self.machine.epoch() {
                (running, epoch) = (JoinSet::new(), self.machine.epoch());
                self.ended_attempts.extend([Role::Wanted, Role::LowerTag, Role::Fallback]);
                refreshes.append(&mut begun_refreshes);
                conditions = self.next_change_of_conditions();
            }
            while let Some(attempt) = self.machine.begin_due_attempt(Instant::now()) {
                let role = attempt.role;
                if role == Role::Wanted {
                    begun_refreshes.append(&mut refreshes);
                }
                // One release that makes an attempt panic must not end the other plugins.
                let task =
                    AssertUnwindSafe(self.attempts.clone().run(Box::new(attempt))).catch_unwind();
                let on_panic = move |_| {
                    let failure =
                        Failure::new(Code::Unavailable, "the attempt was cut short".into());
                    AttemptResult::failed(role, failure)
                };
                running.spawn(task.map(move |result| result.unwrap_or_else(on_panic)));
            }

            if let Some(trial) = self.machine.begin_due_values_trial(Instant::now()) {
                let trials = self.trials.clone();
                values_trial = JoinSet::new();
                values_trial.spawn(async move {
                    let result = trials.try_values(&trial).await;
                    Event::ValuesTried(Box::new((trial, result)))
                });
            }

            let mut answered = Vec::new();
            let event = tokio::select! {
                message = inbox.recv() => {
                    let Message::Command(command, reply) = message? else { return Some(()) };
                    let event = match Box::pin(self.event_for(*command)).await {
                        Ok(event) => event,
                        Err(refusal) => {
                            let _ = reply.send(Err(refusal));
                            continue;
                        }
                    };
                    let replies = match event {
                        Event::Refresh(_) => &mut refreshes,
                        Event::Relayed(..) => &mut relayed_specs,
                        _ => &mut answered,
                    };
                    replies.retain(|reply: &Reply| !reply.is_closed());
                    replies.push(reply);
                    event
                }
                Some(Ok(AttemptResult { role, result, tags })) = running.join_next() => {
                    if role == Role::Wanted {
                        self.recorder.record_check(result.as_ref().ok().map(|(_, outcome)| *outcome));
                        self.machine.handle(Event::TagsListed(tags), Instant::now());
                        ended_refreshes.append(&mut begun_refreshes);
                    }
                    self.ended_attempts.push(role);
                    Event::Finished(role, Box::new(result.map(|(candidate, _)| candidate)))
                }
                Ok(()) = self.readings.changed() => Event::ValuesRead(self.readings.borrow().clone()),
                Some(result) = values_trial.join_next() => propagate_panic(result).unwrap_or(Event::Tick),
                // The reader ends only if it panics.
                Some(result) = self.value_reader.task.join_next() => {
                    propagate_panic(result);
                    continue;
                }
                () = &mut conditions => {
                    conditions = self.next_change_of_conditions();
                    Event::ConditionsChanged
                }
                () = sleep_until_some(self.machine.next_wake()) => Event::Tick,
                () = sleep_until_some(self.forget_at), if inbox.is_empty() => return Some(()),
                () = sleep_until(self.repair_at) => {
                    self.repair_at = Instant::now() + REPAIR_INTERVAL;
                    if repairing.is_empty() {
                        repairing.spawn(self.repair());
                        continue;
                    }
                    // Publishing restores deleted files, and must do so even while a repair hangs.
                    Event::Tick
                }
                Ok(()) = self.rules_generation.changed() => {
                    signature_fetches = JoinSet::new();
                    let versions = self.machine.saved_state().versions.clone();
                    let spec = self.machine.spec().cloned();
                    signature_fetches.spawn(fetch_all_signatures(self.context.clone(), spec, versions));
                    continue;
                }
                Some(result) = signature_fetches.join_next() => {
                    propagate_panic(result);
                    self.verify_signatures().await
                }
                Some(result) = repairing.join_next() => {
                    self.on_repairs(propagate_panic(result).unwrap_or_default()).await
                }
            };
            self.handle(event).await;
            if !self.machine.is_trying_lower_tags() {
                answered.append(&mut ended_refreshes);
            }
            if self.machine.is_first_attempt_over() {
                answered.append(&mut relayed_specs);
            }
            for reply in answered {
                let _ = reply.send(Ok(()));
            }
        }
    }

    /// Passes an event to the machine, and publishes the result.
    async fn handle(&mut self, event: Event) {
        let before = self.machine.saved_state().published().map(|version| version.module);
        if let Some(until) = self.attempts.last_queued() {
            self.machine.note_queued(until);
        }
        let proxies = self.context.table.lock().subscriptions.read(&self.name);
        if proxies != self.machine.proxies() {
            self.machine.handle(Event::Proxies(proxies), Instant::now());
        }
        // An attempt may have used values that the machine has not seen yet.
        if self.readings.has_changed().unwrap_or(false) {
            let readings = self.readings.borrow_and_update().clone();
            self.machine.handle(Event::ValuesRead(readings), Instant::now());
        }
        self.machine.handle(event, Instant::now());
        self.withdraw_unloadable(before).await;
        self.publish().await;
    }

    /// Withdraws published versions until one is left that Envoy can load, or none. Envoy must
    /// never be given a module that it cannot load. `known_good` needs no check.
    async fn withdraw_unloadable(&mut self, known_good: Option<Digest>) {
        while let Some(version) = self.machine.saved_state().published()
            && Some(version.module) != known_good
            && let Err(failure) = check_loadable(&self.context, version).await
        {
            self.machine.handle(Event::Unavailable(version.module, failure), Instant::now());
        }
    }

    async fn publish(&mut self) {
        let (publisher, input) = (self.publisher.clone(), PublishInput::of(&self.machine));
        let ended_attempts = std::mem::take(&mut self.ended_attempts);
        let publish = move || {
            let mut publisher = publisher.lock();
            ended_attempts.into_iter().for_each(|role| publisher.hold.end_trial(role));
            publisher.publish(&input)
        };
        let Some(published) = propagate_panic(spawn_blocking(publish).await) else { return };
        self.publish_error.clone_from(&published.error);
        self.plan_to_forget(&published);
        let status = self.recorder.update(&self.machine, &published);
        self.envoy_keeps_own_version =
            published.kept_in_file.is_some() || status.envoy_keeps_own_version();
        self.context.statuses.send_modify(|all| drop(all.insert(self.name.clone(), status)));
        // Delivery comes last, so that the status is never behind what a stream has sent.
        self.was_disabled |= self.machine.saved_state().scope.is_disabled;
        match self.machine.state() {
            State::Pending if !self.was_disabled => self.context.delivery.remove(&self.name),
            _ => self.context.delivery.publish(&self.name, published.publication),
        }
    }

    /// Sets the time at which a removed plugin is forgotten, or clears it if the plugin is in use.
    /// An Envoy that reads files never subscribes, so a plugin counts as in use while its file
    /// exists.
    fn plan_to_forget(&mut self, published: &PublishResult) {
        if self.machine.is_removed() && self.machine.proxies().is_empty() && !published.has_file {
            let after_start = self.context.started + RECONNECT_TIME;
            self.forget_at.get_or_insert(after_start.max(Instant::now() + UNUSED_TIME));
        } else {
            self.forget_at = None;
        }
    }

    async fn verify_signatures(&self) -> Event {
        let (fetcher, versions) =
            (self.context.fetcher.clone(), self.machine.saved_state().versions.clone());
        let verify_all =
            move || versions.iter().map(|version| verify_signatures(&fetcher, version)).collect();
        propagate_panic(spawn_blocking(verify_all).await)
            .map_or(Event::Tick, Event::SignaturesVerified)
    }

    /// Ends when a Secret that the plugin uses changes, or a host that was down is back.
    fn next_change_of_conditions(&self) -> BoxFuture<'static, ()> {
        let own = self.machine.spec().and_then(|it| it.wanted.request.secret.clone());
        let names = self.context.options.registry_secrets.iter().cloned().chain(own).collect();
        let (secrets, hosts) =
            (self.context.secrets.next_change(names), self.context.fetcher.next_recovery());
        select(secrets.boxed(), hosts.boxed()).map(drop).boxed()
    }
}

/// Sleeps for ever if `time` is `None`.
async fn sleep_until_some(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// How long a removed plugin is kept after its last proxy has gone, which may only be restarting.
const UNUSED_TIME: Duration = Duration::from_secs(10);
/// Envoy's longest back-off between two tries to reach a sidecar that was down.
const RECONNECT_TIME: Duration = Duration::from_secs(30);
