//! Encodes the filter that Envoy gets for a plugin, as a `TypedExtensionConfig`.
//!
//! A plugin's settings may take megabytes. So each step here drops its input as soon as it can,
//! which is what `&{ value }` does.

use bytes::Bytes;
use larder_plugins::{FailStrategy, FilterKind, FilterSlot, ModuleCode, Settings};
use prost::Message;
use serde_json::{Value, json};

use super::{rbac_type_url, rewrite::template, wasm_type_url};
use crate::proto::messages::{self, Any, DataSource, PluginConfig, TypedExtensionConfig};

/// Encodes a Wasm filter. Its code is always local, because requests bypass a plugin while Envoy
/// fetches remote code.
pub(crate) fn plugin(name: &str, code: ModuleCode, settings: &Settings) -> Vec<u8> {
    let source = match code {
        ModuleCode::File(path) => DataSource::file(&path),
        ModuleCode::Inline(bytes) => DataSource::inline(bytes),
    };
    match &settings.template {
        Some(template) => template::with_module(template, &source),
        None => wasm_filter(name, source, settings),
    }
}

/// Encodes the stand-in: the filter that Envoy gets while a plugin has no version to run. It
/// allows all traffic if the plugin fails open, and otherwise denies all.
pub(crate) fn stand_in(name: &str, slot: FilterSlot) -> Vec<u8> {
    let denies = slot.fail_strategy != FailStrategy::Open;
    if denies && slot.kind == FilterKind::Network {
        // The RBAC filter decides only at the client's first byte, so the data of a server that
        // sends first would reach the client.
        let slot = FilterSlot { fail_strategy: FailStrategy::Close, ..slot };
        let settings = Settings { slot, ..Settings::default() };
        return wasm_filter(name, DataSource::inline(CLOSE_CONNECTION.into()), &settings);
    }
    let rbac = messages::Rbac {
        rules: denies.then_some(messages::Rules {}),
        stat_prefix: if slot.kind == FilterKind::Network { name.into() } else { String::new() },
    };
    extension_config(name, rbac_type_url(slot.kind), rbac)
}

/// Takes the filter out of its encoded `TypedExtensionConfig`.
pub(crate) fn typed_config(encoded: Bytes) -> Any {
    TypedExtensionConfig::decode(encoded).unwrap_or_default().typed_config.unwrap_or_default()
}

/// Converts the filter of a declared plugin or a stand-in to JSON.
pub(crate) fn to_json(Any { type_url, value }: Any) -> Value {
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

fn wasm_filter(name: &str, source: DataSource, settings: &Settings) -> Vec<u8> {
    let text = |text: &String| (!text.is_empty()).then(|| Any::new(messages::STRING_VALUE, text));
    let config = PluginConfig {
        name: name.to_owned(),
        root_id: settings.root_id.clone(),
        vm_config: Some(messages::VmConfig {
            vm_id: settings.declared_vm_id(name),
            runtime: "envoy.wasm.runtime.v8".into(),
            code: Some(messages::AsyncDataSource { local: Some(source), remote: None }),
            configuration: text(&settings.vm_configuration),
            environment_variables: Some(messages::EnvironmentVariables {
                host_env_keys: settings.host_variables.iter().cloned().collect(),
                key_values: settings.variables.clone(),
            }),
        }),
        configuration: text(&settings.configuration),
        allow_on_headers_stop_iteration: settings.allow_on_headers_stop_iteration.then_some(true),
        ..PluginConfig::with_fail_strategy(settings.slot.fail_strategy)
    };
    let wasm = messages::Wasm { config: Some(config) };
    extension_config(name, wasm_type_url(settings.slot.kind), wasm)
}

fn extension_config(name: &str, type_url: &str, filter: impl Message) -> Vec<u8> {
    let typed_config = Some(Any::new(type_url, &{ filter }));
    TypedExtensionConfig { name: name.into(), typed_config }.encode_to_vec()
}

/// A module that closes each new connection before the next filter sees it. The test below has its
/// source text.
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
