//! Reads the fields of a Kubernetes resource. No error quotes a value that may be a secret.

use std::{fmt::Display, str::FromStr};

use serde_json::Value;

/// Returns a field, or null if it is absent.
pub(super) fn get<'a>(object: &'a Value, key: &str) -> &'a Value {
    // Keys match loosely, since a `sha256` that went unnoticed would not be checked, and since
    // Istio also accepts the protobuf names, such as `image_pull_policy`.
    let is_key = |name: &str| name.replace('_', "").eq_ignore_ascii_case(key);
    let found = object.as_object().and_then(|fields| fields.iter().find(|(name, _)| is_key(name)));
    found.map_or(&Value::Null, |(_, value)| value)
}

/// Parses a field. Returns `None` if it is absent, or if a template left it empty.
pub(super) fn field<T: FromStr<Err: Display>>(
    object: &Value,
    key: &str,
) -> Result<Option<T>, String> {
    match exact_text(object, key)?.trim() {
        "" => Ok(None),
        text => text.parse().map(Some).map_err(|problem| format!("{key}: {problem}")),
    }
}

/// Returns a string with its spaces. An absent one is empty.
pub(super) fn exact_text<'a>(object: &'a Value, key: &str) -> Result<&'a str, String> {
    match get(object, key) {
        Value::Null => Ok(""),
        Value::String(text) => Ok(text),
        _ => Err(format!("{key} is not a string; put it in quotes")),
    }
}

/// Returns the items of a list. An absent one is empty.
pub(super) fn list<'a>(object: &'a Value, key: &str) -> Result<&'a [Value], String> {
    match get(object, key) {
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        _ => Err(format!("{key} is not a list")),
    }
}

/// Returns a mapping, or null if it is absent.
pub(super) fn mapping<'a>(object: &'a Value, key: &str) -> Result<&'a Value, String> {
    match get(object, key) {
        value @ (Value::Null | Value::Object(_)) => Ok(value),
        _ => Err(format!("{key} is not a mapping of keys to values")),
    }
}

/// Returns a boolean. An absent one is false.
pub(super) fn boolean(object: &Value, key: &str) -> Result<bool, String> {
    match get(object, key) {
        Value::Null => Ok(false),
        value => value.as_bool().ok_or_else(|| format!("{key} is not true or false")),
    }
}
