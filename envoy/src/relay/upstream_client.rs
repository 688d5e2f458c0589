//! The relay as the control plane's xDS client: builds and queues the requests of one stream, with
//! no I/O. For ECDS, the control plane gets back only its own versions and nonces.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use prost::{DecodeError, Message};
use tokio::time::Instant;

use super::pending_push::PendingPush;
use crate::{
    proto::fields::{self, MessageEditor},
    xds::{
        protocol::{INITIAL_VERSIONS, NAMES, UNSUBSCRIBE, VERSION, Variant},
        request::{ErrorDetail, InitialVersion},
    },
};

pub(super) struct UpstreamClient {
    variant: Variant,
    /// Envoy's node, until a request has carried it. Envoy may name its node only in its first
    /// request, and the relay may not forward that request.
    pub(super) unsent_node: Vec<u8>,
    /// The fields of Envoy's last ECDS request that the relay's own requests copy.
    common_fields: Bytes,
    /// The names that the control plane was asked for. `None` before the first ECDS request.
    subscribed: Option<BTreeSet<String>>,
    /// In state-of-the-world, the subscribed names, encoded once for all requests.
    encoded_names: Bytes,
    /// The pushes that have not been answered, oldest first.
    pending: VecDeque<PendingPush>,
    /// The sum of the pending pushes' sizes.
    pending_size: usize,
    /// This starts empty, so that the control plane sends all resources again on a new stream.
    accepted_version: String,
    answered_nonce: String,
    /// The version that was last NACKed, and when.
    last_nack: Option<(String, Instant)>,
    /// Whether a request for new names may have crossed with a push. The control plane ignores such
    /// a request, since its nonce is stale.
    names_may_have_crossed: bool,
    /// The requests to send. Each is in parts, so that they share the node and the names in memory.
    requests: VecDeque<Vec<Bytes>>,
}

impl UpstreamClient {
    pub(super) fn new(variant: Variant) -> Self {
        Self {
            variant,
            unsent_node: Vec::new(),
            common_fields: Bytes::new(),
            subscribed: None,
            encoded_names: Bytes::new(),
            pending: VecDeque::new(),
            pending_size: 0,
            accepted_version: String::new(),
            answered_nonce: String::new(),
            last_nack: None,
            names_may_have_crossed: false,
            requests: VecDeque::new(),
        }
    }

    /// Queues one of Envoy's requests that is not about ECDS, unchanged.
    pub(super) fn forward(&mut self, request: Bytes) {
        self.requests.push_back(vec![request]);
    }

    /// Whether the control plane has stopped reading: more requests are queued than all pending
    /// pushes could cause at once.
    pub(super) fn is_stalled(&self) -> bool {
        self.requests.len() > 2 * MAX_PENDING_SIZE / PendingPush::MIN_SIZE
    }

    pub(super) fn next_request(&mut self) -> Option<Bytes> {
        let request = match <[Bytes; 1]>::try_from(self.requests.pop_front()?) {
            Ok([whole]) => whole,
            Err(parts) => parts.concat().into(),
        };
        let (tag, node) = (self.variant.request_tags().node, std::mem::take(&mut self.unsent_node));
        if node.is_empty() || fields::last(&request, tag).is_ok_and(|own| !own.is_empty()) {
            return Some(request);
        }
        Some([&MessageEditor::default().with(tag, &node).finish(), &request[..]].concat().into())
    }

    /// Keeps the fields of Envoy's ECDS request that the relay does not set itself.
    pub(super) fn copy_common_fields(&mut self, request: &[u8]) -> Result<(), DecodeError> {
        let tags = self.variant.request_tags();
        let ours: &[u32] = match self.variant {
            Variant::Sotw => &[VERSION, NAMES, tags.nonce, tags.error_detail],
            Variant::Delta => {
                &[NAMES, UNSUBSCRIBE, INITIAL_VERSIONS, tags.nonce, tags.error_detail]
            }
        };
        self.common_fields = MessageEditor::without(request, ours)?.finish().into();
        Ok(())
    }

