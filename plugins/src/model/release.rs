//! What `larder history` shows of a plugin. Scripts depend on these names.

use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

/// A saved version, or a release that was refused.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(missing_docs, reason = "openapi.yaml describes the fields")]
pub struct Release {
    pub state: ReleaseState,
    /// The module's digest in bare hex, or the image's if no module came of it.
    pub sha256: Option<String>,
    pub config_hash: Option<String>,
    pub url: Option<String>,
    pub tag: Option<String>,
    pub verdict: Option<Verdict>,
    pub published_at: Option<String>,
    /// When it stopped being published, or was refused.
    pub ended_at: Option<String>,
    pub reason: Option<String>,
}

/// What has become of a release.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReleaseState {
    /// Envoy is offered this version.
    Published,
    /// A rollback could go to this version.
    Saved,
    /// The operator has rolled this version back.
    RolledBack,
    /// The release is held back, and `promote` would publish it.
    Held,
    /// A check or Envoy has refused the release.
    Refused,
}

impl ReleaseState {
    /// The state as a table shows it.
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Published => "published",
            Self::Saved => "saved",
            Self::RolledBack => "rolled back",
            Self::Held => "held",
            Self::Refused => "refused",
        }
    }
}
