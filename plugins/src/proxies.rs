//! The Envoys that are connected, and what each of them runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use larder_preflight::EnvoyVersion;
use parking_lot::Mutex;

use super::{VersionLabel, machine::Event, roster::Roster};

/// How an Envoy introduces itself on a stream.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Node {
    pub(crate) id: String,
    /// Major, minor and patch, if it says.
    pub(crate) release: Option<[u32; 3]>,
}

impl Node {
    pub(super) fn envoy_version(&self) -> Option<EnvoyVersion> {
        self.release.map(|[major, minor, _]| EnvoyVersion::new(major, minor))
    }

    pub(super) fn release_in_words(&self) -> Option<String> {
        self.release.map(|[major, minor, patch]| format!("{major}.{minor}.{patch}"))
    }
}

/// What an Envoy has under a plugin's name.
#[derive(Clone, Copy, Default, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every one is a version")]
pub(crate) enum Loaded {
    /// Nothing of ours, as far as it has said.
    #[default]
    Nothing,
    StandIn,
    Version(VersionLabel),
}

impl Loaded {
    pub(crate) fn label(&self) -> Option<&VersionLabel> {
        match self {
            Self::Version(label) => Some(label),
            Self::Nothing | Self::StandIn => None,
        }
    }
}

/// An Envoy that has subscribed to a plugin.
#[derive(Clone, PartialEq)]
pub(super) struct Proxy {
    pub(super) node: Arc<Node>,
    pub(super) loaded: Loaded,
}

/// The subscriptions of all streams, by plugin. A name is here even if no plugin has it.
#[derive(Default)]
pub(super) struct ProxyTable {
    by_plugin: BTreeMap<String, BTreeMap<u64, Proxy>>,
    next_number: u64,
    /// The plugins that have been told of a change, and have not yet looked.
    unread: BTreeSet<String>,
}

impl ProxyTable {
    pub(super) fn of(&mut self, plugin: &str) -> Vec<Proxy> {
        self.unread.remove(plugin);
        self.by_plugin.get(plugin).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    /// For a plugin whose driver has ended.
    pub(super) fn retire(&mut self, plugin: &str) {
        self.unread.remove(plugin);
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.by_plugin.keys()
    }
}

/// One stream's entry in the table, which ends when this is dropped.
pub(crate) struct Subscription {
    plugin: String,
    number: u64,
    node: Arc<Node>,
    roster: Arc<Mutex<Roster>>,
}

impl Subscription {
    pub(super) fn new(
        roster: Arc<Mutex<Roster>>,
        plugin: String,
        node: Arc<Node>,
        loaded: Loaded,
    ) -> Self {
        let number = {
            let table = &mut roster.lock().proxies;
            table.next_number += 1;
            table.next_number
        };
        let subscription = Self { plugin, number, node, roster };
        subscription.set(loaded);
        subscription
    }

    pub(crate) fn plugin(&self) -> &str {
        &self.plugin
    }

    pub(crate) fn set(&self, loaded: Loaded) {
        let mut roster = self.roster.lock();
        let proxies = roster.proxies.by_plugin.entry(self.plugin.clone()).or_default();
        proxies.insert(self.number, Proxy { node: self.node.clone(), loaded });
        self.notify(&mut roster);
    }

    /// Changes share one event, so that a stream that comes and goes cannot flood the plugin.
    fn notify(&self, roster: &mut Roster) {
        if roster.inboxes.contains_key(&self.plugin)
            && roster.proxies.unread.insert(self.plugin.clone())
        {
            drop(roster.tell(&self.plugin, Event::Tick));
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut roster = self.roster.lock();
        let table = &mut roster.proxies.by_plugin;
        table.get_mut(&self.plugin).map(|proxies| proxies.remove(&self.number));
        if table.get(&self.plugin).is_some_and(BTreeMap::is_empty) {
            table.remove(&self.plugin);
        }
        self.notify(&mut roster);
    }
}
