//! Decides whether one of Envoy's filters needs its plugin's publication, and how urgently.

use std::sync::Arc;

use larder_plugins::{Loaded, Publication, Subscription};

use super::send_queue::{Position, Priority, SendQueue};
use crate::xds::Snapshot;

/// What a stream knows about one name that Envoy has subscribed to.
#[derive(Default)]
pub(super) struct FilterState {
    /// The publication that was last sent, or `None` if the filter is to be sent again.
    pub(super) sent: Option<Arc<Publication>>,
    /// The number of the last response that had this filter.
    pub(super) sent_in: u64,
    pub(super) loaded: Loaded,
    /// `None` while none of the sidecar's plugins serves the name.
    pub(super) subscription: Option<Subscription>,
    pub(super) policy: SendPolicy,
    /// `None` while the filter is not in the send queue.
    pub(super) position: Option<Position>,
    /// Whether [`Self::candidate`] found a publication when the filter was last queued.
    pub(super) has_candidate: bool,
    /// Set after a NACK of a response with several plugins, to find out which one Envoy rejects.
    pub(super) must_send_alone: bool,
    pub(super) routing: RoutingSupport,
}

/// Whether Envoy takes a publication's routing, for which it needs a composite filter. If not, the
/// plugin gets every request, and a canary none.
#[derive(Default)]
pub(super) enum RoutingSupport {
    /// Envoy's configuration does not allow a composite filter.
    #[default]
    None,
    Full,
    /// Envoy has rejected this publication with its routing, and may accept it without.
    RejectedFor(Arc<Publication>),
}

/// Which of a plugin's publications may be sent.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum SendPolicy {
    #[default]
    All,
    /// Envoy may have a filter from elsewhere under this name. Envoy keeps that filter after it
    /// rejects the plugin, so it needs no stand-in.
    NoStandInAfterNack,
    /// Only a publication that replaces a version which Envoy says it runs.
    ReplacementsOnly,
}

impl FilterState {
    /// Adds the filter to the queue, moves it or removes it, as the snapshot requires.
    pub(super) fn requeue(&mut self, name: &str, snapshot: &Snapshot, queue: &mut SendQueue) {
        let candidate = self.candidate(snapshot);
        self.has_candidate = candidate.is_some();
        let priority = candidate.filter(|it| !self.was_sent(it)).and_then(|it| self.priority(it));
        queue.set(name, &mut self.position, priority);
    }

    /// The plugin's publication, unless Envoy is to keep the version that it runs.
    pub(super) fn candidate<'a>(&self, snapshot: &'a Snapshot) -> Option<&'a Arc<Publication>> {
        let publication = snapshot.get(self.subscription.as_ref()?.plugin());
        publication.map(|it| self.form_of(it)).filter(|it| !self.keeps_running_version(it))
    }

    /// The publication itself, or its baseline if this Envoy cannot take a canary.
    pub(super) fn form_of<'a>(&self, publication: &'a Arc<Publication>) -> &'a Arc<Publication> {
        if self.takes_routing_of(publication) { publication } else { publication.without_canary() }
    }

    pub(super) fn takes_routing_of(&self, publication: &Publication) -> bool {
        match &self.routing {
            RoutingSupport::None => false,
            RoutingSupport::Full => true,
            RoutingSupport::RejectedFor(rejected) => rejected.differs_from(publication),
        }
    }

    /// Tells the plugin what Envoy runs.
    pub(super) fn report(&self) {
        let takes_routing = matches!(self.routing, RoutingSupport::Full);
        self.subscription.iter().for_each(|it| it.set(self.loaded, takes_routing));
    }

    pub(super) fn was_sent(&self, publication: &Publication) -> bool {
        self.sent.as_ref().is_some_and(|sent| !sent.differs_from(publication))
    }

    pub(super) fn keeps_running_version(&self, publication: &Publication) -> bool {
        self.loaded.label().is_some_and(|running| publication.must_not_replace(running))
    }

    /// Returns `None` if the send policy excludes the publication.
    fn priority(&self, publication: &Publication) -> Option<Priority> {
        let priority = match self.loaded.label() {
            Some(running) if !publication.runs(running) => Priority::Replacement,
            Some(_) if !self.must_send_alone => Priority::AlreadyRunning,
            _ if publication.label.is_some() => Priority::Plugin,
            _ => Priority::StandIn,
        };
        let is_allowed = match self.policy {
            SendPolicy::All => true,
            SendPolicy::NoStandInAfterNack => !publication.follows_nack,
            SendPolicy::ReplacementsOnly => {
                priority == Priority::Replacement || self.sent.is_some()
            }
        };
        is_allowed.then_some(priority)
    }
}
