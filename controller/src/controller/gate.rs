//! Tells the gate what it may serve for a resource, and to whom.

use std::sync::Arc;

use larder_cache::Store;
use larder_credentials::LoginHash;
use larder_fetcher::Code;
use larder_plugins::{GateEntry, GateOffer};

use super::Controller;
use crate::resource::{RecordedRelease, SwitchoverStep};

/// A resource that is served through the gate.
pub struct GateResource {
    /// What may be pulled.
    pub entry: GateEntry,
    /// The cache that has those modules.
    pub store: Store,
    /// The only logins that may pull them. With `None` they are public, and the gate's own rule
    /// applies.
    pub logins: Option<Arc<[LoginHash]>>,
}

impl Controller {
    /// Looks up `namespace/name`.
    ///
    /// The record is read from the watch and not from the last reconciliation. The mesh pulls as soon
    /// as it sees a new record, and would keep an old release that it was given then.
    pub fn gate_resource(&self, gate_name: &str) -> Option<GateResource> {
        let (namespace, name) = gate_name.split_once('/')?;
        let resource = self.context.owner_of(namespace, name)?;
        let record = &resource.following()?.record;
        let all = self.context.tracked.lock();
        let tracked =
            all.get(&resource.to_reference()).filter(|it| it.resource.uid == resource.uid)?;
        let (plugin, route) =
            tracked.plugins.iter().find_map(|it| Some((it, it.route.as_ref()?)))?;
        let mut entry = plugin.tenant.plugins.gate_entry(&plugin.name).unwrap_or(GateEntry {
            has_tried_all: true,
            code: Some("invalid_request".into()),
            ..GateEntry::default()
        });

        let pulled = |release: &RecordedRelease| entry.offer.find(release.module);
        let is_declared = route.declared_for == record.served().map(|release| release.module);
        let is_pending = match record.served() {
            Some(served) => pulled(served).is_none() && !(is_declared && entry.has_tried_all),
            // The leader is about to record the first release that passes.
            None => !entry.has_tried_all || entry.offer.current.is_some(),
        };
        // An older release is better than an error, on which the mesh would refuse all traffic.
        let current = record.served_and_older().iter().find_map(pulled);
        let saved = entry.offer.saved.iter().filter(|it| record.find(it.digest).is_some());
        // The copy may be pulled only as long as its original may.
        let copy = route.copy.filter(|_| is_declared && record.served().and_then(pulled).is_some());
        let current = copy.filter(|_| record.switchover == Some(SwitchoverStep::Copy)).or(current);
        entry.offer = Arc::new(GateOffer { current, saved: saved.copied().chain(copy).collect() });
        entry.is_pending = is_pending;
        Some(GateResource {
            entry,
            store: plugin.tenant.store.clone(),
            logins: route.logins.clone(),
        })
    }

    /// Whether some recorded release is missing here, and may yet be pulled.
    pub(super) fn awaits_a_release(&self) -> bool {
        let resources = self.context.resources.reader.state();
        let mut recorded = resources
            .iter()
            .filter(|it| it.following().is_some_and(|it| it.record.served().is_some()));
        recorded.any(|resource| {
            let Some(GateResource { entry, .. }) = self.gate_resource(&resource.gate_name()) else {
                return self.context.options.has_gate;
            };
            let has_outage = entry.code.as_deref() == Some(Code::Unavailable.as_str());
            entry.is_pending || entry.offer.current.is_none() && has_outage
        })
    }
}
