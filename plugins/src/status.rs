//! What users see of a plugin. Scripts depend on these names, and they never hold its settings.

use std::{fmt, sync::Arc};

use larder_cache::Digest;
use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

use super::{FailStrategy, FilterKind, Release};
use crate::words::{short, signed_by};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) state: State,
    /// These four are modules' digests, in bare hex.
    pub(crate) sha256: Option<String>,
    pub(crate) previous: Option<String>,
    pub(crate) accepted: Option<String>,
    #[serde(default)]
    pub(crate) held: Option<String>,
    pub(crate) error: Option<String>,
    pub(crate) code: Option<String>,
    pub(crate) warning: Option<String>,
    /// Where what Envoy does differs from what the state suggests.
    #[serde(default)]
    pub(crate) notice: Option<String>,
    #[serde(default)]
    pub(crate) proxies: Vec<ProxyStatus>,
    #[serde(rename = "type")]
    pub(crate) kind: FilterKind,
    pub(crate) fail_strategy: FailStrategy,
    /// Spelt as in Envoy's configuration.
    #[serde(default, rename = "vm_id")]
    pub(crate) vm_id: Option<String>,
    pub(crate) fallback: bool,
    /// Whether a control plane names it.
    #[serde(default)]
    pub(crate) relayed: bool,
    /// Whether it has left the file, and is only served to proxies that still use it.
    #[serde(default)]
    pub(crate) removed: bool,
    #[serde(default)]
    pub(crate) published_url: Option<String>,
    #[serde(default)]
    pub(crate) tag: Option<String>,
    pub(crate) verdict: Option<Verdict>,
    #[serde(default)]
    pub(crate) trial_reason: Option<String>,
    #[serde(default)]
    pub(crate) signed_by: Vec<String>,
    pub(crate) outcome: Option<String>,
    pub(crate) size: Option<u64>,
    pub(crate) path: Option<String>,
    pub(crate) href: Option<String>,
    pub(crate) manifest_digest: Option<Digest>,
    pub(crate) index_digest: Option<Digest>,
    pub(crate) last_check: Option<String>,
    pub(crate) next_attempt: Option<String>,
    /// Newest first.
    pub(crate) history: Vec<Happening>,
    /// Why the configuration file was not reloaded.
    pub(crate) config_error: Option<String>,
    #[serde(skip)]
    pub(crate) releases: Arc<[Release]>,
    #[serde(skip)]
    pub(crate) secret: Option<String>,
    #[serde(skip)]
    pub(crate) is_declared: bool,
    #[serde(skip)]
    pub(crate) has_tried_all: bool,
    /// Whether Envoy has refused the wanted version.
    #[serde(skip)]
    pub(crate) is_rejected: bool,
    /// Whether the source offers a release that may not run.
    #[serde(skip)]
    pub(crate) is_refused: bool,
    /// Whether an Envoy has run it since the sidecar started.
    #[serde(skip)]
    pub(crate) has_served: bool,
}

impl Status {
    /// A removed plugin is listed with the others while an Envoy is known to use it.
    pub(super) fn is_listed(&self) -> bool {
        !self.removed || !self.proxies.is_empty()
    }

    /// Whether an Envoy keeps its own version in place of the published one.
    pub(super) fn is_kept_out(&self) -> bool {
        self.proxies.iter().any(|proxy| proxy.runs == ProxyRuns::Kept)
    }

    /// Whether an Envoy has yet to answer what it is offered.
    pub(super) fn awaits_envoy(&self) -> bool {
        self.proxies.iter().any(|proxy| match proxy.runs {
            ProxyRuns::Published | ProxyRuns::Kept => false,
            ProxyRuns::StandIn => self.sha256.is_some(),
            ProxyRuns::Outdated | ProxyRuns::Nothing => true,
        })
    }

    /// What is wrong or unusual, most important first.
    pub(crate) fn remarks(&self) -> impl Iterator<Item = &str> {
        self.reason().into_iter().chain(self.notice.as_deref())
    }

