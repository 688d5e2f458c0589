//! What is offered to Envoy under a plugin's name.

use std::sync::Arc;

use bytes::Bytes;
use larder_cache::{Digest, MarkedCopy};

use crate::model::{MatchRule, ReplaceRule, VersionLabel, VersionRef, VersionTag};

/// The filter for one version of a plugin, or for its stand-in, which denies or passes all traffic
/// while no version can run.
#[derive(Clone, PartialEq)]
pub struct Publication {
    /// The filter's name in Envoy.
    pub name: String,
    /// What Envoy gets.
    pub filter: EncodedFilter,
    /// Which requests go to the filter.
    pub routing: Routing,
    /// The version that the filter runs. It is `None` for the stand-in.
    pub version: Option<VersionRef>,
    /// Names that version in the xDS version string. It is `None` for the stand-in.
    pub label: Option<VersionLabel>,
    /// Whether this is the stand-in only because Envoy has rejected the plugin.
    pub follows_nack: bool,
    /// The file that Envoy loads, unless the code is inside the filter.
    pub(crate) copy: Option<MarkedCopy>,
    /// The revision of the values in the filter, if it has any from Secrets or files.
    pub(crate) values_revision: Option<Digest>,
    pub(crate) rule: ReplaceRule,
}

impl Publication {
    /// A publication that names no version, as the stand-in does.
    pub fn new(name: &str, filter: Vec<u8>) -> Self {
        Self {
            name: name.into(),
            filter: EncodedFilter { digest: Digest::of(&filter), bytes: filter.into() },
            routing: Routing::default(),
            version: None,
            label: None,
            follows_nack: false,
            copy: None,
            values_revision: None,
            rule: ReplaceRule::default(),
        }
    }

    /// Whether the filter runs that version.
    pub fn runs(&self, version: &VersionLabel) -> bool {
        self.label.is_some_and(|label| label.is_same_version(version))
    }

    /// Whether an Envoy should keep the version `running`, and not be sent this publication.
    pub fn must_not_replace(&self, running: &VersionLabel) -> bool {
        self.rule.must_not_replace(self.label.as_ref(), running)
    }

    /// Whether Envoy would see a difference between the two.
    pub fn differs_from(&self, other: &Self) -> bool {
        (&self.filter, &self.label, &self.routing) != (&other.filter, &other.label, &other.routing)
    }

    /// What an Envoy gets that cannot split requests between two versions.
    pub fn without_canary(self: &Arc<Self>) -> &Arc<Self> {
        self.routing.canary.as_ref().map_or(self, |canary| &canary.baseline)
    }

    /// How the access log names `version`, which is this publication or its baseline. It is `None`
    /// for the stand-in.
    pub fn tag_of(&self, version: &Self) -> Option<VersionTag> {
        let Routing { canary, reloads, .. } = &self.routing;
        let percent = canary.as_ref().map_or(100, |canary| canary.percent);
        Some(VersionTag { id: version.label?.id, percent, reloads: reloads.unwrap_or_default() })
    }

    /// Whether Envoy's reason for rejecting this may be shown. It may quote the filter, and with it a
    /// value from a Secret.
    pub fn shows_nacks(&self) -> bool {
        self.values_revision.is_none()
            && self.routing.canary.as_ref().is_none_or(|canary| canary.baseline.shows_nacks())
    }

    /// Whether the files that Envoy loads for it are unchanged. This blocks.
    pub(crate) fn has_its_files(&self) -> bool {
        self.copy.as_ref().is_none_or(MarkedCopy::is_intact)
            && self.routing.canary.as_ref().is_none_or(|canary| canary.baseline.has_its_files())
    }
}

/// What stands between a request and a plugin's filter. With the default, nothing does.
#[derive(Clone, Default, PartialEq)]
pub struct Routing {
    /// Only requests that match one of these get the plugin. With none, all do.
    pub rules: Vec<MatchRule>,
    /// If this is set, only a share of requests gets this publication's filter.
    pub canary: Option<Canary>,
    /// This is set for a plugin that fails open, which Envoy does not restart after a crash. The
    /// number changes to make the filter differ, and Envoy then replaces the VMs that have crashed.
    pub reloads: Option<u32>,
}

/// A split of requests between a new version and its baseline.
#[derive(Clone, PartialEq)]
pub struct Canary {
    /// The new version's share of requests.
    pub percent: u8,
    /// What gets the other requests.
    pub baseline: Arc<Publication>,
}

/// A filter as a [`Delivery`](crate::Delivery) has encoded it. It may take megabytes, so it is
/// compared by its digest.
#[derive(Clone)]
pub struct EncodedFilter {
    /// The encoded filter.
    pub bytes: Bytes,
    /// Changes whenever `bytes` does. It is their digest, unless they hold a Secret's value.
    pub digest: Digest,
}

impl PartialEq for EncodedFilter {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}
