//! An Envoy's subscription to a plugin.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Plugins;
use crate::{
    model::{Loaded, Node, Proxy},
    reconciler::PluginTable,
};

impl Plugins {
    /// Records that an Envoy uses the plugin, until the result is dropped.
    /// It counts from the first call of [`Subscription::set`].
    pub fn subscribe(&self, plugin: String, node: Arc<Node>) -> Subscription {
        let table = self.startup.table.clone();
        let id = table.lock().subscriptions.new_id();
        Subscription { plugin, id, node, table }
    }
}

/// One stream's subscription to one plugin. It ends when this is dropped.
pub struct Subscription {
    plugin: String,
    id: u64,
    node: Arc<Node>,
    table: Arc<Mutex<PluginTable>>,
}

impl Subscription {
    /// The plugin's name in the status.
    pub fn plugin(&self) -> &str {
        &self.plugin
    }

    /// Records what the Envoy runs now, and whether it takes a filter's [`Routing`](crate::Routing).
    pub fn set(&self, loaded: Loaded, takes_routing: bool) {
        let mut table = self.table.lock();
        table.subscriptions.insert(
            &self.plugin,
            self.id,
            Proxy { node: self.node.clone(), loaded, takes_routing, sends_reports: false },
        );
        table.on_subscription_change(&self.plugin);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        table.subscriptions.remove(&self.plugin, self.id);
        table.on_subscription_change(&self.plugin);
    }
}
