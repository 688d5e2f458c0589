//! The filter that Envoy gets for a plugin.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use larder_cache::Digest;
use prost::Message;
use serde::Serialize;
use serde_json::{Value, json};

use super::messages::{self, Any, EXTENSION_CONFIG, TypedExtensionConfig};
use crate::plugins::{Accepted, FailStrategy, FilterKind, Settings, Slot};

#[derive(PartialEq)]
pub(crate) struct Resource {
    pub(crate) name: String,
    /// `None` for a stand-in.
    pub(crate) identity: Option<Accepted>,
    /// It is a stand-in only because Envoy has rejected the plugin.
    pub(crate) follows_refusal: bool,
    pub(super) version: String,
    pub(super) encoded: Any,
    /// For a file. Null if it is relayed.
    filter: Value,
}

impl Resource {
    /// Only local paths will do: while Envoy fetches a remote module, requests bypass the plugin.
    pub(crate) fn plugin(
        name: &str,
        module: &Path,
        settings: &Settings,
        identity: Accepted,
    ) -> Self {
        let filename = module.to_string_lossy().into_owned();
        if let Some(template) = &settings.template {
            return Self::encoded(
                name,
                Some(identity),
                template.with_module(&filename),
                Value::Null,
            );
        }
        let environment = messages::Environment {
            host_env_keys: settings.host_variables.iter().cloned().collect(),
            key_values: settings.variables.clone(),
        };
        // Envoy reuses a VM with the same id and code, and with it the old environment.
        let vm_id = match environment.encode_to_vec() {
            bytes if bytes.is_empty() => name.to_owned(),
            bytes => format!("{name}-{}", &Digest::of(bytes).hex()[..8]),
        };
        let config = messages::PluginConfig {
            name: name.to_owned(),
            root_id: settings.root_id.clone(),
            vm_config: Some(messages::VmConfig {
                vm_id,
                runtime: "envoy.wasm.runtime.v8".into(),
                code: Some(messages::Code {
                    local: Some(messages::LocalFile { filename }),
                    remote: None,
                }),
                configuration: None,
                environment_variables: Some(environment),
            }),
            configuration: (!settings.configuration.is_empty())
                .then(|| Any::new(messages::STRING_VALUE, &settings.configuration)),
            fail_open: false,
            failure_policy: match settings.slot.fail_strategy {
                FailStrategy::Close => messages::FAIL_CLOSED,
                FailStrategy::Open => messages::FAIL_OPEN,
                FailStrategy::Reload => messages::FAIL_RELOAD,
            },
        };
        let [wasm, _] = type_urls(settings.slot.kind);
        Self::new(name, Some(identity), &wasm, &messages::Wasm { config: Some(config) })
    }

    pub(crate) fn stand_in(name: &str, slot: Slot) -> Self {
        let rbac = messages::Rbac {
            rules: (slot.fail_strategy != FailStrategy::Open).then_some(messages::Rules {}),
            stat_prefix: if slot.kind == FilterKind::Network { name.into() } else { String::new() },
        };
        let [_, rbac_type] = type_urls(slot.kind);
        Self::new(name, None, &rbac_type, &rbac)
    }

    /// Replaces the file by a rename, which is all that Envoy notices.
    pub(crate) fn write_to(&self, dir: &Path, even_if_same: bool) -> io::Result<()> {
        let resource =
            json!({"@type": EXTENSION_CONFIG, "name": self.name, "typed_config": self.filter});
        let text =
            format!("{:#}\n", json!({"version_info": self.version, "resources": [resource]}));
        let path = file_in(dir, &self.name);
        if !even_if_same && fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        fs::create_dir_all(dir)?;
        let draft = dir.join(format!(".{}.new", self.name));
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
        fs::rename(draft, path)
    }

    pub(super) fn filter(&self) -> &Value {
        &self.filter
    }

    fn new(
        name: &str,
        identity: Option<Accepted>,
        type_url: &str,
        filter: &(impl Message + Serialize),
    ) -> Self {
        let typed_config = Some(Any::new(type_url, filter));
        let extension = TypedExtensionConfig { name: name.into(), typed_config };
        let mut filter = json!(filter);
        filter["@type"] = type_url.into();
        Self::encoded(name, identity, extension.encode_to_vec(), filter)
    }

    fn encoded(name: &str, identity: Option<Accepted>, value: Vec<u8>, filter: Value) -> Self {
        let version = Digest::of(&value).hex()[..16].to_owned();
        let encoded = Any { type_url: EXTENSION_CONFIG.into(), value };
        Self { name: name.into(), identity, follows_refusal: false, version, encoded, filter }
    }
}

pub(crate) fn file_in(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.json"))
}

/// Of the plugin, and of its stand-in.
pub(super) fn type_urls(kind: FilterKind) -> [String; 2] {
    let family = if kind == FilterKind::Network { "network" } else { "http" };
    ["wasm.v3.Wasm", "rbac.v3.RBAC"]
        .map(|message| format!("type.googleapis.com/envoy.extensions.filters.{family}.{message}"))
}
