//! All that Envoy gets besides the module. None of it prints, since it may hold secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::Arc,
};

use larder_cache::{Digest, Hasher};
use larder_preflight::{Kind, Plugin};
use serde::{Deserialize, Serialize, Serializer};

use crate::envoy::Template;

/// This is saved, and its JSON is hashed to identify a version. So the fields keep their names and
/// their order, and a new field is left out while it has its default.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Settings {
    pub(crate) configuration: String,
    /// Envoy takes their values from its own environment.
    pub(crate) host_variables: BTreeSet<String>,
    pub(crate) root_id: String,
    pub(crate) slot: Slot,
    pub(crate) variables: BTreeMap<String, String>,
    /// `None` stands for the plugin's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) vm_id: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) vm_configuration: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) allow_on_headers_stop_iteration: bool,
    /// A relayed plugin has this in place of all but the slot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) template: Option<Template>,
}

impl Settings {
    /// Envoy's `vm_id` for the plugin of that name. Shared data and queues belong to this id.
    pub(crate) fn vm_id(&self, name: &str) -> String {
        match self.template.as_ref().and_then(Template::settings) {
            Some((plugin, _)) => plugin.vm_id.unwrap_or_default(),
            None => self.vm_id.clone().unwrap_or_else(|| name.to_owned()),
        }
    }

    /// The plugin of that name, as Envoy would set it up.
    pub(crate) fn for_trial(&self, name: &str) -> Plugin {
        let declared = || {
            let mut plugin = Plugin::default();
            plugin.vm_id = Some(self.vm_id(name));
            plugin.root_id = Some(self.root_id.clone());
            plugin.configuration = self.configuration.clone().into();
            plugin.vm_configuration = self.vm_configuration.clone().into();
            plugin.allow_on_headers_stop_iteration = self.allow_on_headers_stop_iteration;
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
}

/// Settings with their hash. They may take megabytes, so all versions that have them share them.
#[derive(Clone, Deserialize)]
#[serde(from = "Settings")]
pub(crate) struct SharedSettings {
    settings: Arc<Settings>,
    hash: Digest,
}

impl SharedSettings {
    pub(super) fn hash(&self) -> Digest {
        self.hash
    }

    pub(super) fn with_fail_strategy(&self, fail_strategy: FailStrategy) -> Self {
        Settings { slot: Slot { fail_strategy, ..self.slot }, ..Settings::clone(self) }.into()
    }
}

impl From<Settings> for SharedSettings {
    fn from(settings: Settings) -> Self {
        let of_json = || {
            let mut hasher = Hasher::default();
            // Neither these types nor this writer can fail.
            let _ = serde_json::to_writer(&mut hasher, &settings);
            hasher.finish()
        };
        let hash = settings.template.as_ref().map_or_else(of_json, |template| template.digest);
        Self { settings: Arc::new(settings), hash }
    }
}

impl Deref for SharedSettings {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

impl PartialEq for SharedSettings {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

impl Eq for SharedSettings {}

impl Serialize for SharedSettings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.settings.serialize(serializer)
    }
}

/// Where a plugin sits, which is all that its stand-in needs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Slot {
    pub(crate) fail_strategy: FailStrategy,
    pub(crate) kind: FilterKind,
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
    #[serde(rename = "FAIL_CLOSE")]
    Close,
    #[serde(rename = "FAIL_OPEN")]
    Open,
    /// It fails closed too, but Envoy starts a new VM after a crash.
    #[default]
    #[serde(rename = "FAIL_RELOAD")]
    Reload,
}
