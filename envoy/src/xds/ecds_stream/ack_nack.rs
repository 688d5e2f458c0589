//! Matches Envoy's ACKs and NACKs to responses, and reports them to the plugins.

use std::{sync::Arc, time::Duration};

use larder_plugins::{Loaded, Publication, Routing, text::printable};
use tokio::time::Instant;

use super::{EcdsStream, filter_state::RoutingSupport};
use crate::xds::request::DiscoveryRequest;

/// A response that Envoy has not answered yet.
pub(super) struct PendingResponse {
    number: u64,
    nonce: String,
    /// `None` for a response that the relay has forwarded from the control plane.
    plugins: Option<Vec<SentPlugin>>,
}

/// A plugin in a response.
pub(super) struct SentPlugin {
    /// The plugin's key in the snapshot.
    pub(super) key: String,
    pub(super) publication: Arc<Publication>,
    /// Whether the filter was sent with its routing.
    pub(super) has_routing: bool,
}

/// The response that a request ACKs or NACKs.
pub(crate) enum Answered {
    /// The nonce is unknown, or Envoy has answered it before.
    Nothing,
    /// A response of the sidecar's own, with the names of the plugins that the answer applies to.
    Plugins { number: u64, names: Vec<String> },
    /// A response that the relay has forwarded from the control plane.
    Forwarded,
}

impl EcdsStream {
    /// Handles the answer in a request. It also ends the wait for all earlier responses.
    pub(super) fn on_ack_or_nack(&mut self, request: &DiscoveryRequest<'_>) -> Answered {
        // Envoy repeats a nonce when only its subscriptions change, so the first answer counts.
        let index = self.pending.iter().position(|response| response.nonce == request.nonce);
        let mut ended = index.map(|index| self.pending.split_off(index)).unwrap_or_default();
        let Some(response) = ended.pop_front() else { return Answered::Nothing };
        self.last_answered = response.number;
        self.ack_deadline.take_if(|_| self.pending.is_empty());
        // Envoy has skipped the earlier responses. Only sending their plugins again can tell
        // whether it accepts them.
        for PendingResponse { number, plugins, .. } in ended {
            for plugin in plugins.into_iter().flatten() {
                self.update_filter(&plugin.publication.name, |filter| {
                    filter.sent.take_if(|_| filter.sent_in == number);
                });
            }
        }
        let Some(plugins) = response.plugins else { return Answered::Forwarded };
        let (count, mut names) = (plugins.len(), Vec::new());
        for SentPlugin { key, publication, has_routing } in plugins {
            let (name, routing) = (publication.name.clone(), &publication.routing);
            match &request.error_detail {
                // The NACK does not say which of the plugins Envoy has rejected.
                Some(_) if count > 1 => {
                    self.update_filter(&name, |it| (it.sent, it.must_send_alone) = (None, true));
                    continue;
                }
                // The fault may lie in the routing, and must then not cost the plugin its version. A
                // canary is new to Envoy, and has its baseline to go back to.
                Some(error)
                    if has_routing
                        && routing.canary.is_none()
                        && *routing != Routing::default() =>
                {
                    let words = publication.shows_nacks().then(|| printable(&error.message));
                    tracing::warn!(
                        plugin = key,
                        words,
                        "Envoy rejected a composite filter, and is offered the plugin without it"
                    );
                    self.update_filter(&name, |filter| {
                        (filter.routing, filter.sent) =
                            (RoutingSupport::RejectedFor(publication), None);
                        filter.report();
                    });
                    continue;
                }
                Some(error) => {
                    self.plugins.on_nack(&key, publication, self.node(), printable(&error.message));
                }
                None => {
                    self.plugins.on_ack(&key, &publication);
                    self.update_filter(&name, |filter| {
                        if has_routing && matches!(filter.routing, RoutingSupport::RejectedFor(_)) {
                            filter.routing = RoutingSupport::Full;
                            filter.report();
                        }
                    });
                    let loaded = publication.label.map_or(Loaded::StandIn, Loaded::Version);
                    self.set_loaded(&name, loaded);
                }
            }
            names.push(name);
        }
        Answered::Plugins { number: response.number, names }
    }

    /// Numbers a response that is being sent, and starts the wait for its answer.
    pub(super) fn add_pending(&mut self, nonce: String, plugins: Option<Vec<SentPlugin>>) {
        self.last_sent += 1;
        self.pending.truncate(self.filters.len() + EXTRA_PENDING);
        self.pending.push_front(PendingResponse { number: self.last_sent, nonce, plugins });
        self.ack_deadline = Some(Instant::now() + ACK_TIMEOUT);
    }

    /// The number of the last response.
    pub(crate) fn last_sent(&self) -> u64 {
        self.last_sent
    }

    pub(crate) fn awaits_answer(&self) -> bool {
        self.ack_deadline.is_some()
    }

    /// Whether Envoy has answered the response with that number, or a later one.
    pub(crate) fn has_answered(&self, number: u64) -> bool {
        number <= self.last_answered
    }

    /// Whether Envoy has answered the current publication of the plugin `key`, or is to keep the
    /// version that it runs instead.
    pub(crate) fn has_delivered(&self, name: &str, key: &str) -> bool {
        let snapshot = self.snapshot.borrow();
        self.filters.get(name).zip(snapshot.get(key)).is_some_and(|(filter, current)| {
            let current = filter.form_of(current);
            (filter.keeps_running_version(current) || filter.was_sent(current))
                && self.has_answered(filter.sent_in)
        })
    }
}

const ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// A stream remembers one pending response for each name, and this many more.
const EXTRA_PENDING: usize = 64;