    /// Changes the names that the control plane is asked for.
    pub(super) fn update_subscriptions(
        &mut self,
        added: Vec<String>,
        removed: &[String],
        initial_versions: &[InitialVersion<'_>],
    ) {
        let is_first = self.subscribed.is_none();
        // A first request with no name would ask for everything.
        if is_first && added.is_empty() {
            return;
        }
        let names = self.subscribed.get_or_insert_default();
        let removed: Vec<_> = removed.iter().filter(|name| names.remove(*name)).collect();
        if added.is_empty() && removed.is_empty() {
            return;
        }
        names.extend(added.iter().cloned());
        if self.variant == Variant::Delta {
            let initial_versions = initial_versions.iter().filter(|it| names.contains(&*it.name));
            let change = MessageEditor::default()
                .with_each(NAMES, added)
                .with_each(UNSUBSCRIBE, removed)
                .with_each(INITIAL_VERSIONS, initial_versions.map(|it| it.encoded));
            self.requests.push_back(vec![self.common_fields.clone(), change.finish().into()]);
            return;
        }
        self.encoded_names = MessageEditor::default().with_each(NAMES, &*names).finish().into();
        self.names_may_have_crossed = !is_first;
        self.send_names();
    }

    /// Adds a push to answer later. `lacks_resources` tells whether the control plane has yet to
    /// send a resource for any subscribed name.
    pub(super) fn on_push(
        &mut self,
        mut push: PendingPush,
        lacks_resources: impl FnOnce() -> bool,
    ) {
        push.plugins.sort();
        // Over the limit, the oldest pushes get no answer. An ACK would confirm what Envoy may never
        // accept, and a control plane that has sent this much more is not waiting for one.
        while self.pending_size + push.size() > MAX_PENDING_SIZE && self.take_oldest().is_some() {}
        self.pending_size += push.size();
        self.pending.push_back(push);
        if std::mem::take(&mut self.names_may_have_crossed) && lacks_resources() {
            self.send_names();
        }
    }

    pub(super) fn oldest_pending(&mut self) -> Option<&mut PendingPush> {
        self.pending.front_mut()
    }

    /// Marks the matching pending pushes to be NACKed. Returns whether any push matched.
    pub(super) fn nack_pending(
        &mut self,
        matches: impl Fn(&PendingPush) -> bool,
        error: &ErrorDetail,
    ) -> bool {
        let mut has_matched = false;
        for push in self.pending.iter_mut().filter(|push| matches(push)) {
            push.nack.get_or_insert_with(|| error.clone());
            has_matched = true;
        }
        has_matched
    }

    pub(super) fn was_last_nacked(&self, version: &str) -> bool {
        self.last_nack.as_ref().is_some_and(|(nacked, _)| nacked == version)
    }

    /// When the oldest push may be answered, if its answer repeats the last NACK. Without this
    /// pause, go-control-plane and the relay would trade the same push and NACK in a busy loop.
    pub(super) fn paused_until(&self) -> Option<Instant> {
        let oldest = self.pending.front();
        oldest.filter(|push| push.nack.is_some() && self.was_last_nacked(&push.version))?;
        self.last_nack.as_ref().map(|(_, at)| *at + NACK_INTERVAL)
    }

    /// ACKs or NACKs the oldest push. Returns the names of its local filters, if Envoy now has them.
    pub(super) fn answer_oldest(&mut self) -> Vec<String> {
        let Some(push) = self.take_oldest() else { return Vec::new() };
        // Envoy ACKs a repeat of a version that it has rejected, but does not apply it.
        let is_applied = push.nack.is_none() && !self.was_last_nacked(&push.version);
        match push.nack {
            None => self.accepted_version = push.version,
            Some(_) => self.last_nack = Some((push.version, Instant::now())),
        }
        self.answered_nonce = push.nonce;
        self.send_answer(push.nack);
        if is_applied { push.local_filters } else { Vec::new() }
    }

    /// Queues an ACK, or with an error a NACK, under the nonce of the last push that was answered.
    pub(super) fn send_answer(&mut self, error: Option<ErrorDetail>) {
        // Before the first subscription, there is no request to build an answer from.
        if self.subscribed.is_none() {
            return;
        }
        let tags = self.variant.request_tags();
        let mut answer = MessageEditor::default()
            .with(tags.nonce, &self.answered_nonce)
            .with_each(tags.error_detail, error.map(|error| error.encode_to_vec()));
        if self.variant == Variant::Sotw {
            answer = answer.with(VERSION, &self.accepted_version);
        }
        let names = self.encoded_names.clone();
        self.requests.push_back(vec![self.common_fields.clone(), names, answer.finish().into()]);
    }

    /// Sends the state-of-the-world names now, since a new name must not wait for a pull.
    ///
    /// A control plane reads the names only with its latest nonce, so all pending pushes are
    /// answered first. istiod ignores the names in a NACK, so one more request follows a NACK.
    fn send_names(&mut self) {
        let needs_own_request = self.pending.back().is_none_or(|push| push.nack.is_some());
        while !self.pending.is_empty() {
            self.answer_oldest();
        }
        if needs_own_request {
            self.send_answer(None);
        }
    }

    fn take_oldest(&mut self) -> Option<PendingPush> {
        self.pending.pop_front().inspect(|push| self.pending_size -= push.size())
    }
}

/// This allows 64 pushes with 1,000 names each, or 4,000 small pushes.
const MAX_PENDING_SIZE: usize = 64_000;
/// The shortest time between two NACKs of one version.
const NACK_INTERVAL: Duration = Duration::from_secs(1);
