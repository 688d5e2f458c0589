//! The answer of `/readyz`.
//!
//! A plugin keeps the sidecar unready while it is pending, or fails closed and has failed. Once an
//! Envoy has run the plugin, it no longer does, since one bad edit must not make a whole fleet unready.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use crate::{model::Status, options::Options};

#[derive(Default)]
pub(super) struct Readiness {
    /// Plugins that an edit added while the sidecar was ready and serving.
    added_later: Mutex<BTreeSet<String>>,
}

impl Readiness {
    pub(super) fn is_ready(&self, all: &BTreeMap<String, Status>) -> bool {
        let added_later = self.added_later.lock();
        all.values().filter(|status| status.is_declared).all(|status| {
            status.is_usable() || status.has_served || added_later.contains(&status.name)
        })
    }

    /// Records which newly declared plugins must not make the sidecar unready. Call this before an
    /// edit of the configuration file takes effect.
    pub(super) fn on_edit<'a>(
        &self,
        all: &BTreeMap<String, Status>,
        declared: impl Iterator<Item = &'a String>,
        options: &Options,
    ) {
        // Only an Envoy that gets nothing but declared plugins over gRPC is sure to send an ACK.
        let expects_ack = options.awaits_ack() && !options.is_relay;
        let is_serving =
            self.is_ready(all) && (!expects_ack || all.values().any(|status| status.has_served));
        let mut added_later = self.added_later.lock();
        let is_new = |name: &String| all.get(name).is_none_or(|status| !status.is_declared);
        let exempt =
            declared.filter(|name| added_later.contains(*name) || is_serving && is_new(name));
        *added_later = exempt.cloned().collect();
    }
}
