//! Whether what is published may replace the version that an Envoy runs.
//!
//! A sidecar that has lost its cache or its state knows less than the Envoy beside it. That Envoy
//! keeps its version unless the sidecar has a better one, or the version must stop.

use std::{collections::BTreeSet, sync::Arc};

use larder_cache::{Digest, DigestPrefix};

use crate::model::VersionLabel;

/// What the sidecar knows when it decides whether to replace an Envoy's running version.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ReplaceRule {
    pub(crate) denied: Arc<[DigestPrefix]>,
    /// The ids of versions that a signature rule has taken out.
    pub(crate) untrusted: Vec<Digest>,
    /// The ids of all versions that the sidecar has a record of.
    pub(crate) known: BTreeSet<Digest>,
    pub(crate) reason: PublishReason,
}

/// Why the sidecar publishes what it does.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PublishReason {
    /// Nothing better is available. This is the stand-in, a fallback, or an older version while the
    /// module of a newer one is missing.
    #[default]
    Substitute,
    /// This is the wanted version, but it would have been held back if a version that passes its
    /// trial were running.
    Inconclusive,
    Wanted,
    /// The operator has asked for this very version.
    Chosen,
    /// The operator has turned the plugin off.
    Disabled,
}

impl ReplaceRule {
    /// Whether an Envoy should keep the version `running`. `offered` is `None` for the stand-in.
    pub(crate) fn must_not_replace(
        &self,
        offered: Option<&VersionLabel>,
        running: &VersionLabel,
    ) -> bool {
        let has_id = |id: &Digest| running.id.matches(id);
        let must_stop = self.reason == PublishReason::Disabled
            || self.denied.iter().any(|prefix| running.is_named_by(prefix))
            || self.untrusted.iter().any(has_id);
        let Some(offered) = offered.filter(|_| !must_stop) else { return !must_stop };
        let was_rolled_back = running.rolled_back_from.is_some_and(|it| offered.is_named_by(&it));
        match self.reason {
            _ if offered.is_same_version(running) => false,
            PublishReason::Substitute => !(offered.is_fallback && running.is_fallback),
            PublishReason::Chosen | PublishReason::Disabled => false,
            _ if self.known.iter().any(has_id) => false,
            PublishReason::Inconclusive => was_rolled_back || running.has_passed,
            PublishReason::Wanted => was_rolled_back,
        }
    }
}
