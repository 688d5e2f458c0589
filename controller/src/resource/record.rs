//! The annotations in which the controller records what the gate serves. All replicas read them.
//!
//! Whoever may edit the resource may also forge them. So they say only what to pull, and that pull
//! uses the resource's own login and its namespace's own cache.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use larder_cache::{Digest, DigestPrefix};
use larder_plugins::text::timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Kind, annotations::text_of};

/// istiod pushes for a change of any annotation only if some key contains `istio.io`.
pub(super) const SERVED: &str = "wasm-larder/istio.io-release";
pub(super) const RELEASES: &str = "wasm-larder/releases";
pub(super) const SWITCHOVER: &str = "wasm-larder/switchover";
pub(crate) const SECOND_PULL: &str = "wasm-larder/second-pull-at";

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Record {
    /// The releases that have been served, newest first.
    releases: Vec<RecordedRelease>,
    /// The position of the one that is served now.
    served: usize,
    /// Whether both annotations are as the controller would write them.
    is_whole: bool,
    /// This is set while the Envoys of Envoy Gateway are being moved to the served release.
    pub(crate) switchover: Option<SwitchoverStep>,
    /// When the leader makes Istio or Higress pull the served release once more.
    pub(crate) second_pull_at: Option<SystemTime>,
}

/// The steps, in their order.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SwitchoverStep {
    /// The gate serves the release.
    Release,
    /// It serves a marked copy.
    Copy,
    /// It serves the release again, and Envoy drains the listeners of the earlier steps.
    Drain,
}

impl SwitchoverStep {
    pub(crate) fn annotations_for_next(self) -> Value {
        let next = match self {
            Self::Release => Some("copy"),
            Self::Copy => Some("drain"),
            Self::Drain => None,
        };
        json!({SWITCHOVER: next})
    }

    fn parse(text: &str) -> Self {
        match text {
            "copy" => Self::Copy,
            "drain" => Self::Drain,
            _ => Self::Release,
        }
    }
}

/// Later versions of the controller read this, so fields are only ever added.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RecordedRelease {
    pub(crate) module: Digest,
    /// Where to pull it. For an image, this has the digest, since the tag moves on.
    pub(crate) url: String,
    /// Whether a Secret was used to pull it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) private: bool,
}

impl Record {
    /// Without a login, private releases are left out. Removing a resource's Secret must not open
    /// them to everyone.
    pub(super) fn parse(annotations: &BTreeMap<String, String>, has_login: bool) -> Self {
        let listed =
            text_of(annotations, RELEASES).and_then(|text| serde_json::from_str(text).ok());
        let mut releases: Vec<RecordedRelease> = listed.unwrap_or_default();
        releases.retain(|release| has_login || !release.private);
        releases.truncate(Self::MAX_RELEASES);
        let module = text_of(annotations, SERVED).and_then(|text| text.parse().ok());
        let served = releases.iter().position(|release| Some(release.module) == module);
        let switchover = text_of(annotations, SWITCHOVER)
            .filter(|_| !releases.is_empty())
            .map(SwitchoverStep::parse);
        let second_pull_at = text_of(annotations, SECOND_PULL)
            .map(|text| humantime::parse_rfc3339(text).unwrap_or(UNIX_EPOCH));
        let (is_whole, served) = (served.is_some(), served.unwrap_or(0));
        Self { releases, served, is_whole, switchover, second_pull_at }
    }

    pub(crate) const MAX_RELEASES: usize = 5;
    /// A replica notices a dead watch, and has a new one, within 75 seconds.
    pub(crate) const SECOND_PULL_DELAY: Duration = Duration::from_secs(90);

    pub(crate) fn served(&self) -> Option<&RecordedRelease> {
        self.served_and_older().first()
    }

    /// Newer releases are left out, because they were rolled back.
    pub(crate) fn served_and_older(&self) -> &[RecordedRelease] {
        self.releases.get(self.served..).unwrap_or_default()
    }

    pub(crate) fn find(&self, module: impl Into<DigestPrefix>) -> Option<&RecordedRelease> {
        let prefix = module.into();
        self.releases.iter().find(|release| prefix.matches(&release.module))
    }

    /// Whether the annotations already say exactly this.
    pub(crate) fn serves(&self, release: &RecordedRelease) -> bool {
        self.is_whole && self.served() == Some(release)
    }

    /// The annotations that make the gate serve `release`. A release that is gone back to keeps its
    /// place, so that the newer ones can still be chosen.
    pub(crate) fn annotations_for(&self, release: &RecordedRelease, kind: Kind) -> Value {
        let mut releases = self.releases.clone();
        match releases.iter_mut().find(|known| known.module == release.module) {
            Some(known) => known.clone_from(release),
            None => releases.insert(0, release.clone()),
        }
        releases.truncate(Self::MAX_RELEASES);
        let mut annotations =
            json!({SERVED: release.module, RELEASES: json!(releases).to_string()});
        let served = self.served().map(|it| it.module);
        if served != Some(release.module) {
            if kind != Kind::EnvoyExtensionPolicy {
                annotations[SECOND_PULL] =
                    timestamp(SystemTime::now() + Self::SECOND_PULL_DELAY).into();
            } else if served.is_some() {
                annotations[SWITCHOVER] = "release".into();
            }
        }
        annotations
    }
}
