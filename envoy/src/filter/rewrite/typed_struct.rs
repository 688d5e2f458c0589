//! Reads and rewrites a Wasm filter that is encoded as JSON inside a `TypedStruct`. Each field may
//! be spelled in snake case or in camel case.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use prost::{DecodeError, Message};
use prost_types::{Struct, value::Kind};
use serde_json::{Value, json};

use super::{CodeChange, RemoteCode, WasmFilter, is_istio_variable};
use crate::proto::messages::{FAIL_CLOSED, FAIL_OPEN, FAIL_RELOAD, UNSPECIFIED, message_name};

pub(super) fn read(filter: &[u8]) -> Result<WasmFilter, String> {
    let filter = to_json(filter).map_err(|error| error.to_string())?;
    let config = field(&filter, "config")?;
    let vm = field(config, "vm_config")?;
    let (environment, remote) =
        (field(vm, "environment_variables")?, field(field(vm, "code")?, "remote")?);
    let variables = field(environment, "key_values")?;
    let names = object(variables, "key_values")?.into_iter().flat_map(|all| all.keys());
    let variables = names.map(|name| Ok((name.clone(), string(&variables[name], "key_values")?)));
    let host_variables = field(environment, "host_env_keys")?.as_array().into_iter().flatten();
    let policy = match field(config, "failure_policy")? {
        name if name == "FAIL_OPEN" => FAIL_OPEN,
        name if name == "FAIL_RELOAD" => FAIL_RELOAD,
        name if name.is_null() || name == "UNSPECIFIED" => UNSPECIFIED,
        other => other.as_i64().and_then(|it| it.try_into().ok()).unwrap_or(FAIL_CLOSED),
    };
    let configurations = unwrap_configuration(field(config, "configuration")?)
        .zip(unwrap_configuration(field(vm, "configuration")?));
    Ok(WasmFilter {
        root_id: string_field(config, "root_id")?,
        vm_id: string_field(vm, "vm_id")?,
        allow_on_headers_stop_iteration: *field(config, "allow_on_headers_stop_iteration")? == true,
        configurations: configurations.map(Into::into),
        variables: variables.collect::<Result<_, String>>()?,
        host_variables: host_variables
            .map(|it| string(it, "host_env_keys"))
            .collect::<Result<_, _>>()?,
        failure_policy: policy,
        fail_open: *field(config, "fail_open")? == true,
        remote: (!remote.is_null()).then(|| read_remote(remote)).transpose()?,
    })
}

fn read_remote(remote: &Value) -> Result<RemoteCode, String> {
    let uri = field(remote, "http_uri")?;
    let seconds = string_field(uri, "timeout")?.strip_suffix('s').and_then(|it| it.parse().ok());
    let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Ok(RemoteCode {
        uri: string_field(uri, "uri")?,
        sha256: string_field(remote, "sha256")?,
        timeout,
    })
}

pub(super) fn rewrite(filter: &[u8], change: CodeChange<'_>) -> Result<Vec<u8>, DecodeError> {
    let mut filter = Struct::decode(filter)?;
    if let Some(vm) = child_mut(&mut filter, "config").and_then(|it| child_mut(it, "vm_config")) {
        let environment = child_mut(vm, "environment_variables");
        if let Some(variables) = environment.and_then(|it| child_mut(it, "key_values")) {
            variables.fields.retain(|name, _| !is_istio_variable(name));
        }
        if let Some(code) = child_mut(vm, "code").filter(|_| !matches!(change, CodeChange::Keep)) {
            code.fields
                .retain(|name, _| !names_field(name, "remote") && !names_field(name, "local"));
            if let CodeChange::Local(source, _) = change {
                code.fields.insert("local".into(), from_json(&json!(source)));
            }
        }
    }
    if let (Some(config), CodeChange::Local(_, Some(policy))) =
        (child_mut(&mut filter, "config"), change)
    {
        let (fields, policy) = (&mut config.fields, json!(policy));
        fields.retain(|name, _| {
            !names_field(name, "fail_open") && !names_field(name, "failure_policy")
        });
        for name in ["fail_open", "failure_policy", "reload_config"] {
            if !policy[name].is_null() && !fields.keys().any(|key| names_field(key, name)) {
                fields.insert(name.into(), from_json(&policy[name]));
            }
        }
    }
    Ok(filter.encode_to_vec())
}

