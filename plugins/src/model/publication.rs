//! What is offered to Envoy under a plugin's name.

use bytes::Bytes;
use larder_cache::{Digest, MarkedCopy};

use super::{ReplaceRule, VersionLabel, VersionRef};

/// The filter for one version of a plugin, or for its stand-in, which denies or passes all traffic
/// while no version can run.
#[derive(Clone, PartialEq)]
pub struct Publication {
    /// The filter's name in Envoy.
    pub name: String,
    /// What Envoy gets.
    pub filter: EncodedFilter,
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
        (&self.filter, &self.label) != (&other.filter, &other.label)
    }
}

/// A filter as a [`Delivery`](super::Delivery) has encoded it. It may take megabytes, so it is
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
