//! What is remembered of a plugin across restarts. It is saved, so fields are only ever added.

use std::fmt;

use larder_cache::{Digest, DigestPrefix};
use larder_preflight::Verdict;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Failure, FilterSlot, Harm, Rollout, Scope, Version, VersionLabel, VersionRef};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SavedState {
    pub(crate) slot: FilterSlot,
    /// The saved versions, newest first.
    #[serde(deserialize_with = "sharing_settings")]
    pub(crate) versions: Vec<Version>,
    /// The version that Envoy last acknowledged.
    pub(crate) accepted: Option<VersionRef>,
    /// The versions that a rollback or a NACK keeps out, newest first.
    pub(crate) rejections: Vec<Rejection>,
    /// The id of the version that the last rollback chose, until a new release is published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rollback_target: Option<Digest>,
    /// The releases that were refused or taken out, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) refused: Vec<RefusedRelease>,
    /// Why the wanted version does not run, or should not.
    #[serde(rename = "trouble")]
    pub(crate) last_error: Option<Failure>,
    /// `None` for a plugin that no control plane has named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) relayed: Option<RelayOrigin>,
    #[serde(default, skip_serializing_if = "Scope::is_default")]
    pub(crate) scope: Scope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rollout: Option<Rollout>,
}

impl SavedState {
    /// The version that Envoy is offered, or `None` if no version can run.
    pub(crate) fn published(&self) -> Option<&Version> {
        self.versions.iter().find(|version| version.is_publishable())
    }

    /// The version that a plain rollback goes to. Its module may be missing.
    pub(crate) fn previous(&self) -> Option<&Version> {
        self.versions.iter().filter(|version| !version.record.is_rolled_back).nth(1)
    }

    /// The version that would be published if no module were missing.
    pub(crate) fn latest(&self) -> Option<&Version> {
        self.versions.iter().find(|version| !version.record.is_rolled_back)
    }

    pub(crate) fn version(&self, id: Digest) -> Option<&Version> {
        self.position_of(id).map(|position| &self.versions[position])
    }

    pub(crate) fn position_of(&self, id: Digest) -> Option<usize> {
        self.versions.iter().position(|version| version.id() == id)
    }

    /// How `version` is named in the xDS version string that Envoy is sent.
    pub(crate) fn label_of(&self, version: &Version) -> VersionLabel {
        let shortest = |digest: Digest| DigestPrefix::from(digest).shortest();
        // The source most likely still offers the newest version.
        let rollbacks = || self.rejections.iter().filter(|rejection| rejection.is_rollback);
        let of_newest =
            rollbacks().find(|it| self.versions.first().is_some_and(|newest| it.covers(newest)));
        let rollback = of_newest.or_else(|| rollbacks().next());
        VersionLabel {
            module: version.module,
            id: shortest(version.id()),
            manifest: version.manifest.map(shortest),
            index: version.index.map(shortest),
            rolled_back_from: rollback
                .map(|it| shortest(it.module.filter(|_| it.covers_module).unwrap_or(it.id))),
            is_fallback: version.is_fallback,
            has_passed: version.verdict == Some(Verdict::Pass),
        }
    }

    /// The rollback or the NACK that keeps this version out, if there is one.
    pub(crate) fn rejection_of(&self, version: &Version) -> Option<&Rejection> {
        // A mirror that lags offers an old module, which must not bring rolled-back settings with it.
        let is_old_module = self.rollback_target.is_some()
            && self.position_of(version.id()).is_none()
            && self.has_module(version.module);
        let has_its_settings = |rejection: &Rejection| {
            let same = rejection.module.map(|module| Version::id_of(module, &version.settings));
            let is_by_operator = rejection.is_rollback && rejection.harm.is_none();
            is_by_operator && !rejection.covers_module && same == Some(rejection.id)
        };
        self.rejections
            .iter()
            .find(|it| it.covers(version) || is_old_module && has_its_settings(it))
    }

    /// The version that the rollout under way would go back to.
    pub(crate) fn baseline(&self) -> Option<&Version> {
        self.version(self.rollout.as_ref()?.baseline)
    }

    /// Why the sidecar itself has gone back to the published version, if it has.
    pub(crate) fn automatic_rollback(&self) -> Option<Harm> {
        let is_back = self.published().is_some_and(|it| Some(it.id()) == self.rollback_target);
        self.rejections.iter().find(|it| it.is_rollback).filter(|_| is_back)?.harm
    }

    pub(crate) fn has_module(&self, module: Digest) -> bool {
        self.versions.iter().any(|version| version.module == module)
    }

    /// Whether the last error is a NACK of the wanted version.
    pub(crate) fn is_nacked(&self) -> bool {
        let refusals = self.rejections.iter().filter(|rejection| !rejection.is_rollback);
        refusals.map(|refusal| Some(&refusal.failure)).any(|it| it == self.last_error.as_ref())
    }
}

/// Reads the versions and shares equal settings at once, so that large settings are not in memory
/// five times.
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

/// Where a relayed plugin comes from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RelayOrigin {
    /// The plugin's name in the status. It differs from `name` if two Envoys use that name.
    pub(crate) key: String,
    pub(crate) name: String,
    /// The node id of the Envoy that the plugin is for.
    pub(crate) node: String,
    pub(crate) url: String,
}

/// A version that passed preflight, but must not be published again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Rejection {
    pub(crate) id: Digest,
    /// Whether the version was rolled back. If not, Envoy sent a NACK.
    pub(crate) is_rollback: bool,
    /// This is set if the sidecar rolled it back, and not the operator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) harm: Option<Harm>,
    pub(crate) failure: Failure,
    /// The version's module. State from 0.1.0 lacks this until it is
    /// migrated.
    #[serde(default)]
    pub(crate) module: Option<Digest>,
    /// Whether the module stays out under any settings, as it does after a rollback to another
    /// module.
    #[serde(default)]
    pub(crate) covers_module: bool,
    /// The version of the Envoy that sent the NACK, such as 1.36.4, if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) envoy_version: Option<String>,
}

impl Rejection {
    /// Whether this rejection keeps `version` from being published.
    pub(crate) fn covers(&self, version: &Version) -> bool {
        self.module.is_none_or(|module| module == version.module)
            && (self.covers_module || self.id == version.id())
    }
}

/// An entry of the history for a release that is not among the saved versions.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RefusedRelease {
    /// The version's id, if the release got as far as being one.
    pub(crate) id: Option<Digest>,
    pub(crate) url: String,
    /// The digest of the module, or of the image if no module was found.
    pub(crate) digest: Option<Digest>,
    pub(crate) config_hash: Digest,
    pub(crate) verdict: Option<Verdict>,
    pub(crate) published_at: Option<String>,
    pub(crate) refused_at: String,
    pub(crate) reason: String,
    /// Whether a signature rule took the release out. An Envoy that still runs it must then stop.
    pub(crate) is_untrusted: bool,
}
