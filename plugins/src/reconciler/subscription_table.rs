//! Which Envoys are subscribed to each plugin.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::Proxy;

/// The subscriptions of all streams, by plugin. A name is listed even if no plugin has it.
#[derive(Default)]
pub(crate) struct SubscriptionTable {
    by_plugin: BTreeMap<String, BTreeMap<u64, Proxy>>,
    last_id: u64,
    /// The plugins whose reconcilers have been notified of a change, and have not yet read it.
    unread: BTreeSet<String>,
}

impl SubscriptionTable {
    pub(crate) fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn insert(&mut self, plugin: &str, id: u64, proxy: Proxy) {
        self.by_plugin.entry(plugin.to_owned()).or_default().insert(id, proxy);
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
        self.by_plugin.get(plugin).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(super) fn mark_read(&mut self, plugin: &str) {
        self.unread.remove(plugin);
    }

    /// Returns `false` if an earlier change is still unread.
    pub(super) fn mark_unread(&mut self, plugin: &str) -> bool {
        self.unread.insert(plugin.to_owned())
    }
}
