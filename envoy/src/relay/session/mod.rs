//! The decisions of one relayed stream, with no I/O.
//!
//! The relay is an ECDS server to Envoy, through an [`EcdsStream`], and an ECDS client to the
//! control plane, through an [`UpstreamClient`]. Of each push, Envoy gets at once the resources that
//! need no pull. Each plugin follows in a response of its own, and the push is answered when Envoy
//! has answered them all.

mod pushes;
mod subscriptions;
mod upstream_answers;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use larder_plugins::{DeclaredNames, PluginHandle, Plugins};
use tokio::{sync::watch, time::Instant};
use tonic::Status;

use super::{Relay, relayed_plugin::RelayedPlugin, upstream_client::UpstreamClient};
use crate::{
    proto::{fields, messages::EXTENSION_CONFIG},
    xds::{
        Snapshot, SnapshotSender,
        ecds_stream::{Changes, EcdsStream},
        grpc::undecodable,
        protocol::Variant,
        request::DiscoveryRequest,
        response::DiscoveryResponse,
    },
};

pub(super) struct RelaySession {
    variant: Variant,
    plugins: Arc<Plugins>,
    relay: Arc<Relay>,
    downstream: EcdsStream,
    upstream: UpstreamClient,
    /// `None` until Envoy's first request.
    node_id: Option<String>,
    /// The snapshot is marked as changed whenever the set of declared plugins changes.
    snapshot: watch::Receiver<Snapshot>,
    declared_names: DeclaredNames,
    /// What the control plane has pushed, by resource name.
    pushed: BTreeMap<String, Pushed>,
    /// The names under which Envoy may have a filter that is not one of the sidecar's plugins.
    /// `None` until Envoy's first ECDS request.
    foreign_names: Option<BTreeSet<String>>,
}

/// What the control plane has pushed under a name.
enum Pushed {
    /// Nothing on this stream yet, but a plugin on an earlier stream of the same Envoy.
    EarlierPlugin(PluginHandle),
    Plugin(Box<RelayedPlugin>),
    /// A resource or a removal that was forwarded to Envoy. The resource is kept if heartbeats
    /// will renew it.
    Forwarded(Option<Vec<u8>>),
}

impl RelaySession {
    pub(super) fn new(
        variant: Variant,
        plugins: Arc<Plugins>,
        snapshot: &SnapshotSender,
        relay: Arc<Relay>,
    ) -> Self {
        Self {
            variant,
            relay,
            downstream: EcdsStream::new(variant, plugins.clone(), snapshot.subscribe()),
            upstream: UpstreamClient::new(variant),
            node_id: None,
            snapshot: snapshot.subscribe(),
            declared_names: plugins.declared_names(),
            plugins,
            pushed: BTreeMap::new(),
            foreign_names: None,
        }
    }

    /// Handles a request of any type from Envoy. Returns whether it was about ECDS.
    pub(super) fn on_request(&mut self, message: Bytes) -> Result<bool, Status> {
        let tags = self.variant.request_tags();
        if self.node_id.is_none() {
            self.upstream.unsent_node = fields::merged(&message, tags.node).map_err(undecodable)?;
            self.downstream.read_node(&message).map_err(undecodable)?;
            self.node_id = Some(self.downstream.node().id.clone());
        }
        let type_url = fields::last(&message, tags.type_url).map_err(undecodable)?;
        if type_url != EXTENSION_CONFIG.as_bytes() {
            self.upstream.forward(message);
            return Ok(false);
        }
        let request = DiscoveryRequest::decode(self.variant, &message).map_err(undecodable)?;
        self.upstream.copy_common_fields(&message).map_err(undecodable)?;
        self.sync_declared_names();
        self.foreign_names.get_or_insert_with(|| request.names_from_earlier_stream());
        let Changes { added, removed, answered } = self.downstream.on_request(&request)?;
        match &request.error_detail {
            Some(error) => self.on_nack(&answered, &request.nonce, error),
            None => self.on_ack(&answered),
        }
        self.update_subscriptions(added, &removed, &request);
        self.answer_pushes();
        Ok(true)
    }

    /// Returns the next request for the control plane, if any.
    pub(super) fn next_request(&mut self) -> Option<Bytes> {
        self.upstream.next_request()
    }

    /// Returns the next response for Envoy, if any. It also queues the requests that have become
    /// due for the control plane.
    pub(super) fn next_response(&mut self) -> Result<Option<Bytes>, Status> {
        self.sync_declared_names();
        self.answer_pushes();
        if self.upstream.is_stalled() {
            return Err(Status::unavailable("the control plane does not read its stream"));
        }
        Ok(self.downstream.next_response().map(|response| self.encode(&response)))
    }

    /// Once the control plane has gone, returns a response that must not wait for the next stream.
    /// It also discards the requests for the control plane, which nothing reads any more.
    pub(super) fn next_urgent_response(&mut self, with_replacements: bool) -> Option<Bytes> {
        self.sync_declared_names();
        self.upstream = UpstreamClient::new(self.variant);
        let response = self.downstream.next_urgent_response(with_replacements);
        response.map(|response| self.encode(&response))
    }

    /// When a timer ends, after which there may be something to send.
    pub(super) fn next_wake(&self) -> Option<Instant> {
        self.downstream.next_wake().into_iter().chain(self.upstream.paused_until()).min()
    }

    pub(super) fn downstream(&self) -> &EcdsStream {
        &self.downstream
    }

    pub(super) fn has_received_ecds_request(&self) -> bool {
        self.foreign_names.is_some()
    }

    fn encode(&self, response: &DiscoveryResponse) -> Bytes {
        response.encode(self.variant, |name| match self.pushed.get(name) {
            Some(Pushed::Plugin(plugin)) => Some(&plugin.envelope),
            _ => None,
        })
    }

    fn node_id(&self) -> &str {
        self.node_id.as_deref().unwrap_or_default()
    }
}
