//! A plugin that the control plane has pushed on one stream, and the progress of its latest spec.

use futures_util::{
    FutureExt, StreamExt,
    future::ready,
    stream::{self, BoxStream},
};
use larder_plugins::{AttemptOutcome, PluginHandle, RelayedSpec};
use tokio::sync::oneshot;

use crate::xds::response::Envelope;

pub(super) struct RelayedPlugin {
    pub(super) handle: PluginHandle,
    pub(super) envelope: Envelope,
    /// The latest spec. Replacing it drops the sender, which ends the old spec's progress stream.
    spec: Option<(RelayedSpec, oneshot::Sender<()>)>,
    /// The number of the last response that Envoy was sent before the spec changed.
    changed_after: u64,
    /// After a NACK, the next push is applied even if its spec is unchanged.
    was_nacked: bool,
    is_in_snapshot: bool,
    has_outcome: bool,
}

/// A step in applying a plugin's latest spec.
pub(super) struct Progress {
    pub(super) name: String,
    /// `None` at the first step, when the snapshot reflects the spec. The second step is the end
    /// of the first attempt.
    pub(super) outcome: Option<AttemptOutcome>,
}

pub(super) type ProgressStream = BoxStream<'static, Progress>;

impl RelayedPlugin {
    pub(super) fn new(handle: PluginHandle) -> Self {
        Self {
            handle,
            envelope: Envelope::default(),
            spec: None,
            changed_after: 0,
            was_nacked: false,
            is_in_snapshot: false,
            has_outcome: false,
        }
    }

    /// Gives the plugin a spec. Returns `None` if the plugin has that spec already, which is usual
    /// in state-of-the-world, where each push repeats all resources.
    pub(super) fn apply(&mut self, spec: RelayedSpec, last_sent: u64) -> Option<ProgressStream> {
        let is_unchanged = self.spec.as_ref().is_some_and(|(last, _)| *last == spec);
        if !is_unchanged {
            self.changed_after = last_sent;
        }
        // Another stream of the same Envoy may have given the plugin a different spec meanwhile.
        if !std::mem::take(&mut self.was_nacked) && is_unchanged && self.handle.has_spec(&spec) {
            return None;
        }
        let (name, (cancel, cancelled)) = (spec.name.clone(), oneshot::channel());
        (self.spec, self.has_outcome) = (Some((spec.clone(), cancel)), false);
        let steps =
            self.handle.apply(spec).into_stream().flat_map(|outcome| {
                stream::once(ready(None)).chain(outcome.map(Some).into_stream())
            });
        let progress = steps.map(move |outcome| Progress { name: name.clone(), outcome });
        Some(progress.take_until(cancelled).boxed())
    }

    pub(super) fn on_progress(&mut self, has_outcome: bool) {
        (self.is_in_snapshot, self.has_outcome) = (true, has_outcome);
    }

    /// Records Envoy's NACK of the response with that number. Returns whether that response was
    /// sent under the latest spec.
    pub(super) fn on_nack(&mut self, number: u64) -> bool {
        // The plugin's status shows the NACK only a little later, so a push that follows at once
        // cannot be answered from the status.
        self.was_nacked = true;
        number > self.changed_after
    }

    /// Whether the snapshot reflects a push of this stream, and not only those of earlier streams.
    pub(super) fn is_in_snapshot(&self) -> bool {
        self.is_in_snapshot
    }

    /// Whether the first attempt at the latest spec has finished or timed out.
    pub(super) fn has_outcome(&self) -> bool {
        self.has_outcome
    }
}
