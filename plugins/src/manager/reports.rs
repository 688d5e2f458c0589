//! Passes what Envoy reports on to the plugins.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Plugins;
use crate::{
    machine::Event,
    model::{FilterKind, Hang, Observation, Status},
    reconciler::PluginTable,
};

impl Plugins {
    /// Envoy has reported this about the plugin `name`.
    pub fn on_observations(&self, name: &str, observations: Vec<Observation>) {
        drop(self.startup.table.lock().notify(name, Event::Observed(observations)));
    }

    /// Envoy has had a hang, which began no later than `hung_by`. Returns whether a plugin is blamed.
    ///
    /// The blame goes to the last plugin that had changed by then. If that was wrong, the next hang
    /// rolls back the one before it.
    pub fn on_hang(&self, hang: Hang, hung_by: Instant) -> bool {
        let suspect = {
            let statuses = self.startup.statuses.borrow();
            let could_cause = |it: &&Status| hang == Hang::Worker || it.kind == FilterKind::Http;
            let candidates = statuses.values().filter(could_cause);
            let periods = candidates.filter_map(|it| Some((it.rollout_period?, it)));
            let suspects = periods.filter(|(period, _)| period.includes(hung_by));
            let latest = suspects.max_by_key(|(period, _)| period.since).map(|(_, it)| it);
            // Stuck requests count as slow ones in a canary's comparison, which is better evidence.
            latest
                .filter(|it| hang == Hang::Worker || it.canary().is_none())
                .map(|it| it.name.clone())
        };
        let Some(name) = suspect else { return false };
        tracing::warn!(plugin = name, ?hang, "Envoy began to hang while a new release ran");
        drop(self.startup.table.lock().notify(&name, Event::Hung(hang, hung_by)));
        true
    }

    /// Records that the Envoy with this node id sends reports, until the result is dropped.
    pub fn register_reporting_envoy(&self, node: String) -> ReportingEnvoy {
        let envoy = ReportingEnvoy { node, table: self.startup.table.clone() };
        envoy.count(1);
        envoy
    }
}

/// Counts one stream of statistics from an Envoy, until it is dropped.
pub struct ReportingEnvoy {
    node: String,
    table: Arc<Mutex<PluginTable>>,
}

impl ReportingEnvoy {
    fn count(&self, change: isize) {
        let mut table = self.table.lock();
        for plugin in table.subscriptions.count_reporting_node(&self.node, change) {
            table.on_subscription_change(&plugin);
        }
    }
}

impl Drop for ReportingEnvoy {
    fn drop(&mut self) {
        self.count(-1);
    }
}
