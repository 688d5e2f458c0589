//! What follows when Envoy rejects a version.

use larder_cache::Digest;
use larder_fetcher::Code;
use tokio::time::Instant;

use super::Machine;
use crate::model::{Failure, Node, Proxy, Rejection, Version};

impl Machine {
    /// Keeps the version out, and goes back to the one that Envoy last accepted.
    pub(super) fn on_nack(&mut self, id: Digest, node: &Node, message: &str, now: Instant) {
        let Some(refused) = self.saved_state.version(id).cloned() else { return };
        let detail = format!(
            "Envoy rejected {}: {message}; its log says why, and `larder refresh --force` offers it again",
            refused.module
        );
        let failure = Failure::new(Code::IncompatibleModule, detail);
        self.reject(Rejection {
            id,
            is_rollback: false,
            harm: None,
            failure: failure.clone(),
            module: Some(refused.module),
            covers_module: false,
            envoy_version: node.version_text(),
        });
        self.record_refused(&refused, &failure);
        self.saved_state.accepted.take_if(|accepted| accepted.id == id);
        let accepted =
            (self.saved_state.accepted.and_then(|it| self.saved_state.position_of(it.id)))
                .filter(|_| self.saved_state.published().map(Version::id) == Some(id));
        self.on_withdrawal(|version| version.id() == id, "nack", failure, now);
        // Envoy has never accepted the versions between the rejected one and the last accepted one,
        // so they are dropped too.
        let mut positions = 0..;
        self.saved_state.versions.retain(|version| {
            let is_untried = positions.next() < accepted && !version.record.is_rolled_back;
            version.id() != id && !is_untried
        });
    }

    /// A version that one Envoy version has rejected is offered again once only other releases
    /// are subscribed.
    pub(super) fn on_proxies(&mut self, proxies: Vec<Proxy>, now: Instant) {
        let versions: Vec<_> = proxies.iter().map(|proxy| proxy.node.version_text()).collect();
        let count = self.saved_state.rejections.len();
        self.saved_state.rejections.retain(|rejection| {
            rejection.is_rollback
                || versions.is_empty()
                || versions.contains(&rejection.envoy_version)
        });
        if self.saved_state.rejections.len() < count {
            self.restart_attempts(now);
        }
        self.note_switch(&proxies, now);
        self.proxies = proxies;
    }
}
