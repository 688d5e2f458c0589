//! The state that all routes share.

use std::sync::{Arc, atomic::AtomicBool};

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
};

pub(crate) struct AppState {
    pub(crate) fetcher: Fetcher,
    pub(crate) secrets: Secrets,
    pub(crate) plugins: Arc<Plugins>,
    pub(crate) relay: Option<Arc<Relay>>,
    pub(crate) gate: Option<Arc<Gate>>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) reload_status: Mutex<ReloadStatus>,
    /// Set when shutdown begins, which makes `/readyz` fail.
    pub(crate) is_stopping: AtomicBool,
    /// Each refresh request takes a permit while it waits for the plugin's source.
    pub(super) refresh_permits: Semaphore,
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
        relay: Option<Arc<Relay>>,
        gate: Option<Arc<Gate>>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            fetcher: fetcher.with_max_waiting(MAX_JOINED_LOOKUPS),
            secrets,
            plugins: Arc::new(plugins),
            relay,
            gate,
            metrics,
            reload_status: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            refresh_permits: Semaphore::new(MAX_REFRESHES),
        }
    }

    pub(super) fn overview(&self) -> Overview {
        let reload = self.reload_status.lock().clone();
        let (mut plugins, removed) = self.plugins.statuses();
        plugins.iter_mut().for_each(|status| status.config_error.clone_from(&reload.error));
        let gate = self.gate.as_ref().map(|gate| gate.status());
        Overview {
            ready: self.plugins.is_ready() && gate.as_ref().is_none_or(|it| it.error.is_none()),
            gate,
            config_error: reload.error,
            restart_needed: reload.restart_needed,
            plugins,
            removed,
            undeclared: self.plugins.undeclared(),
            upstream: self.relay.as_ref().map(|relay| relay.status()),
        }
    }
}
