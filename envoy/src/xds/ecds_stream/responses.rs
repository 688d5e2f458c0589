//! Picks a stream's next response, and the labels for its version string.
//!
//! In state-of-the-world, one version string has to hold the labels of all plugins that Envoy runs.
//! Envoy stores that string with each filter of the response, so listing every label every time
//! would make its memory grow with the square of their number. With many labels, a response
//! therefore omits most of them, and a response with all labels follows once the queue is empty.

use std::time::Duration;

use tokio::time::Instant;

use super::{EcdsStream, FilterState, ack_nack::SentPlugin, send_queue::Priority};
use crate::xds::{
    protocol::Variant,
    response::DiscoveryResponse,
    version_info::{self, filter_hash, format_labels},
};

impl EcdsStream {
    /// Returns the response to send now, if any, and records it as sent.
    pub(crate) fn next_response(&mut self) -> Option<DiscoveryResponse> {
        self.refresh();
        if !self.may_send() {
            return None;
        }
        match self.queue.first() {
            None if !self.has_omitted_labels => None,
            Some((priority, _)) if priority != Priority::AlreadyRunning => self.send_first(),
            _ if self.all_labels_at.is_some() => None,
            _ => {
                let (mut batch, mut size) = (Vec::new(), 0);
                while size < MAX_BATCH_BYTES
                    && let Some(plugin) = self.take_first()
                {
                    size += plugin.publication.filter.bytes.len();
                    batch.push(plugin);
                }
                Some(self.send_with_all_labels(batch))
            }
        }
    }

    /// Like [`Self::next_response`], for a stream that is about to end. It returns only what must
    /// not wait for the next stream: replacements of running versions, and omitted labels.
    pub(crate) fn next_urgent_response(
        &mut self,
        with_replacements: bool,
    ) -> Option<DiscoveryResponse> {
        self.refresh();
        if !self.may_send() {
            return None;
        }
        match self.queue.first() {
            Some((Priority::Replacement, _)) if with_replacements => self.send_first(),
            _ => self.has_omitted_labels.then(|| self.send_with_all_labels(Vec::new())),
        }
    }

    /// Whether [`Self::next_urgent_response`] will have a response once the stream may send again.
    pub(crate) fn has_urgent_response(&self) -> bool {
        self.has_omitted_labels || matches!(self.queue.first(), Some((Priority::Replacement, _)))
    }

    /// Records a response that the relay forwards from the control plane. Returns the response's
    /// number, and the labels to append to its version.
    pub(crate) fn on_forwarded(&mut self, nonce: String) -> (u64, String) {
        self.add_pending(nonce, None);
        (self.last_sent, self.essential_labels(None))
    }

    /// Queues a filter again, even if its publication has not changed.
    pub(crate) fn resend(&mut self, name: &str) {
        self.update_filter(name, |filter| filter.sent = None);
    }

    /// Clears the timers that have ended, and brings the queue up to date with the snapshot.
    fn refresh(&mut self) {
        let now = Instant::now();
        self.ack_deadline.take_if(|deadline| *deadline <= now);
        self.all_labels_at.take_if(|at| *at <= now);
        let snapshot = self.snapshot.borrow_and_update();
        if snapshot.has_changed() {
            for (name, filter) in &mut self.filters {
                filter.requeue(name, &snapshot, &mut self.queue);
            }
        }
    }

    fn may_send(&self) -> bool {
        self.ack_deadline.is_none() && !self.plugins.is_rechecking()
    }

    /// Takes the first filter from the queue, and marks it as sent in the next response.
    fn take_first(&mut self) -> Option<SentPlugin> {
        let name = self.queue.first()?.1.clone();
        let filter = self.filters.get_mut(&name)?;
        self.queue.set(&name, &mut filter.position, None);
        let publication = filter.candidate(&self.snapshot.borrow())?.clone();
        (filter.sent, filter.sent_in) = (Some(publication.clone()), self.last_sent + 1);
        filter.must_send_alone = false;
        let key = filter.subscription.as_ref()?.plugin().to_owned();
        Some(SentPlugin { key, has_routing: filter.takes_routing_of(&publication), publication })
    }

    fn send_first(&mut self) -> Option<DiscoveryResponse> {
        let plugin = self.take_first()?;
        let other_labels = self.essential_labels(Some(&plugin.publication.name));
        let version_info = version_info::of(&plugin.publication) + &other_labels;
        Some(self.send(vec![plugin], version_info))
    }

    fn send_with_all_labels(&mut self, batch: Vec<SentPlugin>) -> DiscoveryResponse {
        let publications = || batch.iter().map(|plugin| &plugin.publication);
        let hash = publications().next().map_or("labels".into(), |it| filter_hash(it));
        // The batch's labels come from the publications, which may say more about a version than
        // the label that Envoy has for it.
        let in_batch = publications().filter_map(|it| Some((&it.name, it.label.as_ref()?)));
        let in_batch = format_labels(in_batch.filter(|_| self.variant == Variant::Sotw));
        let others = self.loaded_labels(|_, filter| filter.sent_in <= self.last_sent);
        self.has_omitted_labels = false;
        self.all_labels_at = self.has_many_labels().then(|| Instant::now() + ALL_LABELS_INTERVAL);
        self.send(batch, hash + &in_batch + &others)
    }

    fn send(&mut self, plugins: Vec<SentPlugin>, version_info: String) -> DiscoveryResponse {
        let nonce = format!("larder-{}", self.last_sent + 1);
        let publications =
            plugins.iter().map(|it| (it.publication.clone(), it.has_routing)).collect();
        self.add_pending(nonce.clone(), Some(plugins));
        DiscoveryResponse { publications, version_info, nonce }
    }

    /// Formats the labels of what Envoy runs. Where there are many, this omits each filter for which
    /// the snapshot has a publication to send, since losing that label does little harm.
    fn essential_labels(&mut self, except: Option<&String>) -> String {
        let has_many = self.has_many_labels();
        self.has_omitted_labels |= has_many;
        self.loaded_labels(|name, it| Some(name) != except && !(has_many && it.has_candidate))
    }

    fn has_many_labels(&self) -> bool {
        self.labelled_filters().nth(MANY_LABELS).is_some()
    }

    fn loaded_labels(&self, is_listed: impl Fn(&String, &FilterState) -> bool) -> String {
        let listed = self.labelled_filters().filter(|(name, filter)| is_listed(name, filter));
        format_labels(listed.filter_map(|(name, it)| Some((name, it.loaded.label()?))))
    }

    /// The filters whose labels the stream's version string has to hold. There are none in delta,
    /// where each resource has a version string of its own.
    fn labelled_filters(&self) -> impl Iterator<Item = (&String, &Box<FilterState>)> {
        let filters = (self.variant == Variant::Sotw).then_some(&self.filters);
        filters.into_iter().flatten().filter(|(_, filter)| filter.loaded.label().is_some())
    }
}

/// A stream with more labels than this omits some from most version strings.
const MANY_LABELS: usize = 64;
const ALL_LABELS_INTERVAL: Duration = Duration::from_secs(1);
/// A response with versions that Envoy already runs is full at this size.
const MAX_BATCH_BYTES: usize = 1 << 20;
