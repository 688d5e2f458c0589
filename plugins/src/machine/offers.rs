//! What a machine offers to proxies: to an Envoy that runs another version, and at the gate.

use larder_preflight::Verdict;

use super::Machine;
use crate::model::{GateModule, GateOffer, PublishReason, ReplaceRule, TrialMode, Version};

impl Machine {
    /// Says when the published version may replace another one that an Envoy runs.
    pub(crate) fn replace_rule(&self) -> ReplaceRule {
        let (saved_state, mode) = (&self.saved_state, self.spec.as_ref().map(|it| it.trial));
        let reason = match saved_state.published().map(|version| (version, Some(version.id()))) {
            _ if saved_state.scope.is_disabled => PublishReason::Disabled,
            Some((version, id)) if id == saved_state.latest().map(Version::id) => {
                match version.verdict {
                    _ if version.record.is_promoted || id == saved_state.rollback_target => {
                        PublishReason::Chosen
                    }
                    _ if version.is_fallback => PublishReason::Substitute,
                    Some(Verdict::Inconclusive) | None if mode == Some(TrialMode::Enforce) => {
                        PublishReason::Inconclusive
                    }
                    _ => PublishReason::Wanted,
                }
            }
            _ => PublishReason::Substitute,
        };
        let refused = || saved_state.refused.iter();
        ReplaceRule {
            denied: self.denied.clone(),
            untrusted: refused().filter(|it| it.is_untrusted).filter_map(|it| it.id).collect(),
            known: (saved_state.versions.iter().map(Version::id))
                .chain(refused().filter_map(|release| release.id))
                .chain(saved_state.accepted.map(|accepted| accepted.id))
                .collect(),
            reason,
        }
    }

    /// A denied version gets no grace period here, since no proxy needs a pull to keep running.
    pub(crate) fn gate_offer(&self) -> GateOffer {
        let module = |version: &Version| GateModule::new(version.module, version.size);
        let is_allowed = |it: &&Version| it.path.is_some() && it.denial(&self.denied).is_none();
        // A pull cannot take a share of requests, so it gets the baseline until the canary ends.
        let baseline = self.canary().map(|(_, baseline, _)| baseline).filter(is_allowed);
        GateOffer {
            current: baseline.or(self.good_version()).map(module),
            saved: self.saved_state.versions.iter().filter(is_allowed).map(module).collect(),
        }
    }
}
