//! What users see of a plugin. Scripts depend on these names, and they never hold its settings.

use std::fmt;

use larder_cache::Digest;
use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

use super::{FailStrategy, FilterKind};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) state: State,
    /// These three are modules' digests, in bare hex.
    pub(crate) sha256: Option<String>,
    pub(crate) previous: Option<String>,
    pub(crate) accepted: Option<String>,
    pub(crate) error: Option<String>,
    pub(crate) code: Option<String>,
    pub(crate) warning: Option<String>,
    #[serde(rename = "type")]
    pub(crate) kind: FilterKind,
    pub(crate) fail_strategy: FailStrategy,
    pub(crate) fallback: bool,
    /// Whether a control plane names it.
    #[serde(default)]
    pub(crate) relayed: bool,
    pub(crate) verdict: Option<Verdict>,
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
    pub(crate) secret: Option<String>,
    #[serde(skip)]
    pub(crate) is_declared: bool,
    #[serde(skip)]
    pub(crate) has_tried_all: bool,
    /// Whether Envoy has refused the wanted version.
    #[serde(skip)]
    pub(crate) is_rejected: bool,
}

impl Status {
    pub(super) fn is_wanted(&self) -> bool {
        self.is_declared || self.relayed
    }

    pub(crate) fn blocks_traffic(&self) -> bool {
        self.state == State::Failed && self.fail_strategy != FailStrategy::Open
    }

    pub(crate) fn reason(&self) -> Option<&str> {
        self.error.as_deref().or(self.warning.as_deref())
    }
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
    pub(crate) fn removed_in_words(&self) -> Option<String> {
        let describe = |status: &Status| match status.sha256 {
            Some(_) => status.name.clone(),
            None => format!("{} (as its stand-in)", status.name),
        };
        crate::words::listed(&self.removed.iter().map(describe).collect::<Vec<_>>())
    }
}
