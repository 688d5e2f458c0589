//! Which Envoys are subscribed to each plugin.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::Proxy;

/// The subscriptions of all streams, by plugin. A name is listed even if no plugin has it.
#[derive(Default)]
pub(crate) struct SubscriptionTable {
    /// A map takes room for eleven values at once, and most plugins have one proxy.
    by_plugin: BTreeMap<String, BTreeMap<u64, Box<Proxy>>>,
    last_id: u64,
    /// How many streams of statistics there are from each node id.
    reporting_nodes: BTreeMap<String, usize>,
    /// The plugins whose reconcilers have been notified of a change, and have not yet read it.
    unread: BTreeSet<String>,
}

impl SubscriptionTable {
    pub(crate) fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn insert(&mut self, plugin: &str, id: u64, proxy: Proxy) {
        self.by_plugin.entry(plugin.to_owned()).or_default().insert(id, Box::new(proxy));
    }

    pub(crate) fn remove(&mut self, plugin: &str, id: u64) {
        self.by_plugin.get_mut(plugin).map(|proxies| proxies.remove(&id));
        if self.by_plugin.get(plugin).is_some_and(BTreeMap::is_empty) {
            self.by_plugin.remove(plugin);
        }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.by_plugin.keys()
    }

    /// Returns the plugin's proxies, and marks them as read.
    pub(super) fn read(&mut self, plugin: &str) -> Vec<Proxy> {
        self.mark_read(plugin);
        let proxies = self.by_plugin.get(plugin).into_iter().flat_map(BTreeMap::values);
        let sends_reports = |proxy: &Proxy| self.reporting_nodes.contains_key(&proxy.node.id);
        proxies.map(|it| Proxy { sends_reports: sends_reports(it), ..Proxy::clone(it) }).collect()
    }

    /// Counts a stream of statistics that has begun or ended. Returns the plugins that the node is
    /// subscribed to.
    pub(crate) fn count_reporting_node(&mut self, node: &str, change: isize) -> Vec<String> {
        let count = self.reporting_nodes.entry(node.to_owned()).or_default();
        *count = count.saturating_add_signed(change);
        self.reporting_nodes.retain(|_, count| *count > 0);
        let plugins = self.by_plugin.iter();
        let used = plugins.filter(|(_, proxies)| proxies.values().any(|it| it.node.id == node));
        used.map(|(plugin, _)| plugin.clone()).collect()
    }

    pub(super) fn mark_read(&mut self, plugin: &str) {
        self.unread.remove(plugin);
    }

    /// Returns `false` if an earlier change is still unread.
    pub(super) fn mark_unread(&mut self, plugin: &str) -> bool {
        self.unread.insert(plugin.to_owned())
    }
}
