//! A Wasm filter inside a `TypedStruct`, whose fields have either of their two JSON names.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use prost::{DecodeError, Message};
use prost_types::{Struct, value::Kind};
use serde_json::{Value, json};

use super::{CodeChange, Filter, Remote, is_istios, message_name};
use crate::envoy::messages::{FAIL_CLOSED, FAIL_OPEN, FAIL_RELOAD, UNSPECIFIED};

pub(super) fn read(filter: &[u8]) -> Result<Filter, String> {
    let filter = decode(filter).map_err(|error| error.to_string())?;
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
    let configurations = as_plugin_gets(field(config, "configuration")?)
        .zip(as_plugin_gets(field(vm, "configuration")?));
    Ok(Filter {
        root_id: text(config, "root_id")?,
        vm_id: text(vm, "vm_id")?,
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

fn read_remote(remote: &Value) -> Result<Remote, String> {
    let uri = field(remote, "http_uri")?;
    let seconds = text(uri, "timeout")?.strip_suffix('s').and_then(|it| it.parse().ok());
    let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Ok(Remote { uri: text(uri, "uri")?, sha256: text(remote, "sha256")?, timeout })
}

pub(super) fn rewrite(filter: &[u8], change: CodeChange<'_>) -> Result<Vec<u8>, DecodeError> {
    let mut filter = Struct::decode(filter)?;
    if let Some(vm) = inside(&mut filter, "config").and_then(|it| inside(it, "vm_config")) {
        let environment = inside(vm, "environment_variables");
        if let Some(variables) = environment.and_then(|it| inside(it, "key_values")) {
            variables.fields.retain(|name, _| !is_istios(name));
        }
        if let Some(code) = inside(vm, "code").filter(|_| !matches!(change, CodeChange::Keep)) {
            code.fields
                .retain(|name, _| !is_spelling(name, "remote") && !is_spelling(name, "local"));
            if let CodeChange::Local(source, _) = change {
                code.fields.insert("local".into(), encode(&json!(source)));
            }
        }
    }
    if let (Some(config), CodeChange::Local(_, Some(policy))) =
        (inside(&mut filter, "config"), change)
    {
        let (fields, policy) = (&mut config.fields, json!(policy));
        fields.retain(|name, _| {
            !is_spelling(name, "fail_open") && !is_spelling(name, "failure_policy")
        });
        for name in ["fail_open", "failure_policy", "reload_config"] {
            if !policy[name].is_null() && !fields.keys().any(|key| is_spelling(key, name)) {
                fields.insert(name.into(), encode(&policy[name]));
            }
        }
    }
    Ok(filter.encode_to_vec())
}

/// JSON as a `Struct`'s value. Ours has only objects, strings and booleans.
fn encode(json: &Value) -> prost_types::Value {
    let kind = match json {
        Value::Object(object) => Kind::StructValue(Struct {
            fields: object.iter().map(|(name, value)| (name.clone(), encode(value))).collect(),
        }),
        Value::Bool(is) => Kind::BoolValue(*is),
        other => Kind::StringValue(other.as_str().unwrap_or_default().into()),
    };
    kind.into()
}

/// A `Struct` as JSON.
pub(super) fn decode(message: &[u8]) -> Result<Value, DecodeError> {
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

fn as_plugin_gets(configuration: &Value) -> Option<Vec<u8>> {
    let value = &configuration["value"];
    match message_name(configuration["@type"].as_str().unwrap_or_default()) {
        "" => Some(Vec::new()),
        "google.protobuf.StringValue" => Some(value.as_str()?.into()),
        "google.protobuf.BytesValue" => STANDARD.decode(value.as_str()?).ok(),
        "google.protobuf.Struct" => Some(value.to_string().into()),
        _ => None,
    }
}

/// Null if it is absent. Both spellings at once could hide a secret from the rewrite.
fn field<'a>(parent: &'a Value, name: &str) -> Result<&'a Value, String> {
    let all = object(parent, &format!("what holds {name}"))?.into_iter().flatten();
    match all.filter(|(key, _)| is_spelling(key, name)).collect::<Vec<_>>()[..] {
        [] => Ok(&Value::Null),
        [(_, value)] => Ok(value),
        _ => Err(format!("{name} is given twice")),
    }
}

fn object<'a>(
    value: &'a Value,
    what: &str,
) -> Result<Option<&'a serde_json::Map<String, Value>>, String> {
    let is_fine = value.is_object() || value.is_null();
    is_fine.then(|| value.as_object()).ok_or_else(|| format!("{what} is not an object"))
}

fn text(parent: &Value, name: &str) -> Result<String, String> {
    string(field(parent, name)?, name)
}

fn string(value: &Value, name: &str) -> Result<String, String> {
    let text = if value.is_null() { Some("") } else { value.as_str() };
    text.map(Into::into).ok_or_else(|| format!("{name} holds something other than a string"))
}

fn inside<'a>(parent: &'a mut Struct, name: &str) -> Option<&'a mut Struct> {
    let (_, value) = parent.fields.iter_mut().find(|(key, _)| is_spelling(key, name))?;
    match &mut value.kind {
        Some(Kind::StructValue(object)) => Some(object),
        _ => None,
    }
}

fn is_spelling(key: &str, name: &str) -> bool {
    key == name || key.eq_ignore_ascii_case(&name.replace('_', ""))
}