/// Converts JSON to a `Struct`'s value. The rewrite inserts only objects, strings and booleans.
fn from_json(json: &Value) -> prost_types::Value {
    let kind = match json {
        Value::Object(object) => Kind::StructValue(Struct {
            fields: object.iter().map(|(name, value)| (name.clone(), from_json(value))).collect(),
        }),
        Value::Bool(is) => Kind::BoolValue(*is),
        other => Kind::StringValue(other.as_str().unwrap_or_default().into()),
    };
    kind.into()
}

/// Converts an encoded `Struct` to JSON.
pub(super) fn to_json(message: &[u8]) -> Result<Value, DecodeError> {
    fn convert(kind: Option<Kind>) -> Value {
        match kind {
            None | Some(Kind::NullValue(_)) => Value::Null,
            // Protobuf prints `1`, and a plugin may refuse `1.0`.
            Some(Kind::NumberValue(number)) if number.fract() == 0.0 && number.abs() < 1e15 => {
                (number as i64).into()
            }
            Some(Kind::NumberValue(number)) => number.into(),
            Some(Kind::StringValue(text)) => text.into(),
            Some(Kind::BoolValue(is)) => is.into(),
            Some(Kind::ListValue(list)) => {
                list.values.into_iter().map(|it| convert(it.kind)).collect()
            }
            Some(Kind::StructValue(object)) => {
                object.fields.into_iter().map(|(name, it)| (name, convert(it.kind))).collect()
            }
        }
    }
    Ok(convert(Some(Kind::StructValue(Struct::decode(message)?))))
}

/// The bytes that the plugin gets, or `None` for a message type that only Envoy can encode.
fn unwrap_configuration(configuration: &Value) -> Option<Vec<u8>> {
    let value = &configuration["value"];
    match message_name(configuration["@type"].as_str().unwrap_or_default()) {
        "" => Some(Vec::new()),
        "google.protobuf.StringValue" => Some(value.as_str()?.into()),
        "google.protobuf.BytesValue" => STANDARD.decode(value.as_str()?).ok(),
        "google.protobuf.Struct" => Some(value.to_string().into()),
        _ => None,
    }
}

/// Returns null for an absent field. A field in both spellings is an error, because the second
/// could hide a secret from the rewrite.
fn field<'a>(parent: &'a Value, name: &str) -> Result<&'a Value, String> {
    let all = object(parent, &format!("what holds {name}"))?.into_iter().flatten();
    match all.filter(|(key, _)| names_field(key, name)).collect::<Vec<_>>()[..] {
        [] => Ok(&Value::Null),
        [(_, value)] => Ok(value),
        _ => Err(format!("{name} is given twice")),
    }
}

fn object<'a>(
    value: &'a Value,
    what: &str,
) -> Result<Option<&'a serde_json::Map<String, Value>>, String> {
    let is_valid = value.is_object() || value.is_null();
    is_valid.then(|| value.as_object()).ok_or_else(|| format!("{what} is not an object"))
}

fn string_field(parent: &Value, name: &str) -> Result<String, String> {
    string(field(parent, name)?, name)
}

fn string(value: &Value, name: &str) -> Result<String, String> {
    let text = if value.is_null() { Some("") } else { value.as_str() };
    text.map(Into::into).ok_or_else(|| format!("{name} holds something other than a string"))
}

fn child_mut<'a>(parent: &'a mut Struct, name: &str) -> Option<&'a mut Struct> {
    let (_, value) = parent.fields.iter_mut().find(|(key, _)| names_field(key, name))?;
    match &mut value.kind {
        Some(Kind::StructValue(object)) => Some(object),
        _ => None,
    }
}

/// Whether `key` is the snake case `name` in either spelling.
fn names_field(key: &str, name: &str) -> bool {
    key == name || key.eq_ignore_ascii_case(&name.replace('_', ""))
}
