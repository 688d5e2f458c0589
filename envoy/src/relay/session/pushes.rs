//! Handles the control plane's pushes: applies filters with remote code as plugins, and forwards
//! the other resources to Envoy.

use bytes::Bytes;
use larder_plugins::{AttemptOutcome, Loaded, RelayedSpec};
use tonic::Status;

use super::{Pushed, RelaySession};
use crate::{
    relay::{
        Conversion,
        pending_push::PendingPush,
        push::{Push, Resource, ResourceKind},
        relayed_plugin::{Progress, ProgressStream, RelayedPlugin},
    },
    xds::{
        grpc::undecodable,
        request::ErrorDetail,
        response::{Envelope, append_labels},
    },
};

impl RelaySession {
    /// Returns the response to forward to Envoy at once, if any, and the progress of the push's
    /// plugins. The caller must give each step of that progress to [`Self::on_progress`].
    pub(in crate::relay) fn on_push(
        &mut self,
        response: Bytes,
    ) -> Result<(Option<Bytes>, Vec<ProgressStream>), Status> {
        let mut push =
            Push::decode(self.variant, response, self.relay.options.trial).map_err(undecodable)?;
        self.sync_declared_names();
        let resources = std::mem::take(&mut push.resources);
        let total = resources.len();
        let mut pending =
            PendingPush::new(push.version.clone(), push.nonce.clone(), self.downstream.last_sent());
        let (mut forwarded, mut progress, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        for resource in resources {
            match resource {
                Err(problem) => {
                    self.relay.observe(Conversion::UnmarshalFailure);
                    problems.push(problem);
                }
                // Nothing from a control plane replaces a declared plugin.
                Ok(resource) if self.plugins.is_declared(&resource.name) => {}
                Ok(Resource { kind: ResourceKind::Remote(_), name, .. })
                    if !self.downstream.is_subscribed(&name) => {}
                Ok(Resource { kind: ResourceKind::Remote(spec), envelope, .. }) => {
                    match self.apply_plugin(*spec, envelope, &mut pending) {
                        Ok(steps) => progress.extend(steps),
                        Err(problem) => problems.push(problem),
                    }
                }
                Ok(resource) => forwarded.extend(self.prepare_to_forward(resource)),
            }
        }
        if !problems.is_empty() {
            let message = problems[..problems.len().min(MAX_PROBLEMS)].join("; ");
            if !self.upstream.was_last_nacked(&push.version) {
                tracing::warn!(problem = message, "refusing what the control plane sent");
            }
            pending.nack = Some(ErrorDetail::new(message));
        }
        let local = forwarded.iter().filter(|it| matches!(it.kind, ResourceKind::Local));
        pending.local_filters = local.map(|resource| resource.name.clone()).collect();
        let response = push.encode_with(forwarded, total).map(|response| {
            let labels;
            (pending.forwarded_in, labels) = self.downstream.on_forwarded(pending.nonce.clone());
            append_labels(response, &labels).map_err(undecodable)
        });
        let is_missing = |name: &String| {
            matches!(self.pushed.get(name), None | Some(Pushed::EarlierPlugin(_)))
                && !self.declared_names.declared.contains(name)
        };
        self.upstream.on_push(pending, || self.downstream.names().any(is_missing));
        Ok((response.transpose()?, progress))
    }

    pub(in crate::relay) fn on_progress(&mut self, progress: Progress) {
        let Progress { name, outcome } = progress;
        if let Some(Pushed::Plugin(plugin)) = self.pushed.get_mut(&name) {
            plugin.on_progress(outcome.is_some());
        }
        self.assign(&name);
        if let Some(error) = outcome.and_then(|outcome| self.on_outcome(outcome)) {
            self.upstream.nack_pending(|push| push.has_plugin(&name), &error);
        }
    }

    /// Gives a plugin its spec, and makes the answer to `push` wait for that plugin.
    fn apply_plugin(
        &mut self,
        spec: RelayedSpec,
        envelope: Envelope,
        push: &mut PendingPush,
    ) -> Result<Option<ProgressStream>, String> {
        let name = spec.name.clone();
        let plugin = match self.pushed.remove(&name) {
            Some(Pushed::Plugin(plugin)) if plugin.handle.is_relayed() => Ok(plugin),
            _ => self.plugins.acquire(&name, self.node_id()).map(RelayedPlugin::new).map(Box::new),
        };
        let mut plugin = plugin.inspect_err(|_| self.assign(&name))?;
        // A time to live has to be renewed or lifted, even if nothing else has changed.
        if plugin.envelope.has_ttl() || envelope.has_ttl() {
            self.downstream.resend(&name);
        }
        plugin.envelope = envelope;
        let progress = plugin.apply(spec, push.arrived_after);
        if plugin.has_outcome() {
            let error = self.on_outcome(plugin.handle.outcome());
            push.nack = push.nack.take().or(error);
        }
        self.pushed.insert(name.clone(), Pushed::Plugin(plugin));
        self.assign(&name);
        push.plugins.push(name);
        Ok(progress)
    }

    /// Reports an outcome to the observer. Returns the reason for a NACK if Envoy has rejected this
    /// version of the plugin before.
    fn on_outcome(&self, outcome: AttemptOutcome) -> Option<ErrorDetail> {
        self.relay.observe(match outcome {
            AttemptOutcome::Published => Conversion::Success,
            _ => Conversion::FetchFailure,
        });
        let AttemptOutcome::Rejected(message) = outcome else { return None };
        Some(ErrorDetail::new(message))
    }

    /// Records a resource that has no remote code. Returns `None` if Envoy must not get it.
    fn prepare_to_forward(&mut self, mut resource: Resource) -> Option<Resource> {
        let name = &resource.name;
        match (&resource.kind, self.pushed.get_mut(name)) {
            // Envoy knows the plugin under the sidecar's version, which the heartbeat does not name.
            // Sending the plugin again renews it instead.
            (ResourceKind::Heartbeat, Some(Pushed::Plugin(plugin))) => {
                plugin.envelope.wrapper = resource.envelope.wrapper;
                self.downstream.resend(name);
                return None;
            }
            (ResourceKind::Heartbeat, Some(Pushed::Forwarded(Some(contents)))) => {
                resource.fill_heartbeat(self.variant, contents);
                return Some(resource);
            }
            (ResourceKind::Heartbeat, _) => return Some(resource),
            // istiod reports every name that it does not know as removed, even one that the sidecar
            // serves itself.
            (ResourceKind::Removed, None) if self.declared_names.served.contains(name) => {
                return None;
            }
            (ResourceKind::Local, _) => self.relay.observe(Conversion::NoRemoteLoad),
            _ => {}
        }
        if self.downstream.is_subscribed(name) {
            self.pushed.insert(name.clone(), Pushed::Forwarded(resource.for_heartbeats.take()));
            if matches!(resource.kind, ResourceKind::Removed) {
                self.plugins.mark_unsubscribed(name, self.node_id());
            }
            self.set_foreign(name, matches!(resource.kind, ResourceKind::Local));
            self.assign(name);
            self.downstream.resend(name);
            self.downstream.set_loaded(name, Loaded::Nothing);
        }
        Some(resource)
    }
}

/// A NACK lists at most this many problems.
const MAX_PROBLEMS: usize = 8;
