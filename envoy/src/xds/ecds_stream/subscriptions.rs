//! Tracks the names that Envoy subscribes to, and the plugin that serves each name.

use std::collections::HashSet;

use larder_plugins::{Loaded, Subscription};
use tonic::Status;

use super::{EcdsStream, FilterState, SendPolicy, filter_state::RoutingSupport};
use crate::xds::{protocol::Variant, request::DiscoveryRequest, version_info::Labels};

impl EcdsStream {
    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.filters.keys()
    }

    pub(crate) fn is_subscribed(&self, name: &str) -> bool {
        self.filters.contains_key(name)
    }

    /// Serves `name` from the plugin with that key in the snapshot, or from no plugin.
    pub(crate) fn assign(&mut self, name: &str, key: Option<&str>, policy: SendPolicy) {
        let (node, plugins) = (self.node(), self.plugins.clone());
        self.update_filter(name, |filter| {
            filter.policy = policy;
            if filter.subscription.as_ref().map(Subscription::plugin) != key {
                filter.subscription = key.map(|key| plugins.subscribe(key.to_owned(), node));
                filter.report();
            }
        });
    }

    /// Records what Envoy runs under `name`, and tells the plugin of a change.
    pub(crate) fn set_loaded(&mut self, name: &str, loaded: Loaded) {
        self.update_filter(name, |filter| {
            if std::mem::replace(&mut filter.loaded, loaded) != loaded {
                filter.report();
            }
        });
    }

    /// Adds the request's new names, and returns them.
    pub(super) fn subscribe(
        &mut self,
        request: &DiscoveryRequest<'_>,
        is_first_request: bool,
    ) -> Result<Vec<String>, Status> {
        // After the first request, a new name is a filter that Envoy has just created. That filter
        // runs nothing yet, whatever the version string says.
        let labels = Labels::parse(request.versions().filter(|_| is_first_request));
        let mut added = Vec::new();
        for name in &request.names {
            if !self.is_subscribed(name) {
                if self.filters.len() == MAX_SUBSCRIPTIONS {
                    let problem = format!("more than {MAX_SUBSCRIPTIONS} names");
                    return Err(Status::resource_exhausted(problem));
                }
                let loaded = labels.get(name).map_or(Loaded::Nothing, Loaded::Version);
                let routing =
                    if self.takes_routing { RoutingSupport::Full } else { RoutingSupport::None };
                let filter = FilterState { loaded, routing, ..FilterState::default() };
                self.filters.insert(name.to_string(), Box::new(filter));
                added.push(name.to_string());
            } else if self.variant == Variant::Delta {
                // Envoy gets each resource that it subscribes to, even one that it says it has.
                // It ignores a duplicate.
                self.resend(name);
            }
        }
        Ok(added)
    }

    /// Removes the names that Envoy no longer asks for, and returns them.
    pub(super) fn unsubscribe(&mut self, request: &DiscoveryRequest<'_>) -> Vec<String> {
        let mut removed: Vec<String> = match &request.unsubscribe {
            Some(names) => names.iter().map(|name| name.to_string()).collect(),
            None => {
                self.last_names = request.names.iter().map(|name| name.to_string()).collect();
                let kept: HashSet<_> = self.last_names.iter().collect();
                self.filters.keys().filter(|name| !kept.contains(name)).cloned().collect()
            }
        };
        removed.retain(|name| {
            let filter = self.filters.remove(name);
            filter.map(|mut it| self.queue.set(name, &mut it.position, None)).is_some()
        });
        removed
    }
}

const MAX_SUBSCRIPTIONS: usize = 10_000;
