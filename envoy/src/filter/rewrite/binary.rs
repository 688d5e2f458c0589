//! Reads and rewrites a Wasm filter that is encoded as binary protobuf.

use std::time::Duration;

use prost::{DecodeError, Message};

use super::{CodeChange, RemoteCode, WasmFilter, is_istio_variable, typed_struct};
use crate::proto::{
    fields::{self, MessageEditor},
    messages::{Any, Wasm, message_name},
};

pub(super) fn read(filter: &[u8]) -> Result<WasmFilter, DecodeError> {
    let config = Wasm::decode(filter)?.config.unwrap_or_default();
    let vm = config.vm_config.unwrap_or_default();
    let environment = vm.environment_variables.unwrap_or_default();
    let remote = vm.code.and_then(|code| code.remote).map(|remote| {
        let uri = remote.http_uri.unwrap_or_default();
        let timeout = uri.timeout.and_then(|timeout| Duration::try_from(timeout).ok());
        RemoteCode { uri: uri.uri, sha256: remote.sha256, timeout }
    });
    Ok(WasmFilter {
        root_id: config.root_id,
        vm_id: vm.vm_id,
        allow_on_headers_stop_iteration: config.allow_on_headers_stop_iteration == Some(true),
        configurations: Some([
            unwrap_configuration(config.configuration)?,
            unwrap_configuration(vm.configuration)?,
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
    const FAILURE_POLICY: [u32; 2] = [5, 7];
    const CODE: u32 = 3;
    const ENVIRONMENT: u32 = 7;
    let remove_istio_variables = |environment: &[u8]| {
        let is_istio_entry = |entry: &[u8]| {
            fields::last(entry, 1).is_ok_and(|key| is_istio_variable(&String::from_utf8_lossy(key)))
        };
        Ok(MessageEditor::filtered(environment, |it| it.tag != 2 || !is_istio_entry(it.contents))?
            .finish())
    };
    let change_code = |code: &[u8]| {
        Ok(match change {
            CodeChange::Keep => code.to_vec(),
            CodeChange::Clear => MessageEditor::without(code, &[1, 2])?.finish(),
            CodeChange::Local(source, _) => {
                MessageEditor::without(code, &[1, 2])?.with(1, source.encode_to_vec()).finish()
            }
        })
    };
    let filter = fields::edit(filter, &VM_CONFIG, |vm| {
        fields::edit(
            &fields::edit(vm, &[ENVIRONMENT], remove_istio_variables)?,
            &[CODE],
            change_code,
        )
    })?;
    let CodeChange::Local(_, Some(policy)) = change else { return Ok(filter) };
    // Later fields override earlier ones, so a back-off that the control plane has set wins.
    fields::edit(&filter, &VM_CONFIG[..1], |config| {
        Ok([policy.encode_to_vec(), MessageEditor::without(config, &FAILURE_POLICY)?.finish()]
            .concat())
    })
}

/// The bytes that the plugin gets. Envoy unwraps these three types, and passes on any other as it is.
fn unwrap_configuration(configuration: Option<Any>) -> Result<Vec<u8>, DecodeError> {
    let Any { type_url, value } = configuration.unwrap_or_default();
    Ok(match message_name(&type_url) {
        "google.protobuf.StringValue" | "google.protobuf.BytesValue" => {
            fields::last(&value, 1)?.to_vec()
        }
        "google.protobuf.Struct" => typed_struct::to_json(&value)?.to_string().into(),
        _ => value.into(),
    })
}
