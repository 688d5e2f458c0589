//! `pluginConfigFrom`: values from Secrets and files that are merged into a plugin's configuration.
//!
//! A version includes where its values come from, but not the values. So they are never saved or
//! hashed, and any version runs with the values of today.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use larder_cache::Digest;
use larder_credentials::SecretValue;
use serde::{Deserialize, Serialize};

use super::merge;
use crate::model::{Failure, Settings};

/// One entry of `pluginConfigFrom`. It is saved and hashed as a part of [`Settings`].
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ValueSource {
    /// Where the value is read.
    pub origin: ValueOrigin,
    /// The keys under which the value goes, as a string. With no keys, it is merged as JSON.
    pub target_path: Vec<String>,
}

/// Where a value is read.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ValueOrigin {
    /// One key of a mounted or watched Secret.
    Secret {
        /// The Secret's name.
        name: String,
        /// The key.
        key: String,
    },
    /// A file, by its absolute path.
    File(PathBuf),
}

impl fmt::Display for ValueOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Secret { name, key } => write!(f, "the key {key:?} of the Secret {name:?}"),
            Self::File(path) => write!(f, "the file {path:?}"),
        }
    }
}

/// What was last read at each origin, or why it could not be read.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Readings(pub(crate) BTreeMap<ValueOrigin, Result<SecretValue, String>>);

impl Readings {
    /// The values that these settings need. Returns `None` if some have yet to be read.
    pub(crate) fn values_for(&self, settings: &Settings) -> Option<Result<Values, Failure>> {
        let readings = settings.configuration_from.iter().map(|source| self.0.get(&source.origin));
        let readings: Vec<_> = readings.collect::<Option<_>>()?;
        let parts: Result<Vec<_>, _> = readings.into_iter().cloned().collect();
        Some(parts.map(Values::new).map_err(|problem| Failure::bad_values(&problem)))
    }

    /// Whether an origin that both have read has changed.
    pub(crate) fn has_changed_since(&self, before: &Self) -> bool {
        self.0.iter().any(|(origin, now)| before.0.get(origin).is_some_and(|was| was != now))
    }
}

/// The values for one version's sources, in their order.
#[derive(Clone)]
pub(crate) struct Values {
    parts: Vec<SecretValue>,
    /// Changes whenever a value does, but is not derived from the values. It is `None` if the
    /// version has no sources.
    pub(crate) revision: Option<Digest>,
}

impl Values {
    pub(crate) const NONE: Self = Self { parts: Vec::new(), revision: None };

    fn new(parts: Vec<SecretValue>) -> Self {
        let revisions: Vec<_> = parts.iter().map(SecretValue::revision).collect();
        let revision = (!parts.is_empty()).then(|| Digest::of(revisions.join("\n")));
        Self { parts, revision }
    }

    /// Returns the settings that Envoy gets, or `None` if they are `settings` as they stand. This
    /// may take as long as parsing megabytes of JSON.
    pub(crate) fn merge_into(&self, settings: &Settings) -> Result<Option<Settings>, Failure> {
        if self.parts.is_empty() {
            return Ok(None);
        }
        let sources =
            settings.configuration_from.iter().zip(self.parts.iter().map(SecretValue::expose));
        let merged = merge::configuration(&settings.configuration, &sources.collect::<Vec<_>>());
        let configuration = merged.map_err(|problem| Failure::bad_values(&problem))?;
        Ok(Some(Settings { configuration, ..settings.clone() }))
    }
}
