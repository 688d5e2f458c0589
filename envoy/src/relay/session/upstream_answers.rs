//! Turns Envoy's ACKs and NACKs into answers to the control plane's pushes.
//!
//! By this time, the session's `EcdsStream` has already reported them to the plugins.

use tokio::time::Instant;

use super::{Pushed, RelaySession};
use crate::{
    relay::pending_push::PendingPush,
    xds::{ecds_stream::Answered, request::ErrorDetail},
};

impl RelaySession {
    pub(super) fn on_ack(&mut self, answered: &Answered) {
        let Answered::Plugins { names, .. } = answered else { return };
        for name in names {
            self.set_foreign(name, false);
            self.assign(name);
        }
    }

    /// Marks the pushes that caused Envoy's NACK. If those are already answered, the control plane
    /// gets a NACK in a request of its own.
    pub(super) fn on_nack(&mut self, answered: &Answered, nonce: &str, error: &ErrorDetail) {
        let is_unreported = match answered {
            Answered::Plugins { number, names } => names.first().is_some_and(|name| {
                let Some(Pushed::Plugin(plugin)) = self.pushed.get_mut(name) else {
                    return false;
                };
                // A push that has changed the plugin since the rejected response is not the cause.
                let is_current = plugin.on_nack(*number);
                let is_cause = |push: &PendingPush| {
                    push.has_plugin(name) && (is_current || push.arrived_after < *number)
                };
                !self.upstream.nack_pending(is_cause, error) && is_current
            }),
            other => {
                !self.upstream.nack_pending(|push| push.nonce == nonce, error)
                    && matches!(other, Answered::Forwarded)
            }
        };
        if is_unreported {
            self.upstream.send_answer(Some(error.clone()));
        }
    }

    /// ACKs or NACKs the pushes that are complete, in the order of their arrival.
    pub(super) fn answer_pushes(&mut self) {
        while self.is_oldest_push_complete()
            && self.upstream.paused_until().is_none_or(|until| until <= Instant::now())
        {
            // Only now is it certain that Envoy has replaced any plugins that had these names.
            for name in self.upstream.answer_oldest() {
                self.plugins.forget_if_unused(&name, self.node_id());
            }
        }
    }

    /// A push is complete once any part of it has failed, or Envoy has answered every part.
    fn is_oldest_push_complete(&mut self) -> bool {
        let is_delivered = |name: &str| match self.pushed.get(name) {
            Some(Pushed::Plugin(plugin)) => {
                plugin.has_outcome() && self.downstream.has_delivered(name, plugin.handle.key())
            }
            _ => true,
        };
        self.upstream.oldest_pending().is_some_and(|push| {
            push.nack.is_some()
                || self.downstream.has_answered(push.forwarded_in)
                    && push.all_delivered(is_delivered)
        })
    }
}
