//! Decides who serves each name that Envoy subscribes to: a declared plugin, a relayed plugin, or
//! the control plane directly.

use std::collections::BTreeSet;

use super::{Pushed, RelaySession};
use crate::xds::{ecds_stream::SendPolicy, protocol::Variant, request::DiscoveryRequest};

impl RelaySession {
    /// Asks the control plane for the names that Envoy wants, except those of declared plugins.
    pub(super) fn update_subscriptions(
        &mut self,
        mut added: Vec<String>,
        removed: &[String],
        request: &DiscoveryRequest<'_>,
    ) {
        for name in removed {
            self.set_foreign(name, false);
            self.stop_relaying(name);
        }
        for name in &added {
            if let Some(handle) = self.plugins.acquire_existing(name, self.node_id()) {
                self.pushed.insert(name.clone(), Pushed::EarlierPlugin(handle));
            }
            self.assign(name);
        }
        if self.variant == Variant::Delta {
            // Envoy may subscribe to a name again, to have its resource sent once more.
            added = request.names.iter().map(|name| name.to_string()).collect();
        }
        added.retain(|name| !self.declared_names.declared.contains(name));
        self.upstream.update_subscriptions(added, removed, &request.initial_versions);
    }

    /// Follows a reload of the configuration file. The control plane is no longer asked for a name
    /// that is now declared, and is asked for a name that no longer is.
    pub(super) fn sync_declared_names(&mut self) {
        if !self.snapshot.borrow_and_update().has_changed() {
            return;
        }
        let before = std::mem::replace(&mut self.declared_names, self.plugins.declared_names());
        let changed = |before: &BTreeSet<String>, now| -> Vec<String> {
            let names = before.symmetric_difference(now);
            names.filter(|name| self.downstream.is_subscribed(name)).cloned().collect()
        };
        let served = changed(&before.served, &self.declared_names.served);
        let (declared, undeclared): (Vec<_>, Vec<_>) =
            changed(&before.declared, &self.declared_names.declared)
                .into_iter()
                .partition(|name| self.declared_names.declared.contains(name));
        declared.iter().for_each(|name| self.stop_relaying(name));
        declared.iter().chain(&undeclared).chain(&served).for_each(|name| self.assign(name));
        self.upstream.update_subscriptions(undeclared, &declared, &[]);
    }

    /// Tells the stream to Envoy which plugin serves `name` now, and what may be sent for it.
    pub(super) fn assign(&mut self, name: &str) {
        let is_foreign = self.foreign_names.as_ref().is_some_and(|names| names.contains(name));
        let (key, policy) = match self.pushed.get(name) {
            Some(Pushed::Plugin(plugin)) if plugin.is_in_snapshot() => {
                let policy =
                    if is_foreign { SendPolicy::NoStandInAfterNack } else { SendPolicy::All };
                (Some(plugin.handle.key()), policy)
            }
            // The snapshot may be outdated until this stream's push is applied, but a denial or a
            // rollback must not wait for that.
            Some(Pushed::Plugin(it)) => (Some(it.handle.key()), SendPolicy::ReplacementsOnly),
            Some(Pushed::EarlierPlugin(it)) => (Some(it.key()), SendPolicy::ReplacementsOnly),
            Some(Pushed::Forwarded(_)) => (None, SendPolicy::All),
            None => (self.declared_names.served.contains(name).then_some(name), SendPolicy::All),
        };
        self.downstream.assign(name, key, policy);
    }

    pub(super) fn set_foreign(&mut self, name: &str, is_foreign: bool) {
        if let Some(names) = &mut self.foreign_names {
            names.remove(name);
            names.extend(is_foreign.then(|| name.to_owned()));
        }
    }

    /// Forgets what the control plane has pushed under `name`, and releases its plugin.
    fn stop_relaying(&mut self, name: &str) {
        // The plugin's handle must be dropped before the release, which spares a plugin in use.
        let was_plugin =
            self.pushed.remove(name).is_some_and(|it| !matches!(it, Pushed::Forwarded(_)));
        if was_plugin {
            self.plugins.mark_unsubscribed(name, self.node_id());
        }
    }
}
