//! What is remembered of a plugin across restarts. It is saved, so fields are only ever added.

use std::fmt;

use larder_cache::{Digest, DigestPrefix};
use larder_preflight::Verdict;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Failure, Slot, VersionLabel, version::Version};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Memory {
    pub(super) slot: Slot,
    /// The saved versions, newest first.
    #[serde(deserialize_with = "sharing_settings")]
    pub(super) versions: Vec<Version>,
    pub(super) accepted: Option<Accepted>,
    pub(super) rejections: Vec<Rejection>,
    /// The id of the version that the last rollback chose, until a new release is published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rollback_target: Option<Digest>,
    /// The releases that were refused or taken out, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) refused: Vec<RefusedRelease>,
    /// Why the wanted version does not run, or should not.
    pub(super) trouble: Option<Failure>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) relayed: Option<Relayed>,
}

impl Memory {
    /// The version that Envoy is offered. `None` stands for the stand-in.
    pub(super) fn published(&self) -> Option<&Version> {
        self.versions.iter().find(|version| version.is_publishable())
    }

    /// The version that a plain rollback goes to. Its module may be missing.
    pub(super) fn previous(&self) -> Option<&Version> {
        self.versions.iter().filter(|version| !version.record.is_rolled_back).nth(1)
    }

    /// The version that would be published if no module were missing.
    pub(super) fn latest(&self) -> Option<&Version> {
        self.versions.iter().find(|version| !version.record.is_rolled_back)
    }

    pub(super) fn version(&self, id: Digest) -> Option<&Version> {
        self.place_of(id).map(|place| &self.versions[place])
    }

    pub(super) fn place_of(&self, id: Digest) -> Option<usize> {
        self.versions.iter().position(|version| version.id() == id)
    }

    pub(super) fn label_of(&self, version: &Version) -> VersionLabel {
        let short = |digest: Digest| DigestPrefix::from(digest).shortest();
        // The source most likely still offers the newest version.
        let rollbacks = || self.rejections.iter().filter(|rejection| rejection.is_rollback);
        let of_newest =
            rollbacks().find(|it| self.versions.first().is_some_and(|newest| it.covers(newest)));
        let rollback = of_newest.or_else(|| rollbacks().next());
        VersionLabel {
            module: version.module,
            id: short(version.id()),
            manifest: version.manifest.map(short),
            index: version.index.map(short),
            rolled_back_from: rollback
                .map(|it| short(it.module.filter(|_| it.covers_module).unwrap_or(it.id))),
            is_fallback: version.is_fallback,
            has_passed: version.verdict == Some(Verdict::Pass),
        }
    }

    /// Why that version stays out, if it does.
    pub(super) fn rejection_of(&self, version: &Version) -> Option<&Rejection> {
        // A mirror that lags offers an old module, which must not bring rolled-back settings with it.
        let is_old_module = self.rollback_target.is_some()
            && self.place_of(version.id()).is_none()
            && self.has_module(version.module);
        let has_its_settings = |rejection: &Rejection| {
            let same = rejection.module.map(|module| Version::id_of(module, &version.settings));
            rejection.is_rollback && !rejection.covers_module && same == Some(rejection.id)
        };
        self.rejections
            .iter()
            .find(|it| it.covers(version) || is_old_module && has_its_settings(it))
    }

    pub(super) fn has_module(&self, module: Digest) -> bool {
        self.versions.iter().any(|version| version.module == module)
    }

    /// Whether the trouble is that Envoy has refused the wanted version.
    pub(super) fn is_rejected(&self) -> bool {
        let refusals = self.rejections.iter().filter(|rejection| !rejection.is_rollback);
        refusals.map(|refusal| Some(&refusal.failure)).any(|it| it == self.trouble.as_ref())
    }
}

/// Drops each repeat of the same settings as soon as it has been read.
fn sharing_settings<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Version>, D::Error> {
    struct Versions;
    impl<'de> de::Visitor<'de> for Versions {
        type Value = Vec<Version>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of versions")
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Version>, A::Error> {
            let mut versions: Vec<Version> = Vec::new();
            while let Some(mut version) = list.next_element::<Version>()? {
                if let Some(same) = versions.iter().find(|it| it.settings == version.settings) {
                    version.settings = same.settings.clone();
                }
                versions.push(version);
            }
            Ok(versions)
        }
    }
    deserializer.deserialize_seq(Versions)
}

/// How a control plane has named it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Relayed {
    /// In the status. It differs from `name` where two Envoys use that.
    pub(super) key: String,
    pub(super) name: String,
    /// The id of the Envoy that it is for.
    pub(super) node: String,
    pub(super) url: String,
}

/// What Envoy last acknowledged.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Accepted {
    pub(crate) id: Digest,
    pub(crate) module: Digest,
}

/// A version that passed preflight, and must not be published again all the same.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Rejection {
    pub(super) id: Digest,
    /// Otherwise Envoy refused it.
    pub(super) is_rollback: bool,
    pub(super) failure: Failure,
    #[serde(default)]
    pub(super) module: Option<Digest>,
    /// A rollback to another module keeps this one out under any settings.
    #[serde(default)]
    pub(super) covers_module: bool,
    /// The release of the Envoy that refused it, such as 1.36.4, if that Envoy said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) envoy_release: Option<String>,
}

impl Rejection {
    pub(super) fn covers(&self, version: &Version) -> bool {
        self.module.is_none_or(|module| module == version.module)
            && (self.covers_module || self.id == version.id())
    }
}

/// An entry of the history for a release that is not among the saved versions.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RefusedRelease {
    /// The version's id, if the release got as far as being one.
    pub(super) id: Option<Digest>,
    pub(super) url: String,
    /// Of the module, or of the image if no module was found.
    pub(super) digest: Option<Digest>,
    pub(super) config_hash: Digest,
    pub(super) verdict: Option<Verdict>,
    pub(super) published_at: Option<String>,
    pub(super) refused_at: String,
    pub(super) reason: String,
    /// A signature rule took it out, so an Envoy that still runs it must stop.
    pub(super) is_untrusted: bool,
}
