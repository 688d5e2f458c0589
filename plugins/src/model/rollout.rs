//! A rollout is the time from a new version's publication until it is trusted. It may begin with a
//! canary, and ends with the watch. Throughout, the *baseline* is the version to go back to.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use larder_cache::Digest;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Counts;
use crate::text::short_digest;

/// The key `rollout`. The default has no rollout at all.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RolloutSpec {
    /// For how long a crash rolls back a version that has all traffic.
    pub watch: Duration,
    /// The shares of traffic that a new version gets before it gets all.
    pub steps: Vec<Step>,
}

impl RolloutSpec {
    /// The default of `watch` in the configuration file.
    pub const WATCH: Duration = Duration::from_secs(600);
}

/// One step of a canary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Step {
    /// The new version's share of requests, from 1 to 99.
    pub percent: u8,
    /// How long it keeps that share.
    pub duration: Duration,
}

/// The rollout that is under way. It is saved, so fields are only ever added.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Rollout {
    /// The ids of the new version and of the baseline.
    pub(crate) version: Digest,
    pub(crate) baseline: Digest,
    pub(crate) phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Phase {
    /// `step` counts from 0.
    Canary { step: usize, percent: u8 },
    /// `since` is when an Envoy first gave the version all traffic.
    Watch { since: Option<SystemTime> },
}

/// The time in which an Envoy has run a version that was being rolled out.
#[derive(Clone, Copy)]
pub(crate) struct Period {
    pub(crate) since: Instant,
    /// `None` while the rollout goes on.
    pub(crate) until: Option<Instant>,
}

impl Period {
    pub(crate) fn includes(&self, time: Instant) -> bool {
        self.since <= time && self.until.is_none_or(|until| time <= until)
    }
}

/// Why the sidecar has rolled a version back by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Harm {
    /// It crashed.
    Crash,
    /// A worker of Envoy or some requests hung while it ran.
    Hang,
    /// As a canary, it did worse than the baseline.
    Canary,
}

impl Harm {
    /// Every cause.
    pub const ALL: [Self; 3] = [Self::Crash, Self::Hang, Self::Canary];

    /// The word for the audit log and for metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Crash => "crash",
            Self::Hang => "hang",
            Self::Canary => "canary",
        }
    }
}

/// What users see of a rollout. Scripts depend on these names.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStatus {
    /// The digest of the baseline's module, in bare hex.
    pub baseline: String,
    /// When the step or the watch ends. It is `None` until an Envoy has begun it.
    pub until: Option<String>,
    /// `None` during the watch.
    pub canary: Option<CanaryStatus>,
}

impl fmt::Display for RolloutStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let baseline = short_digest(&self.baseline);
        match &self.canary {
            Some(CanaryStatus { percent, step, steps, .. }) => {
                write!(
                    f,
                    "a canary with {percent}% of requests beside {baseline}, step {step} of {steps}"
                )
            }
            None => write!(f, "watched, with {baseline} to go back to"),
        }?;
        match &self.until {
            Some(until) => write!(f, ", until {until}"),
            None => f.write_str(", from when an Envoy runs it"),
        }
    }
}

/// The current step of a canary.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CanaryStatus {
    /// The new version's share of requests.
    pub percent: u8,
    /// The number of this step, from 1.
    pub step: usize,
    /// How many steps there are.
    pub steps: usize,
    /// What the new version did with the sampled requests of this step.
    pub counts: Counts,
    /// What the baseline did with them.
    pub baseline_counts: Counts,
}
