//! Whether what is published may replace the version that an Envoy runs.
//!
//! A sidecar that has lost its cache or its state knows less than the Envoy beside it. That Envoy
//! keeps its version unless the sidecar has a better one, or the version must stop.

use std::{collections::BTreeSet, fmt, str::FromStr, sync::Arc};

use larder_cache::{Digest, DigestPrefix};

#[derive(Clone, Default, PartialEq)]
pub(crate) struct ReplaceRule {
    pub(super) denied: Arc<[DigestPrefix]>,
    /// The ids of versions that a signature rule has taken out.
    pub(super) untrusted: Vec<Digest>,
    /// The ids of all versions that the sidecar has a record of.
    pub(super) known: BTreeSet<Digest>,
    pub(super) reason: PublishReason,
}

/// Why the sidecar publishes what it does.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum PublishReason {
    /// There is nothing better: it is the stand-in, a fallback, or an older version while a newer
    /// one's module is missing.
    #[default]
    Substitute,
    /// It is the wanted version, but would have been held back had one that passes been running.
    Inconclusive,
    Wanted,
    /// The operator has asked for this very version.
    Chosen,
}

impl ReplaceRule {
    /// `offered` is `None` for the stand-in.
    pub(crate) fn leaves_alone(
        &self,
        offered: Option<&VersionLabel>,
        running: &VersionLabel,
    ) -> bool {
        let has_id = |id: &Digest| running.id.matches(id);
        let must_stop = self.denied.iter().any(|digits| running.is_named_by(digits))
            || self.untrusted.iter().any(has_id);
        let Some(offered) = offered.filter(|_| !must_stop) else { return !must_stop };
        let was_rolled_back = running.rolled_back_from.is_some_and(|it| offered.is_named_by(&it));
        match self.reason {
            _ if offered.is_same_version(running) => false,
            PublishReason::Substitute => !(offered.is_fallback && running.is_fallback),
            PublishReason::Chosen => false,
            _ if self.known.iter().any(has_id) => false,
            PublishReason::Inconclusive => was_rolled_back || running.has_passed,
            PublishReason::Wanted => was_rolled_back,
        }
    }
}

/// Names a version in the xDS version string, which Envoy repeats when it connects again. That way
/// even a sidecar that has lost its state knows what Envoy runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct VersionLabel {
    pub(super) module: Digest,
    pub(super) id: DigestPrefix,
    pub(super) manifest: Option<DigestPrefix>,
    pub(super) index: Option<DigestPrefix>,
    /// The module, or the id of the version, that the operator has rolled back.
    pub(super) rolled_back_from: Option<DigestPrefix>,
    pub(super) is_fallback: bool,
    pub(super) has_passed: bool,
}

impl VersionLabel {
    /// One version may have come from several images.
    pub(crate) fn is_same_version(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// Whether those digits are of its module, its manifest, its index or its id.
    fn is_named_by(&self, digits: &DigestPrefix) -> bool {
        let short = [self.manifest, self.index, Some(self.id)];
        digits.matches(&self.module) || short.contains(&Some(digits.shortest()))
    }
}

impl fmt::Display for VersionLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.module.hex())?;
        for digits in [Some(self.id), self.manifest, self.index, self.rolled_back_from] {
            write!(f, ".{}", digits.as_ref().map_or("", DigestPrefix::hex))?;
        }
        let flags = [(self.is_fallback, 'f'), (self.has_passed, 'p')];
        write!(
            f,
            ".{}",
            flags.iter().filter(|(is, _)| *is).map(|(_, flag)| flag).collect::<String>()
        )
    }
}

impl FromStr for VersionLabel {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut parts = text.split('.');
        let [module, id, manifest, index, rolled_back_from, flags] =
            std::array::from_fn(|_| parts.next().unwrap_or_default());
        Ok(Self {
            module: module.parse().map_err(drop)?,
            id: id.parse().map_err(drop)?,
            manifest: manifest.parse().ok(),
            index: index.parse().ok(),
            rolled_back_from: rolled_back_from.parse().ok(),
            is_fallback: flags.contains('f'),
            has_passed: flags.contains('p'),
        })
    }
}
