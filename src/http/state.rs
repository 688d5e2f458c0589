//! The state that all routes share.

use std::sync::{Arc, atomic::AtomicBool};

use larder_controller::Controller;
use larder_credentials::Secrets;
use larder_envoy::Relay;
use larder_fetcher::Fetcher;
use larder_plugins::Plugins;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    api_types::Overview,
    gate::Gate,
    listener::{MAX_JOINED_LOOKUPS, MAX_REFRESHES},
    metrics::Metrics,
    webhook::Webhook,
};

pub(crate) struct AppState {
    pub(crate) fetcher: Fetcher,
    pub(crate) secrets: Secrets,
    pub(crate) plugins: Arc<Plugins>,
    pub(crate) relay: Option<Arc<Relay>>,
    pub(crate) gate: Option<Arc<Gate>>,
    pub(crate) controller: Option<Arc<Controller>>,
    pub(crate) webhook: Option<Arc<Webhook>>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) reload_status: Mutex<ReloadStatus>,
    /// Set when shutdown begins, which makes `/readyz` fail.
    pub(crate) is_stopping: AtomicBool,
    /// Each refresh request takes a permit while it waits for the plugin's source.
    pub(super) refresh_permits: Semaphore,
}

/// What the process does besides being a sidecar.
pub(crate) struct Roles {
    pub(crate) relay: Option<Arc<Relay>>,
    pub(crate) gate: Option<Arc<Gate>>,
    pub(crate) controller: Option<Arc<Controller>>,
    pub(crate) webhook: Option<Arc<Webhook>>,
}

/// The result of the latest reload of the configuration file.
#[derive(Clone, Default)]
pub(crate) struct ReloadStatus {
    pub(crate) error: Option<String>,
    /// Keys that have changed in the file, and take effect at the next start.
    pub(crate) restart_needed: Vec<String>,
}

impl AppState {
    pub(crate) fn new(
        fetcher: Fetcher,
        secrets: Secrets,
        plugins: Plugins,
        Roles { relay, gate, controller, webhook }: Roles,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            fetcher: fetcher.with_max_waiting(MAX_JOINED_LOOKUPS),
            secrets,
            plugins: Arc::new(plugins),
            relay,
            gate,
            controller,
            webhook,
            metrics,
            reload_status: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            refresh_permits: Semaphore::new(MAX_REFRESHES),
        }
    }

    /// The answer of `/readyz`, apart from a shutdown.
    pub(crate) fn unready_reason(&self) -> Option<String> {
        if !self.plugins.is_ready() {
            Some(
                "a declared plugin is pending, or fails closed and has failed; see `larder status`"
                    .into(),
            )
        } else if let Some(problem) = self.gate.as_ref().and_then(|gate| gate.problem()) {
            Some(format!("the gate cannot serve: {problem}"))
        } else if self.controller.as_ref().is_some_and(|controller| !controller.is_ready()) {
            Some("the controller has yet to list the resources, or to pull their releases; see `larder status`".into())
        } else {
            None
        }
    }

    pub(super) fn overview(&self) -> Overview {
        let reload = self.reload_status.lock().clone();
        let (mut plugins, removed) = self.plugins.statuses();
        plugins.iter_mut().for_each(|status| status.config_error.clone_from(&reload.error));
        Overview {
            ready: self.unready_reason().is_none(),
            gate: self.gate.as_ref().map(|gate| gate.status()),
            controller: self.controller.as_ref().map(|controller| controller.status()),
            config_error: reload.error,
            restart_needed: reload.restart_needed,
            plugins,
            removed,
            undeclared: self.plugins.undeclared(),
            upstream: self.relay.as_ref().map(|relay| relay.status()),
        }
    }
}
