//! A connected Envoy, and what it runs.

use std::sync::Arc;

use larder_preflight::EnvoyVersion;

use super::VersionLabel;

/// How an Envoy introduces itself on a stream.
#[derive(Clone, Default, PartialEq)]
pub struct Node {
    /// The node id.
    pub id: String,
    /// The major, minor and patch version, if Envoy sends them.
    pub version: Option<[u32; 3]>,
}

impl Node {
    pub(crate) fn envoy_version(&self) -> Option<EnvoyVersion> {
        self.version.map(|[major, minor, _]| EnvoyVersion::new(major, minor))
    }

    pub(crate) fn version_text(&self) -> Option<String> {
        self.version.map(|[major, minor, patch]| format!("{major}.{minor}.{patch}"))
    }
}

/// What an Envoy has under a plugin's name.
#[derive(Clone, Copy, Default, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every one is a version")]
pub enum Loaded {
    /// Envoy has not reported any filter from this sidecar.
    #[default]
    Nothing,
    /// The stand-in, which denies or passes all traffic while no version can run.
    StandIn,
    /// A version of the plugin.
    Version(VersionLabel),
}

impl Loaded {
    /// The version, if one is loaded.
    pub fn label(&self) -> Option<&VersionLabel> {
        match self {
            Self::Version(label) => Some(label),
            Self::Nothing | Self::StandIn => None,
        }
    }
}

/// An Envoy that has subscribed to a plugin.
#[derive(Clone, PartialEq)]
pub(crate) struct Proxy {
    pub(crate) node: Arc<Node>,
    pub(crate) loaded: Loaded,
}
