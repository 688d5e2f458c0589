//! The last known Secrets. The sources write this state, and lookups and subscriptions read it.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    SecretValue,
    secret::{Secret, SecretData},
};

#[derive(Default)]
pub(super) struct KnownSecrets {
    /// The watched namespace. It is empty without Kubernetes, and until the kubeconfig is read.
    pub(super) namespace: String,
    pub(super) mounted: SecretsByName,
    pub(super) watched: SecretsByName,
    pub(super) watches: Vec<WatchStatus>,
    /// The further keys of watched Secrets that callers have asked for, by Secret and by key.
    pub(super) kept: BTreeMap<String, BTreeMap<String, KeptValue>>,
    pub(super) kept_count: usize,
}

pub(super) struct KeptValue {
    /// Keys are numbered from 1, in the order in which they were asked for.
    pub(super) number: usize,
    pub(super) value: Option<SecretValue>,
}

pub(super) type SecretsByName = BTreeMap<String, Arc<Secret>>;

/// The status of one watch on the API server.
pub(super) struct WatchStatus {
    /// The watched Secret, or `None` for the whole namespace.
    pub(super) name: Option<String>,
    /// Whether the API server has ever sent a complete list for this watch.
    pub(super) synced: bool,
    /// How many kept keys there were when the last complete list began.
    pub(super) listed_kept_count: usize,
    pub(super) health: WatchHealth,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum WatchHealth {
    Connecting,
    Up,
    Failing(String),
    Forbidden(String),
}

impl KnownSecrets {
    /// A mounted Secret hides a watched one of the same name.
    pub(super) fn get(&self, name: &str) -> Option<&Arc<Secret>> {
        self.mounted.get(name).or_else(|| self.watched.get(name))
    }

    pub(super) fn keep_value(&mut self, name: &str, key: &str) {
        if self.kept_value(name, key).is_none() {
            self.kept_count += 1;
            let kept = KeptValue { number: self.kept_count, value: None };
            self.kept.entry(name.to_owned()).or_default().insert(key.to_owned(), kept);
        }
    }

    pub(super) fn kept_value(&self, name: &str, key: &str) -> Option<&KeptValue> {
        self.kept.get(name)?.get(key)
    }
}

impl WatchStatus {
    pub(super) fn covers(&self, name: &str) -> bool {
        self.name.as_ref().is_none_or(|watched| watched == name)
    }
}

/// Parses a Secret's new data, and logs what is malformed. Returns `None` if nothing changed.
pub(super) fn parse_update(
    name: &str,
    before: Option<Arc<Secret>>,
    data: &SecretData,
) -> Option<Arc<Secret>> {
    let secret = Secret::updated(before.as_ref(), data)?;
    for (key, problem) in &secret.problems {
        tracing::warn!(secret = name, key, problem = problem.text, "a Secret is malformed");
    }
    if before.is_some() {
        tracing::info!(secret = name, "a Secret changed");
    }
    Some(secret)
}
