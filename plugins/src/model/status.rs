//! What users see of a plugin. Scripts depend on these names. A status never holds the plugin's
//! settings.

use std::{fmt, sync::Arc};

use larder_cache::Digest;
use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

use super::{
    CanaryStatus, FailStrategy, FilterKind, GateOffer, Harm, Period, ProxyRuns, ProxyStatus,
    Release, RolloutStatus,
};
use crate::text::signed_by;

/// One plugin's state and versions.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(missing_docs, reason = "openapi.yaml describes the fields")]
pub struct Status {
    pub name: String,
    pub url: String,
    #[serde(default)]
    pub semver: Option<String>,
    pub state: State,
    /// This and the next three are modules' digests, in bare hex.
    pub sha256: Option<String>,
    pub previous: Option<String>,
    pub accepted: Option<String>,
    #[serde(default)]
    pub held: Option<String>,
    pub error: Option<String>,
    pub code: Option<String>,
    pub warning: Option<String>,
    /// Where what Envoy does differs from what the state suggests.
    #[serde(default)]
    pub notice: Option<String>,
    #[serde(default)]
    pub proxies: Vec<ProxyStatus>,
    #[serde(default)]
    pub progress: Progress,
    #[serde(default)]
    pub rollout: Option<RolloutStatus>,
    #[serde(default)]
    pub automatic_rollback: Option<Harm>,
    /// How many crashes Envoy has reported since the sidecar started.
    #[serde(default)]
    pub crashes: u64,
    #[serde(default)]
    pub disabled: bool,
    #[serde(rename = "type")]
    pub kind: FilterKind,
    pub fail_strategy: FailStrategy,
    /// Spelt as in Envoy's configuration.
    #[serde(default, rename = "vm_id")]
    pub vm_id: Option<String>,
    pub fallback: bool,
    /// Whether a control plane names the plugin.
    #[serde(default)]
    pub relayed: bool,
    /// Whether the plugin has left the configuration file, and is served only to proxies that still
    /// use it.
    #[serde(default)]
    pub removed: bool,
    #[serde(default)]
    pub published_url: Option<String>,
    #[serde(default)]
    pub tag: Option<String>,
    pub verdict: Option<Verdict>,
    #[serde(default)]
    pub trial_reason: Option<String>,
    #[serde(default)]
    pub signed_by: Vec<String>,
    pub outcome: Option<String>,
    pub size: Option<u64>,
    pub path: Option<String>,
    pub href: Option<String>,
    pub manifest_digest: Option<Digest>,
    pub index_digest: Option<Digest>,
    #[serde(default)]
    pub gate_digest: Option<Digest>,
    pub last_check: Option<String>,
    pub next_attempt: Option<String>,
    /// Newest first.
    pub history: Vec<HistoryEntry>,
    /// Why the configuration file was not reloaded.
    pub config_error: Option<String>,
    #[serde(skip)]
    pub releases: Arc<[Release]>,
    #[serde(skip)]
    pub(crate) gate_offer: Arc<GateOffer>,
    #[serde(skip)]
    pub(crate) secret: Option<String>,
    #[serde(skip)]
    pub is_declared: bool,
    /// Whether the first attempts at the present declaration have ended.
    #[serde(skip)]
    pub has_tried_all: bool,
    /// Whether Envoy has refused the wanted version.
    #[serde(skip)]
    pub(crate) is_nacked: bool,
    /// Whether the source offers a release that may not run.
    #[serde(skip)]
    pub is_refused: bool,
    /// Whether an Envoy has run the plugin since the sidecar started.
    #[serde(skip)]
    pub(crate) has_served: bool,
    /// A hang that began in this time could roll the published version back.
    #[serde(skip)]
    pub(crate) rollout_period: Option<Period>,
}

impl Status {
    /// The current step of the canary, if there is one.
    pub fn canary(&self) -> Option<&CanaryStatus> {
        self.rollout.as_ref()?.canary.as_ref()
    }

