//! A connected Envoy, and what it runs.

use std::{fmt, sync::Arc};

use larder_preflight::{EnvoyVersion, Verdict};
use serde::{Deserialize, Serialize};

use crate::model::VersionLabel;
use crate::text::short_digest;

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
    /// Whether Envoy takes a filter's [`Routing`](crate::Routing). If not, it gets the filter alone.
    pub(crate) takes_routing: bool,
    /// Whether an Envoy with this node id sends its statistics to the sidecar.
    pub(crate) sends_reports: bool,
}

/// An Envoy that is subscribed to the plugin.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(missing_docs, reason = "openapi.yaml describes the fields")]
pub struct ProxyStatus {
    pub node: String,
    pub envoy_version: Option<String>,
    pub runs: ProxyRuns,
    /// It is `None` for a plugin that the sidecar does not watch.
    #[serde(default)]
    pub reports: Option<bool>,
    /// This and the next three describe the version that this Envoy runs. The URL, the tag and the
    /// verdict are known only while that version is saved.
    pub sha256: Option<String>,
    pub url: Option<String>,
    pub tag: Option<String>,
    pub verdict: Option<Verdict>,
}

/// What an Envoy runs, compared with what is published.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProxyRuns {
    /// The published version.
    Published,
    /// Only the baseline, because this Envoy cannot take a canary.
    Baseline,
    /// A filter that lets every request pass, because the plugin is turned off.
    Disabled,
    /// Another version, because Envoy has not yet accepted the published one.
    Outdated,
    /// A version that the sidecar has lost. Envoy keeps it, because the sidecar has nothing better
    /// to offer.
    Kept,
    /// The stand-in.
    StandIn,
    /// Envoy has accepted nothing yet.
    Nothing,
}

impl fmt::Display for ProxyStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = self.envoy_version.as_ref().map(|it| format!("{it} ")).unwrap_or_default();
        write!(f, "Envoy {version}with node id {:?} ", self.node)?;
        let module = short_digest(self.sha256.as_deref().unwrap_or_default());
        match self.runs {
            ProxyRuns::Published => write!(f, "runs {module}"),
            ProxyRuns::Baseline => write!(f, "runs only {module} until the canary ends"),
            ProxyRuns::Disabled => f.write_str("lets every request pass"),
            ProxyRuns::Outdated => write!(f, "has not taken this yet, and still runs {module}"),
            ProxyRuns::Kept => write!(f, "keeps running {module}"),
            ProxyRuns::StandIn => f.write_str("runs the stand-in"),
            ProxyRuns::Nothing => f.write_str("has not taken anything yet"),
        }?;
        match self.reports {
            Some(false) => f.write_str(", and sends no reports, so a crash would go unnoticed"),
            _ => Ok(()),
        }
    }
}
