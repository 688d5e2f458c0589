//! The filter that Envoy gets for a plugin.

use std::{path::PathBuf, sync::Arc};

use larder_cache::{Digest, MarkedCopy};
use prost::Message;
use serde_json::{Value, json};

use super::messages::{
    self, Any, DataSource, EXTENSION_CONFIG, PluginConfig, TypedExtensionConfig,
};
use crate::plugins::{
    Accepted, FailStrategy, FilterKind, ReplaceRule, Settings, Slot, VersionLabel,
};

#[derive(Clone, PartialEq)]
pub(crate) struct Resource {
    pub(crate) name: String,
    /// These two are `None` for a stand-in.
    pub(crate) identity: Option<Accepted>,
    pub(crate) label: Option<VersionLabel>,
    /// The file that Envoy loads, unless the code is inside the filter.
    pub(crate) copy: Option<MarkedCopy>,
    /// It is a stand-in only because Envoy has rejected the plugin.
    pub(crate) follows_refusal: bool,
    pub(crate) rule: ReplaceRule,
    pub(super) version: String,
    pub(super) encoded: Arc<Any>,
}

/// Where Envoy finds a module. It is never remote: while Envoy fetches one, requests bypass the plugin.
pub(crate) enum ModuleCode {
    Copy(MarkedCopy),
    Path(PathBuf),
    Inline(Vec<u8>),
}

impl Resource {
    pub(crate) fn plugin(
        name: &str,
        code: ModuleCode,
        settings: &Settings,
        identity: Accepted,
    ) -> Self {
        let (source, copy) = match code {
            ModuleCode::Copy(copy) => (DataSource::file(copy.path()), Some(copy)),
            ModuleCode::Path(path) => (DataSource::file(&path), None),
            ModuleCode::Inline(bytes) => (DataSource::inline(bytes), None),
        };
        let resource = match &settings.template {
            Some(template) => Self::encoded(name, template.with_module(&source)),
            None => Self::wasm(name, source, settings),
        };
        Self { identity: Some(identity), copy, ..resource }
    }

    /// What takes the place of a plugin that has no version to run.
    pub(crate) fn stand_in(name: &str, slot: Slot) -> Self {
        let denies = slot.fail_strategy != FailStrategy::Open;
        if denies && slot.kind == FilterKind::Network {
            // The RBAC filter decides at the client's first byte, so a server that speaks first
            // would be heard.
            let slot = Slot { fail_strategy: FailStrategy::Close, ..slot };
            let settings = Settings { slot, ..Settings::default() };
            return Self::wasm(name, DataSource::inline(CLOSE_CONNECTION.into()), &settings);
        }
        let rbac = messages::Rbac {
            rules: denies.then_some(messages::Rules {}),
            stat_prefix: if slot.kind == FilterKind::Network { name.into() } else { String::new() },
        };
        let [_, rbac_type] = type_urls(slot.kind);
        Self::new(name, &rbac_type, rbac)
    }

    /// Of all that Envoy gets.
    pub(crate) fn digest(&self) -> Digest {
        Digest::of(&self.encoded.value)
    }

    pub(crate) fn runs(&self, version: &VersionLabel) -> bool {
        self.label.is_some_and(|label| label.is_same_version(version))
    }

    /// Whether an Envoy that runs that version is better off without this resource.
    pub(crate) fn leaves_alone(&self, running: &VersionLabel) -> bool {
        self.rule.leaves_alone(self.label.as_ref(), running)
    }

    /// Whether Envoy can tell it from that one.
    pub(crate) fn differs_from(&self, other: &Self) -> bool {
        (&self.version, &self.label) != (&other.version, &other.label)
    }

    /// The filter of a declared plugin or a stand-in, as JSON.
    pub(super) fn filter(&self) -> Value {
        let extension = TypedExtensionConfig::decode(&self.encoded.value[..]).unwrap_or_default();
        let Any { type_url, value } = extension.typed_config.unwrap_or_default();
        let mut filter = match type_url.ends_with(".RBAC") {
            true => json!(messages::Rbac::decode(&{ value }[..]).unwrap_or_default()),
            false => {
                let wasm = messages::Wasm::decode(&{ value }[..]).unwrap_or_default();
                json!(wasm)
            }
        };
        filter["@type"] = type_url.into();
        filter
    }

