//! Lists a plugin's releases for `larder history`.

use larder_cache::Digest;

use super::Machine;
use crate::model::{Release, ReleaseState, SavedState, Version, tag_of};

/// The saved versions, and then the refused releases, each newest first.
pub(crate) fn releases(machine: &Machine) -> Vec<Release> {
    let (saved_state, held) = (machine.saved_state(), machine.held_back().ok().map(Version::id));
    let published = saved_state.versions.iter().position(Version::is_publishable);
    let saved = saved_state.versions.iter().enumerate().map(|(position, version)| Release {
        state: match version.record.is_rolled_back {
            _ if Some(position) == published => ReleaseState::Published,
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
    let refused = saved_state.refused.iter().map(|release| Release {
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
    saved.chain(refused).chain(other_rejections(saved_state)).collect()
}

/// The rejections whose versions are no longer saved, and are no longer among the refused releases.
fn other_rejections(saved_state: &SavedState) -> impl Iterator<Item = Release> {
    let is_listed = |id: Digest| {
        saved_state.position_of(id).is_some()
            || saved_state.refused.iter().any(|it| it.id == Some(id))
    };
    saved_state.rejections.iter().filter(move |it| !is_listed(it.id)).map(|rejection| Release {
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