    /// A removed plugin is listed with the others while an Envoy is known to use it.
    pub fn is_listed(&self) -> bool {
        !self.removed || !self.proxies.is_empty()
    }

    /// Whether an Envoy keeps its own version in place of the published one.
    pub(crate) fn envoy_keeps_own_version(&self) -> bool {
        self.proxies.iter().any(|proxy| proxy.runs == ProxyRuns::Kept)
    }

    /// Whether an Envoy has yet to answer what it is offered.
    pub(crate) fn awaits_envoy(&self) -> bool {
        self.proxies.iter().any(|proxy| match proxy.runs {
            ProxyRuns::Published | ProxyRuns::Baseline | ProxyRuns::Kept | ProxyRuns::Disabled => {
                false
            }
            ProxyRuns::StandIn => self.sha256.is_some(),
            ProxyRuns::Outdated | ProxyRuns::Nothing => true,
        })
    }

    /// What is wrong or unusual, most important first.
    pub fn remarks(&self) -> impl Iterator<Item = &str> {
        self.reason().into_iter().chain(self.notice.as_deref())
    }

    /// What is published, and what each Envoy runs.
    pub fn details(&self) -> Vec<String> {
        let published = self.published_url.as_ref().map(|url| {
            let trial = self.verdict.map_or("no trial".into(), |it| format!("trial: {it}"));
            let joiner = if self.verdict == Some(Verdict::Pass) { ", but" } else { " at" };
            let reason = self.trial_reason.as_ref().map(|reason| format!("{joiner} {reason}"));
            format!("from {url}, {trial}{}", reason.unwrap_or_default())
        });
        let proxies = self.proxies.iter().map(ProxyStatus::to_string);
        let rollout = self.rollout.as_ref().map(RolloutStatus::to_string);
        let gate = self.gate_digest.map(|digest| format!("the gate serves the image {digest}"));
        let about_version = [published, signed_by(&self.signed_by), rollout, gate];
        about_version.into_iter().flatten().chain(proxies).collect()
    }

    /// Whether the stand-in refuses all traffic.
    pub fn blocks_traffic(&self) -> bool {
        self.state == State::Failed && self.fail_strategy != FailStrategy::Open && !self.disabled
    }

    /// Whether the plugin can take traffic, even if only by failing open.
    pub(crate) fn is_usable(&self) -> bool {
        self.disabled || self.state != State::Pending && !self.blocks_traffic()
    }

    /// The error, or else the warning.
    pub fn reason(&self) -> Option<&str> {
        self.error.as_deref().or(self.warning.as_deref())
    }
}

/// Whether Envoy has come to run what the declaration asks for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// Every Envoy gives all of the plugin's requests to the wanted version.
    Complete,
    /// That may yet come about by itself.
    #[default]
    UnderWay,
    /// The wanted version is refused, held back or rolled back, or runs only under a warning.
    Stopped,
}

/// The tag in a normalised `oci://` URL.
pub(crate) fn tag_of(url: &str) -> Option<String> {
    let (_, name) = url.strip_prefix("oci://")?.rsplit_once('/')?;
    Some(name.split('@').next()?.split_once(':')?.1.to_owned())
}

/// A recent event in the life of a plugin.
#[derive(Clone, Serialize, Deserialize)]
#[expect(missing_docs, reason = "openapi.yaml describes the fields")]
pub struct HistoryEntry {
    pub at: String,
    pub what: String,
}

/// Whether a plugin runs what it should.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The first attempt is under way, and nothing is published yet.
    Pending,
    /// The wanted version is published.
    Ready,
    /// A version is published, but it is not the wanted one, or something is wrong with it.
    Degraded,
    /// No version can run, so the stand-in is published.
    Failed,
}

impl State {
    /// Every state.
    pub const ALL: [Self; 4] = [Self::Pending, Self::Ready, Self::Degraded, Self::Failed];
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
