//! Passes what Envoy reports on to the plugins.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Plugins;
use crate::{machine::Event, model::Observation, reconciler::PluginTable};

impl Plugins {
    /// Envoy has reported this about the plugin `name`.
    pub fn on_observations(&self, name: &str, observations: Vec<Observation>) {
        drop(self.startup.table.lock().notify(name, Event::Observed(observations)));
    }

    /// An Envoy has ended after it had stopped responding, which began no later than `hung_by`.
    ///
    /// Nothing says which plugin hung it, so the blame goes to the last one that had changed by then.
    /// If that was wrong, the next hang rolls back the one before it.
    pub fn on_hang(&self, hung_by: Instant) {
        let suspect = {
            let statuses = self.startup.statuses.borrow();
            let periods = statuses.iter().filter_map(|(name, it)| Some((it.rollout_period?, name)));
            let suspects = periods.filter(|(period, _)| period.includes(hung_by));
            suspects.max_by_key(|(period, _)| period.since).map(|(_, name)| name.clone())
        };
        tracing::warn!(plugin = suspect, "an Envoy has ended after it had stopped responding");
        if let Some(name) = suspect {
            drop(self.startup.table.lock().notify(&name, Event::Hung(hung_by)));
        }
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
