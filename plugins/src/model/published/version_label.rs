//! How a version is named in the xDS version string.

use std::{fmt, str::FromStr};

use larder_cache::{Digest, DigestPrefix};

/// Names a version in the xDS version string, which Envoy repeats when it connects again. That way
/// even a sidecar that has lost its state knows what Envoy runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct VersionLabel {
    pub(crate) module: Digest,
    pub(crate) id: DigestPrefix,
    pub(crate) manifest: Option<DigestPrefix>,
    pub(crate) index: Option<DigestPrefix>,
    /// The module, or the id of the version, that the operator has rolled back.
    pub(crate) rolled_back_from: Option<DigestPrefix>,
    pub(crate) is_fallback: bool,
    pub(crate) has_passed: bool,
}

impl VersionLabel {
    /// Compares by id alone, because one version may have come from several images.
    pub fn is_same_version(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// Whether the prefix matches the digest of the module, the manifest or the index, or the id.
    pub(super) fn is_named_by(&self, prefix: &DigestPrefix) -> bool {
        let prefixes = [self.manifest, self.index, Some(self.id)];
        prefix.matches(&self.module) || prefixes.contains(&Some(prefix.shortest()))
    }
}

impl fmt::Display for VersionLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.module.hex())?;
        for prefix in [Some(self.id), self.manifest, self.index, self.rolled_back_from] {
            write!(f, ".{}", prefix.as_ref().map_or("", DigestPrefix::hex))?;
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
