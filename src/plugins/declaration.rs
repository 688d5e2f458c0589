//! What the user asks for. None of it prints, since a plugin's settings may hold secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use larder_cache::Digest;
use larder_fetcher::{Policy, Request};
use larder_preflight::{Kind, Plugin};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::envoy::Template;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Declaration {
    pub(crate) name: String,
    pub(crate) wanted: Choice,
    pub(crate) fallback: Option<Choice>,
    pub(crate) refresh_interval: Duration,
    /// After this, the first attempt counts as failed, though it goes on.
    pub(crate) patience: Duration,
    pub(crate) trial: TrialMode,
}

impl Declaration {
    pub(crate) const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
    pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

    /// Whether the file may declare that name, which then names files.
    pub(crate) fn is_name(name: &str) -> bool {
        name.len() <= 200
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    }

    /// Tells whether it changed while the sidecar was down.
    pub(super) fn fingerprint(&self) -> Digest {
        let describe = |Choice { request, settings }: &Choice| {
            let Request { source, policy, pin, secret, .. } = request;
            json!([source.name().key(), format!("{policy:?}"), pin, secret, settings])
        };
        let choices = (describe(&self.wanted), self.fallback.as_ref().map(describe));
        Digest::of(json!([choices, self.refresh_interval, self.trial]).to_string())
    }
}

/// A module to get, and how to run it.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Choice {
    pub(crate) request: Request,
    pub(crate) settings: Settings,
}

impl Choice {
    pub(super) fn policy(&self) -> Policy {
        self.request.effective_policy()
    }
}

/// All that Envoy gets besides the module. It is saved, so fields are only ever added.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Settings {
    pub(crate) slot: Slot,
    pub(crate) root_id: String,
    pub(crate) configuration: String,
    pub(crate) variables: BTreeMap<String, String>,
    /// Envoy takes their values from its own environment.
    pub(crate) host_variables: BTreeSet<String>,
    /// A relayed plugin has this in place of all but the slot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) template: Option<Template>,
}

impl Settings {
    /// The plugin of that name, as Envoy would set it up.
    pub(crate) fn for_trial(&self, name: &str) -> Plugin {
        let declared = || {
            let mut plugin = Plugin::default();
            plugin.vm_id = Some(name.to_owned());
            plugin.root_id = Some(self.root_id.clone());
            plugin.configuration = self.configuration.clone().into();
            plugin.environment = self.variables.clone();
            (plugin, self.host_variables.iter().cloned().collect())
        };
        let (mut plugin, host_variables) =
            self.template.as_ref().and_then(Template::settings).unwrap_or_else(declared);
        plugin.kind = Some(match self.slot.kind {
            FilterKind::Http => Kind::Http,
            FilterKind::Network => Kind::Network,
        });
        // The containers of a pod often get the same variables.
        for name in &host_variables {
            match std::env::var(name) {
                Ok(value) => drop(plugin.environment.insert(name.clone(), value)),
                Err(_) => plugin.environment_is_partial = true,
            }
        }
        plugin
    }

    pub(super) fn hash(&self) -> Digest {
        self.template.as_ref().map_or_else(|| Digest::of(json!(self).to_string()), |it| it.digest)
    }
}

/// Where a plugin sits, which is all that its stand-in needs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Slot {
    pub(crate) kind: FilterKind,
    pub(crate) fail_strategy: FailStrategy,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum FilterKind {
    #[default]
    Http,
    Network,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FailStrategy {
    #[default]
    #[serde(rename = "FAIL_CLOSE")]
    Close,
    #[serde(rename = "FAIL_OPEN")]
    Open,
    #[serde(rename = "FAIL_RELOAD")]
    Reload,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub(crate) enum TrialMode {
    #[default]
    Enforce,
    Warn,
    Off,
}
