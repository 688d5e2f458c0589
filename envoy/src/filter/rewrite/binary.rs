//! A Wasm filter in protobuf's own encoding.

use std::time::Duration;

use prost::{DecodeError, Message};

use super::{CodeChange, Filter, Remote, is_istios, json, message_name};
use crate::envoy::{
    fields::{self, Draft},
    messages::{Any, Wasm},
};

pub(super) fn read(filter: &[u8]) -> Result<Filter, DecodeError> {
    let config = Wasm::decode(filter)?.config.unwrap_or_default();
    let vm = config.vm_config.unwrap_or_default();
    let environment = vm.environment_variables.unwrap_or_default();
    let remote = vm.code.and_then(|code| code.remote).map(|remote| {
        let uri = remote.http_uri.unwrap_or_default();
        let timeout = uri.timeout.and_then(|timeout| Duration::try_from(timeout).ok());
        Remote { uri: uri.uri, sha256: remote.sha256, timeout }
    });
    Ok(Filter {
        root_id: config.root_id,
        vm_id: vm.vm_id,
        allow_on_headers_stop_iteration: config.allow_on_headers_stop_iteration == Some(true),
        configurations: Some([
            as_plugin_gets(config.configuration)?,
            as_plugin_gets(vm.configuration)?,
        ]),
        variables: environment.key_values,
        host_variables: environment.host_env_keys.into_iter().collect(),
        failure_policy: config.failure_policy,
        fail_open: config.fail_open,
        remote,
    })
}

pub(super) fn rewrite(filter: &[u8], change: CodeChange<'_>) -> Result<Vec<u8>, DecodeError> {
    const VM_CONFIG: [u32; 2] = [1, 3];
    const POLICY: [u32; 2] = [5, 7];
    const CODE: u32 = 3;
    const ENVIRONMENT: u32 = 7;
    let scrub = |environment: &[u8]| {
        let is_istios_entry = |entry: &[u8]| {
            fields::last(entry, 1).is_ok_and(|key| is_istios(&String::from_utf8_lossy(key)))
        };
        Ok(Draft::keeping(environment, |it| it.tag != 2 || !is_istios_entry(it.contents))?.finish())
    };
    let recode = |code: &[u8]| {
        Ok(match change {
            CodeChange::Keep => code.to_vec(),
            CodeChange::Clear => Draft::without(code, &[1, 2])?.finish(),
            CodeChange::Local(source, _) => {
                Draft::without(code, &[1, 2])?.with(1, source.encode_to_vec()).finish()
            }
        })
    };
    let filter = fields::edit(filter, &VM_CONFIG, |vm| {
        fields::edit(&fields::edit(vm, &[ENVIRONMENT], scrub)?, &[CODE], recode)
    })?;
    let CodeChange::Local(_, Some(policy)) = change else { return Ok(filter) };
    // Protobuf merges what follows into what came before, so the control plane's back-off wins.
    fields::edit(&filter, &VM_CONFIG[..1], |config| {
        Ok([policy.encode_to_vec(), Draft::without(config, &POLICY)?.finish()].concat())
    })
}

/// Envoy unwraps these three types, and passes on any other as it is.
fn as_plugin_gets(configuration: Option<Any>) -> Result<Vec<u8>, DecodeError> {
    let Any { type_url, value } = configuration.unwrap_or_default();
    Ok(match message_name(&type_url) {
        "google.protobuf.StringValue" | "google.protobuf.BytesValue" => {
            fields::last(&value, 1)?.to_vec()
        }
        "google.protobuf.Struct" => json::decode(&value)?.to_string().into(),
        _ => value,
    })
}