    /// What is published, and what each Envoy runs.
    pub(crate) fn details(&self) -> Vec<String> {
        let published = self.published_url.as_ref().map(|url| {
            let trial = self.verdict.map_or("no trial".into(), |it| format!("trial: {it}"));
            let reason = self.trial_reason.as_ref().map(|reason| format!(" at {reason}"));
            format!("from {url}, {trial}{}", reason.unwrap_or_default())
        });
        let proxies = self.proxies.iter().map(ProxyStatus::to_string);
        published.into_iter().chain(signed_by(&self.signed_by)).chain(proxies).collect()
    }

    pub(crate) fn blocks_traffic(&self) -> bool {
        self.state == State::Failed && self.fail_strategy != FailStrategy::Open
    }

    pub(crate) fn reason(&self) -> Option<&str> {
        self.error.as_deref().or(self.warning.as_deref())
    }
}

/// An Envoy that is subscribed to the plugin.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ProxyStatus {
    pub(crate) node: String,
    pub(crate) envoy_version: Option<String>,
    pub(crate) runs: ProxyRuns,
    /// These are about the version that it runs. The last three are known while that is saved.
    pub(crate) sha256: Option<String>,
    pub(crate) url: Option<String>,
    pub(crate) tag: Option<String>,
    pub(crate) verdict: Option<Verdict>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ProxyRuns {
    Published,
    /// Another version, until it has taken the published one.
    Outdated,
    /// A version that the sidecar has lost, and does not replace by something worse.
    Kept,
    StandIn,
    Nothing,
}

impl fmt::Display for ProxyStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let release = self.envoy_version.as_ref().map(|it| format!("{it} ")).unwrap_or_default();
        write!(f, "Envoy {release}with node id {:?} ", self.node)?;
        let module = short(self.sha256.as_deref().unwrap_or_default());
        match self.runs {
            ProxyRuns::Published => write!(f, "runs {module}"),
            ProxyRuns::Outdated => write!(f, "has not taken this yet, and still runs {module}"),
            ProxyRuns::Kept => write!(f, "keeps running {module}"),
            ProxyRuns::StandIn => f.write_str("runs the stand-in"),
            ProxyRuns::Nothing => f.write_str("has not taken anything yet"),
        }
    }
}

/// The tag in a normalised `oci://` URL.
pub(super) fn tag_of(url: &str) -> Option<String> {
    let (_, name) = url.strip_prefix("oci://")?.rsplit_once('/')?;
    Some(name.split('@').next()?.split_once(':')?.1.to_owned())
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Happening {
    pub(crate) at: String,
    pub(crate) what: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Pending,
    Ready,
    Degraded,
    Failed,
}

impl State {
    pub(crate) const ALL: [Self; 4] = [Self::Pending, Self::Ready, Self::Degraded, Self::Failed];
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pending => "pending",
            Self::Ready => "ready",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
        })
    }
}

/// The answer of `/v1/status`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Overview {
    pub(crate) ready: bool,
    pub(crate) config_error: Option<String>,
    /// Keys that have changed in the file, and take effect at the next start.
    pub(crate) restart_needed: Vec<String>,
    pub(crate) plugins: Vec<Status>,
    /// No longer declared, but still served.
    pub(crate) removed: Vec<Status>,
    /// Names that an Envoy has subscribed to, and that no plugin has.
    #[serde(default)]
    pub(crate) undeclared: Vec<String>,
    pub(crate) upstream: Option<UpstreamStatus>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UpstreamStatus {
    pub(crate) url: String,
    pub(crate) streams: usize,
    /// Why the last stream failed, until the control plane answers again.
    pub(crate) error: Option<String>,
}

impl fmt::Display for UpstreamStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "relaying {} to {}", crate::words::count(self.streams, "stream"), self.url)?;
        self.error.iter().try_for_each(|error| write!(f, "; the last one failed: {error}"))
    }
}

impl Overview {
    /// Every plugin that is served, once.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Status> {
        self.plugins.iter().chain(self.removed.iter().filter(|status| !status.is_listed()))
    }

    pub(crate) fn undeclared_in_words(&self) -> Option<String> {
        let names = crate::words::listed(&self.undeclared)?;
        Some(format!("Envoy asks for plugins that are not declared: {names}"))
    }
}
