//! What `larder history` shows of a plugin. Scripts depend on these names.

use larder_cache::Digest;
use larder_preflight::Verdict;
use serde::{Deserialize, Serialize};

use super::{machine::Machine, memory::Memory, status::tag_of, version::Version};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Release {
    pub(crate) state: ReleaseState,
    /// The module's digest in bare hex, or the image's if no module came of it.
    pub(crate) sha256: Option<String>,
    pub(crate) config_hash: Option<String>,
    pub(crate) url: Option<String>,
    pub(crate) tag: Option<String>,
    pub(crate) verdict: Option<Verdict>,
    pub(crate) published_at: Option<String>,
    /// When it stopped being published, or was refused.
    pub(crate) ended_at: Option<String>,
    pub(crate) reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReleaseState {
    Published,
    Saved,
    RolledBack,
    /// `promote` would publish it.
    Held,
    Refused,
}

impl ReleaseState {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Published => "published",
            Self::Saved => "saved",
            Self::RolledBack => "rolled back",
            Self::Held => "held",
            Self::Refused => "refused",
        }
    }
}

/// The saved versions, and then the refused releases, each newest first.
pub(super) fn releases(machine: &Machine) -> Vec<Release> {
    let (memory, held) = (machine.memory(), machine.held().ok().map(Version::id));
    let published = memory.versions.iter().position(Version::is_publishable);
    let saved = memory.versions.iter().enumerate().map(|(place, version)| Release {
        state: match version.record.is_rolled_back {
            _ if Some(place) == published => ReleaseState::Published,
            true => ReleaseState::RolledBack,
            false => ReleaseState::Saved,
        },
        sha256: Some(version.module.hex()),
        config_hash: Some(version.settings.hash().hex()),
        url: Some(version.url.clone()),
        tag: tag_of(&version.url),
        verdict: version.verdict,
        published_at: version.record.published_at.clone(),
        ended_at: version.record.ended_at.clone(),
        reason: version.record.end_reason.clone(),
    });
    let refused = memory.refused.iter().map(|release| Release {
        state: if held.is_some() && release.id == held {
            ReleaseState::Held
        } else {
            ReleaseState::Refused
        },
        sha256: release.digest.as_ref().map(Digest::hex),
        config_hash: Some(release.config_hash.hex()),
        url: Some(release.url.clone()),
        tag: tag_of(&release.url),
        verdict: release.verdict,
        published_at: release.published_at.clone(),
        ended_at: Some(release.refused_at.clone()),
        reason: Some(release.reason.clone()),
    });
    saved.chain(refused).chain(other_rejections(memory)).collect()
}

/// A version stays out even when all else about it has been forgotten.
fn other_rejections(memory: &Memory) -> impl Iterator<Item = Release> {
    let is_listed = |id: Digest| {
        memory.place_of(id).is_some() || memory.refused.iter().any(|it| it.id == Some(id))
    };
    memory.rejections.iter().filter(move |it| !is_listed(it.id)).map(|rejection| Release {
        state: if rejection.is_rollback { ReleaseState::RolledBack } else { ReleaseState::Refused },
        sha256: rejection.module.as_ref().map(Digest::hex),
        config_hash: None,
        url: None,
        tag: None,
        verdict: None,
        published_at: None,
        ended_at: None,
        reason: Some(rejection.failure.detail.clone()),
    })
}