    fn wasm(name: &str, source: DataSource, settings: &Settings) -> Self {
        let text =
            |text: &String| (!text.is_empty()).then(|| Any::new(messages::STRING_VALUE, text));
        let config = PluginConfig {
            name: name.to_owned(),
            root_id: settings.root_id.clone(),
            vm_config: Some(messages::VmConfig {
                vm_id: settings.vm_id(name),
                runtime: "envoy.wasm.runtime.v8".into(),
                code: Some(messages::Code { local: Some(source), remote: None }),
                configuration: text(&settings.vm_configuration),
                environment_variables: Some(messages::Environment {
                    host_env_keys: settings.host_variables.iter().cloned().collect(),
                    key_values: settings.variables.clone(),
                }),
            }),
            configuration: text(&settings.configuration),
            allow_on_headers_stop_iteration: settings
                .allow_on_headers_stop_iteration
                .then_some(true),
            ..PluginConfig::failing(settings.slot.fail_strategy)
        };
        let [wasm, _] = type_urls(settings.slot.kind);
        Self::new(name, &wasm, messages::Wasm { config: Some(config) })
    }

    /// Each step drops its input, since the settings may take megabytes.
    fn new(name: &str, type_url: &str, filter: impl Message) -> Self {
        let typed_config = Some(Any::new(type_url, &{ filter }));
        let value = TypedExtensionConfig { name: name.into(), typed_config }.encode_to_vec();
        Self::encoded(name, value)
    }

    fn encoded(name: &str, value: Vec<u8>) -> Self {
        Self {
            name: name.into(),
            identity: None,
            label: None,
            copy: None,
            follows_refusal: false,
            rule: ReplaceRule::default(),
            version: Digest::of(&value).hex()[..16].to_owned(),
            encoded: Arc::new(Any { type_url: EXTENSION_CONFIG.into(), value }),
        }
    }
}

/// Of the Wasm filter and of the RBAC filter.
pub(super) fn type_urls(kind: FilterKind) -> [String; 2] {
    let family = if kind == FilterKind::Network { "network" } else { "http" };
    ["wasm.v3.Wasm", "rbac.v3.RBAC"]
        .map(|message| format!("type.googleapis.com/envoy.extensions.filters.{family}.{message}"))
}

/// A plugin that closes each new connection before the next filter sees it. The test below has its text.
const CLOSE_CONNECTION: &[u8] = b"\0asm\x01\0\0\0\
    \x01\x10\x03\x60\x01\x7f\x01\x7f\x60\0\0\x60\x03\x7f\x7f\x7f\x01\x7f\
    \x02\x1a\x01\x03env\x12proxy_close_stream\0\0\
    \x03\x05\x04\x01\0\0\x02\
    \x05\x03\x01\0\0\
    \x07\x7b\x06\x06memory\x02\0\x17proxy_abi_version_0_2_1\0\x01\x06malloc\0\x02\
    \x17proxy_on_new_connection\0\x03\x18proxy_on_downstream_data\0\x04\x16proxy_on_upstream_data\0\x04\
    \x0a\x18\x04\x02\0\x0b\x04\0\x41\0\x0b\x09\0\x41\x02\x10\0\x1a\x41\x01\x0b\x04\0\x41\x01\x0b";

#[cfg(test)]
mod tests {
    #[test]
    fn the_network_stand_in_is_this_module() {
        let text = r#"(module
          (import "env" "proxy_close_stream" (func (param i32) (result i32)))
          (memory (export "memory") 0)
          (func (export "proxy_abi_version_0_2_1"))
          (func (export "malloc") (param i32) (result i32) i32.const 0)
          ;; Close the downstream, and stop.
          (func (export "proxy_on_new_connection") (param i32) (result i32)
            (drop (call 0 (i32.const 2))) i32.const 1)
          (func (export "proxy_on_downstream_data") (export "proxy_on_upstream_data")
            (param i32 i32 i32) (result i32) i32.const 1))"#;
        assert_eq!(super::CLOSE_CONNECTION, larder_testkit::wasm::wat(text));
    }
}
