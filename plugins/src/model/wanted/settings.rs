//! What Envoy gets besides the module. These types do not print, because they may hold secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    str::FromStr,
    sync::Arc,
};

use larder_cache::{Digest, Hasher};
use larder_preflight::{Kind, Plugin};
use serde::{Deserialize, Serialize, Serializer};

use crate::model::{Delivery, Template, TemplateSettings, ValueSource};
use crate::text::keyword;

/// How Envoy runs a module.
///
/// This is saved, and its JSON is hashed to identify a version. So the fields keep their names and
/// their order, and a new field is left out while it has its default.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    /// The plugin's configuration.
    pub configuration: String,
    /// Variables whose values Envoy takes from its own environment.
    pub host_variables: BTreeSet<String>,
    /// Selects one of the module's root contexts.
    pub root_id: String,
    /// The kind of filter, and its fail strategy.
    pub slot: FilterSlot,
    /// The VM's environment variables.
    pub variables: BTreeMap<String, String>,
    /// `None` stands for the plugin's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vm_id: Option<String>,
    /// The VM's configuration.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub vm_configuration: String,
    /// Envoy's setting of the same name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_on_headers_stop_iteration: bool,
    /// The control plane's filter, for a plugin that a control plane names. It replaces all other
    /// fields but `slot`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<Template>,
    /// Where to read the values that are merged into `configuration`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub configuration_from: Vec<ValueSource>,
}

impl Settings {
    /// Envoy's `vm_id` for the declared plugin `name`. Shared data and queues belong to this id.
    pub fn declared_vm_id(&self, name: &str) -> String {
        self.vm_id.clone().unwrap_or_else(|| name.to_owned())
    }

    /// Envoy's `vm_id` for the plugin `name`, whether the configuration file or a control plane
    /// names it.
    pub(crate) fn effective_vm_id(&self, name: &str, delivery: &dyn Delivery) -> String {
        match self.template.as_ref().and_then(|template| delivery.read_template(template)) {
            Some(relayed) => relayed.plugin.vm_id.unwrap_or_default(),
            None => self.declared_vm_id(name),
        }
    }

    /// The plugin `name`, as Envoy would set it up.
    pub(crate) fn for_trial(&self, name: &str, delivery: &dyn Delivery) -> Plugin {
        let declared = || {
            let mut plugin = Plugin::default();
            plugin.vm_id = Some(self.declared_vm_id(name));
            plugin.root_id = Some(self.root_id.clone());
            plugin.configuration = self.configuration.clone().into();
            plugin.vm_configuration = self.vm_configuration.clone().into();
            plugin.allow_on_headers_stop_iteration = self.allow_on_headers_stop_iteration;
            plugin.environment = self.variables.clone();
            TemplateSettings {
                plugin,
                host_variables: self.host_variables.iter().cloned().collect(),
            }
        };
        let relayed = self.template.as_ref().and_then(|template| delivery.read_template(template));
        let TemplateSettings { mut plugin, host_variables } = relayed.unwrap_or_else(declared);
        plugin.kind = Some(match self.slot.kind {
            FilterKind::Http => Kind::Http,
            FilterKind::Network => Kind::Network,
        });
        // Envoy's environment is unknown here, but the containers of a pod often get the same
        // variables.
        for name in &host_variables {
            match std::env::var(name) {
                Ok(value) => drop(plugin.environment.insert(name.clone(), value)),
                Err(_) => plugin.environment_is_partial = true,
            }
        }
        plugin
    }
}

/// Settings with their hash. Settings may take megabytes, so versions with equal ones share one
/// copy.
#[derive(Clone, Deserialize)]
#[serde(from = "Settings")]
pub struct SharedSettings {
    settings: Arc<Settings>,
    hash: Digest,
}

impl SharedSettings {
    pub(crate) fn hash(&self) -> Digest {
        self.hash
    }

    pub(crate) fn with_fail_strategy(&self, fail_strategy: FailStrategy) -> Self {
        Settings { slot: FilterSlot { fail_strategy, ..self.slot }, ..Settings::clone(self) }.into()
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

/// The kind of filter that a plugin is, and how it fails. This is enough to build the stand-in, the
/// filter that Envoy gets while no version can run.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FilterSlot {
    /// What happens to traffic while the plugin cannot run.
    pub fail_strategy: FailStrategy,
    /// Which filter chain the plugin is in.
    pub kind: FilterKind,
}

/// Which filter chain a plugin is in.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum FilterKind {
    /// An HTTP filter.
    #[default]
    Http,
    /// A network filter.
    Network,
}

/// What happens to traffic while a plugin cannot run.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailStrategy {
    /// Traffic is refused.
    #[serde(rename = "FAIL_CLOSE")]
    Close,
    /// Traffic passes unfiltered.
    #[serde(rename = "FAIL_OPEN")]
    Open,
    /// Traffic is refused, and Envoy starts a new VM after a crash.
    #[default]
    #[serde(rename = "FAIL_RELOAD")]
    Reload,
}

impl FromStr for FailStrategy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "failclose" | "failclosed" => Ok(Self::Close),
            "failopen" => Ok(Self::Open),
            "failreload" => Ok(Self::Reload),
            _ => Err("failStrategy is FAIL_CLOSE, FAIL_OPEN or FAIL_RELOAD"),
        }
    }
}

impl FromStr for FilterKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "http" | "unspecifiedplugintype" => Ok(Self::Http),
            "network" => Ok(Self::Network),
            _ => Err("type is HTTP or NETWORK"),
        }
    }
}
