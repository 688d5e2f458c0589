//! The ECDS state of one gRPC stream from Envoy, with no I/O. Plain and relayed streams both use it.
//!
//! `subscriptions` tracks the names that Envoy asks for, `responses` picks what to send next, and
//! `ack_nack` reports Envoy's answers to the plugins.

mod ack_nack;
mod filter_state;
mod responses;
mod send_queue;
mod subscriptions;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use larder_plugins::{ConnectedEnvoy, Node, Plugins};
use tokio::{sync::watch, time::Instant};
use tonic::Status;

pub(crate) use self::{ack_nack::Answered, filter_state::SendPolicy};
use self::{ack_nack::PendingResponse, filter_state::FilterState, send_queue::SendQueue};
use super::{
    Snapshot,
    protocol::Variant,
    request::{DiscoveryRequest, decode_node},
};

pub(crate) struct EcdsStream {
    variant: Variant,
    /// Whether Envoy has said that its configuration allows a composite filter.
    pub(super) takes_routing: bool,
    plugins: Arc<Plugins>,
    snapshot: watch::Receiver<Snapshot>,
    /// `None` until the stream's first request.
    node: Option<(Arc<Node>, Option<ConnectedEnvoy>)>,
    /// The filters that Envoy has subscribed to, by name. A map takes room for eleven values at once,
    /// and most streams have one filter.
    filters: BTreeMap<String, Box<FilterState>>,
    /// In state-of-the-world, the names of the last request. Every ACK lists them again.
    last_names: Vec<String>,
    queue: SendQueue,
    /// The responses that Envoy has not answered, newest first.
    pending: VecDeque<PendingResponse>,
    /// The next response waits for Envoy's answer or for this time, because Envoy may answer only
    /// the last of several responses.
    ack_deadline: Option<Instant>,
    /// The number of the last response. Responses are numbered from 1.
    last_sent: u64,
    /// The number of the last response that Envoy has answered.
    last_answered: u64,
    /// Whether a version string has left labels out since the last one that listed them all.
    has_omitted_labels: bool,
    /// The earliest time for another version string that lists all of many labels.
    all_labels_at: Option<Instant>,
}

/// The names that a request has added and removed, and the response that it has answered.
pub(crate) struct Changes {
    pub(crate) added: Vec<String>,
    pub(crate) removed: Vec<String>,
    pub(crate) answered: Answered,
}

impl EcdsStream {
    pub(crate) fn new(
        variant: Variant,
        plugins: Arc<Plugins>,
        snapshot: watch::Receiver<Snapshot>,
    ) -> Self {
        Self {
            variant,
            takes_routing: false,
            plugins,
            snapshot,
            node: None,
            filters: BTreeMap::new(),
            last_names: Vec::new(),
            queue: SendQueue::default(),
            pending: VecDeque::new(),
            ack_deadline: None,
            last_sent: 0,
            last_answered: 0,
            has_omitted_labels: false,
            all_labels_at: None,
        }
    }

    /// Call this with requests of every type, since Envoy may name its node only in the first.
    pub(crate) fn read_node(&mut self, request: &[u8]) -> Result<(), prost::DecodeError> {
        if self.node.is_none() {
            let node = decode_node(self.variant, request)?;
            let connected = self.plugins.register_envoy(&node);
            self.node = Some((Arc::new(node), connected));
        }
        Ok(())
    }

    pub(crate) fn node(&self) -> Arc<Node> {
        self.node.as_ref().map(|(node, _)| node.clone()).unwrap_or_default()
    }

    /// Handles an ECDS request. The caller must then [`Self::assign`] each added name.
    pub(crate) fn on_request(&mut self, request: &DiscoveryRequest<'_>) -> Result<Changes, Status> {
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        if request.unsubscribe.is_some() || self.last_names != request.names {
            let is_first =
                self.filters.is_empty() && request.nonce.is_empty() && self.last_sent == 0;
            removed = self.unsubscribe(request);
            added = self.subscribe(request, is_first)?;
        }
        Ok(Changes { added, removed, answered: self.on_ack_or_nack(request) })
    }

    /// When a timer ends, after which there may be a response to send.
    pub(crate) fn next_wake(&self) -> Option<Instant> {
        self.ack_deadline.into_iter().chain(self.all_labels_at).min()
    }

    /// Changes a filter's state, and then its place in the send queue.
    fn update_filter(&mut self, name: &str, change: impl FnOnce(&mut FilterState)) {
        if let Some(filter) = self.filters.get_mut(name) {
            change(filter);
            filter.requeue(name, &self.snapshot.borrow(), &mut self.queue);
        }
    }
}
