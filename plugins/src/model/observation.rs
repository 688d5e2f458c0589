//! What Envoy's reports say about one plugin. These are counts, with nothing of any request in them.

use std::{fmt, ops::AddAssign, str::FromStr, time::Duration};

use larder_cache::DigestPrefix;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// One finding from Envoy's access logs or statistics.
#[derive(Debug, Clone, PartialEq)]
pub enum Observation {
    /// A sample of the requests that one version handled.
    Sampled(VersionTag, Counts),
    /// A request passed a canary's filter without the random value that decides its version.
    Unsplit,
    /// Requests failed because this version had crashed.
    Failed(VersionTag),
    /// Requests failed because the plugin had crashed, and the last of them began at this time. Envoy
    /// names no version unless the filter has a [`Routing`](super::Routing).
    FailedUntagged(Instant),
    /// Envoy started so many new VMs in the place of crashed ones.
    Restarted(u64),
    /// Requests skipped a plugin that fails open, because it had crashed.
    Skipped(VersionTag),
}

/// What has stopped making progress in Envoy. Nothing in its reports says which plugin is the cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hang {
    /// A worker, until the watchdog ended Envoy.
    Worker,
    /// Requests that a filter had paused, until their clients or Envoy gave up.
    Requests,
}

/// Names a version inside a filter, so that the access log can say which version a request got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VersionTag {
    /// The start of the version's id.
    pub id: DigestPrefix,
    /// The canary's share when the filter was made, or 100 if there was no canary. Requests from
    /// different steps must not be compared with each other.
    pub percent: u8,
    /// The filter's [`Routing::reloads`](super::Routing::reloads).
    pub reloads: u32,
}

impl fmt::Display for VersionTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.id.hex(), self.percent, self.reloads)
    }
}

impl FromStr for VersionTag {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut parts = text.split('/');
        let [id, percent, reloads] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        Ok(Self {
            id: id.parse().map_err(drop)?,
            percent: percent.parse().map_err(drop)?,
            reloads: reloads.parse().map_err(drop)?,
        })
    }
}

/// What a version did with some requests. Scripts depend on these names.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    /// How many requests there were. The fields below count some of them.
    pub requests: u64,
    /// The plugin answered in the place of the upstream, but not with 429.
    pub refused: u64,
    /// The plugin answered 429.
    pub limited: u64,
    /// The plugin let the request through, and the answer was a 5xx.
    pub errors: u64,
    /// The plugin crashed. Requests that failed together count as one.
    pub crashes: u64,
    /// How many spent longer in Envoy than each of [`Self::DELAYS`], not counting the upstream.
    pub slower_than: [u64; Counts::DELAYS.len()],
}

impl Counts {
    /// Each is twice the one before it.
    pub const DELAYS: [Duration; 7] = [
        Duration::from_millis(50),
        Duration::from_millis(100),
        Duration::from_millis(200),
        Duration::from_millis(400),
        Duration::from_millis(800),
        Duration::from_millis(1600),
        Duration::from_millis(3200),
    ];

    /// The counts that are shown side by side, with a word for each.
    pub fn columns(&self) -> [(&'static str, u64); 6] {
        [
            ("requests", self.requests),
            ("refused", self.refused),
            ("limited", self.limited),
            ("errors", self.errors),
            ("crashes", self.crashes),
            ("slow", self.slower_than[1]),
        ]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.refused += more.refused;
        self.limited += more.limited;
        self.errors += more.errors;
        self.crashes += more.crashes;
        self.slower_than.iter_mut().zip(more.slower_than).for_each(|(count, more)| *count += more);
    }
}
