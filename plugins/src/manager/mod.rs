//! Manages all plugins: starts a reconciler for each, and passes on commands and Envoy's answers.

mod apply;
mod connected_envoy;
mod gate;
mod one_by_one;
mod readiness;
mod relayed;
mod reports;
mod startup;
mod subscription;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use larder_cache::DigestPrefix;
use larder_credentials::Secrets;
use larder_fetcher::Fetcher;
use tokio::{
    sync::{OnceCell, watch},
    time::timeout,
};

pub use self::{
    connected_envoy::ConnectedEnvoy,
    gate::GateEntry,
    relayed::{AttemptOutcome, DeclaredNames, PluginHandle},
    reports::ReportingEnvoy,
    subscription::Subscription,
};
use self::{readiness::Readiness, startup::Startup};
use crate::{
    machine::Event,
    model::{Delivery, Node, Publication, State, Status},
    options::Options,
    reconciler::{Command, ReconcileContext},
    supervisor::Supervisor,
    text::printable,
};

/// All plugins: those that the configuration file declares, and the relayed ones, which a control
/// plane names. Each is pulled, checked and published by a task of its own.
pub struct Plugins {
    startup: Startup,
    /// This is set, and `stateDir` locked, only once there is a use for it. That way sidecars
    /// without plugins can share a cache directory.
    context: OnceCell<Arc<ReconcileContext>>,
    readiness: Readiness,
    /// Whether `apply` has been called before.
    is_configured: AtomicBool,
}

impl Plugins {
    /// Nothing runs until [`Self::apply`] is called.
    pub fn new(
        options: Options,
        fetcher: Fetcher,
        secrets: Secrets,
        delivery: Arc<dyn Delivery>,
        supervisor: Supervisor,
    ) -> Self {
        let startup = Startup {
            options: Arc::new(options),
            fetcher,
            secrets,
            delivery,
            table: Arc::default(),
            statuses: watch::Sender::default(),
            supervisor,
        };
        Self {
            startup,
            context: OnceCell::new(),
            readiness: Readiness::default(),
            is_configured: AtomicBool::new(false),
        }
    }

    /// Envoy has accepted this publication of the plugin `name`.
    pub fn on_ack(&self, name: &str, publication: &Publication) {
        drop(self.send_command(name, Command::Event(Event::Acked(publication.version))));
    }

    /// Envoy has rejected this publication of the plugin `name`, with this message.
    pub fn on_nack(
        &self,
        name: &str,
        publication: Arc<Publication>,
        node: Arc<Node>,
        message: String,
    ) {
        if publication.version.is_none() {
            return tracing::warn!(plugin = name, words = message, "Envoy rejected the stand-in");
        }
        drop(self.send_command(name, Command::Nack(publication, node, message)));
    }

    /// Returns the plugins that are declared, relayed or in use, and then those that were removed.
    pub fn statuses(&self) -> (Vec<Status>, Vec<Status>) {
        let all = self.startup.statuses.borrow();
        let those = |test: fn(&&Status) -> bool| all.values().filter(test).cloned().collect();
        (those(|status| status.is_listed()), those(|status| status.removed))
    }

    /// The status of a plugin that is declared, relayed or in use.
    pub fn status(&self, name: &str) -> Option<Status> {
        self.startup.statuses.borrow().get(name).filter(|status| status.is_listed()).cloned()
    }

    /// Names that an Envoy has subscribed to, and will get no answer for.
    pub fn undeclared(&self) -> Vec<String> {
        let table = self.startup.table.lock();
        let names = table.subscriptions.names().filter(|name| !table.inboxes.contains_key(*name));
        names.take(MAX_UNDECLARED).map(|name| printable(name)).collect()
    }

    /// Whether Envoy will get an answer for this name.
    pub fn serves(&self, name: &str) -> bool {
        self.startup.statuses.borrow().contains_key(name)
    }

    /// The Secrets that declared plugins and registries are configured with.
    pub fn named_secrets(&self) -> Vec<String> {
        let statuses = self.startup.statuses.borrow();
        let own = statuses.values().filter_map(|status| status.secret.clone());
        own.chain(self.startup.options.registry_secrets.iter().cloned()).collect()
    }

    /// Asks the plugin's source for its release. Returns once that is done, or after a minute.
    pub async fn refresh(&self, name: &str, force: bool) {
        let refresh = self.run_for_operator(name, Command::Event(Event::Refresh(force)));
        let _ = timeout(Duration::from_secs(60), refresh).await;
    }

    /// Rolls back to the version with this digest, or else to the previous one. An error says why
    /// not.
    pub async fn roll_back(&self, name: &str, to: Option<DigestPrefix>) -> Result<(), String> {
        self.run_for_operator(name, Command::Rollback(to)).await
    }

    /// Publishes the release that is held back, or else finishes the canary. An error says why not.
    pub async fn promote(&self, name: &str) -> Result<(), String> {
        self.run_for_operator(name, Command::Promote).await
    }

    /// The answer of `/readyz`.
    pub fn is_ready(&self) -> bool {
        self.readiness.is_ready(&self.startup.statuses.borrow())
    }

    /// Waits until [`Self::is_ready`] holds.
    pub async fn until_ready(&self) {
        let _ =
            self.startup.statuses.subscribe().wait_for(|all| self.readiness.is_ready(all)).await;
    }

    /// Waits until no declared plugin is pending.
    pub async fn until_none_is_pending(&self) {
        let is_pending = |status: &Status| status.is_declared && status.state == State::Pending;
        let _ =
            self.startup.statuses.subscribe().wait_for(|all| !all.values().any(is_pending)).await;
    }

    /// Waits until each plugin has had one attempt, and its fallback too if that is needed.
    pub async fn until_all_are_tried(&self) {
        let mut statuses = self.startup.statuses.subscribe();
        let _ = statuses.wait_for(|all| all.values().all(|status| status.has_tried_all)).await;
    }

    /// Sends a command and waits for Envoy's answer, so that the operator is not shown a version
    /// that Envoy rejects.
    async fn run_for_operator(&self, name: &str, command: Command) -> Result<(), String> {
        self.send_command(name, command).await?;
        let mut statuses = self.startup.statuses.subscribe();
        let answered = statuses.wait_for(|all| !all.get(name).is_some_and(Status::awaits_envoy));
        let _ = timeout(ENVOY_ANSWER_TIMEOUT, answered).await;
        Ok(())
    }

    fn send_command(
        &self,
        name: &str,
        command: Command,
    ) -> impl Future<Output = Result<(), String>> + use<> {
        self.startup.table.lock().send_command(name, command)
    }
}

/// Envoy compiles a large module in about a second.
const ENVOY_ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_UNDECLARED: usize = 100;
