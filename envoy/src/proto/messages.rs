//! The fields of Envoy's filter configuration that we set or read, for both protobuf and JSON.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use prost::Message;
use serde::{Serialize, Serializer};

use super::fields;
use crate::plugins::FailStrategy;

#[derive(Clone, PartialEq, Eq, Message)]
#[prost(skip_debug)]
pub(super) struct Any {
    #[prost(string, tag = "1")]
    pub(super) type_url: String,
    #[prost(bytes, tag = "2")]
    pub(super) value: Vec<u8>,
}

impl Any {
    pub(super) fn new(type_url: &str, message: &impl Message) -> Self {
        Self { type_url: type_url.into(), value: message.encode_to_vec() }
    }
}

#[derive(Message)]
#[prost(skip_debug)]
pub(super) struct TypedExtensionConfig {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(message, tag = "2")]
    pub(super) typed_config: Option<Any>,
}

/// The HTTP and the network filter have the same fields.
#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(super) struct Wasm {
    #[prost(message, tag = "1")]
    pub(super) config: Option<PluginConfig>,
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(super) struct PluginConfig {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(string, tag = "2")]
    pub(super) root_id: String,
    #[prost(message, tag = "3")]
    pub(super) vm_config: Option<VmConfig>,
    /// Ours is always a `StringValue`, which Envoy passes on bare.
    #[prost(message, tag = "4")]
    #[serde(serialize_with = "string_value", skip_serializing_if = "Option::is_none")]
    pub(super) configuration: Option<Any>,
    #[prost(bool, tag = "5")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) fail_open: bool,
    #[prost(int32, tag = "7")]
    #[serde(serialize_with = "failure_policy", skip_serializing_if = "is_unspecified")]
    pub(super) failure_policy: i32,
    #[prost(message, tag = "8")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reload_config: Option<ReloadConfig>,
    /// A `BoolValue`.
    #[prost(message, tag = "9")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) allow_on_headers_stop_iteration: Option<bool>,
}

impl PluginConfig {
    /// With only the fields that say what follows a crash.
    pub(super) fn failing(strategy: FailStrategy) -> Self {
        // Envoy's default of a second would answer 503 for that long after each crash.
        let base_interval = Some(prost_types::Duration { seconds: 0, nanos: 10_000_000 });
        match strategy {
            FailStrategy::Close => Self { failure_policy: FAIL_CLOSED, ..Self::default() },
            // Under `failure_policy: FAIL_OPEN`, the request that crashes it still gets a 503.
            FailStrategy::Open => Self { fail_open: true, ..Self::default() },
            FailStrategy::Reload => Self {
                failure_policy: FAIL_RELOAD,
                reload_config: Some(ReloadConfig { backoff: Some(Backoff { base_interval }) }),
                ..Self::default()
            },
        }
    }
}

#[derive(Message, Serialize)]
pub(super) struct ReloadConfig {
    #[prost(message, tag = "1")]
    backoff: Option<Backoff>,
}

#[derive(Message, Serialize)]
struct Backoff {
    #[prost(message, tag = "1")]
    #[serde(serialize_with = "duration")]
    base_interval: Option<prost_types::Duration>,
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(super) struct VmConfig {
    #[prost(string, tag = "1")]
    pub(super) vm_id: String,
    #[prost(string, tag = "2")]
    pub(super) runtime: String,
    #[prost(message, tag = "3")]
    pub(super) code: Option<Code>,
    #[prost(message, tag = "4")]
    #[serde(serialize_with = "string_value", skip_serializing_if = "Option::is_none")]
    pub(super) configuration: Option<Any>,
    #[prost(message, tag = "7")]
    pub(super) environment_variables: Option<Environment>,
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(super) struct Code {
    #[prost(message, tag = "1")]
    pub(super) local: Option<DataSource>,
    #[prost(message, tag = "2")]
    #[serde(skip)]
    pub(super) remote: Option<RemoteFile>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(super) struct RemoteFile {
    #[prost(message, tag = "1")]
    pub(super) http_uri: Option<HttpUri>,
    #[prost(string, tag = "2")]
    pub(super) sha256: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(super) struct HttpUri {
    #[prost(string, tag = "1")]
    pub(super) uri: String,
    #[prost(message, tag = "3")]
    pub(super) timeout: Option<prost_types::Duration>,
}

/// One of the two fields is set.
#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(super) struct DataSource {
    #[prost(string, tag = "1")]
    #[serde(skip_serializing_if = "String::is_empty")]
    filename: String,
    #[prost(bytes, tag = "2")]
    #[serde(serialize_with = "base64", skip_serializing_if = "Vec::is_empty")]
    inline_bytes: Vec<u8>,
}

impl DataSource {
    pub(super) fn file(path: &Path) -> Self {
        Self { filename: path.to_string_lossy().into_owned(), inline_bytes: Vec::new() }
    }

    pub(super) fn inline(inline_bytes: Vec<u8>) -> Self {
        Self { filename: String::new(), inline_bytes }
    }
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(super) struct Environment {
    #[prost(string, repeated, tag = "1")]
    pub(super) host_env_keys: Vec<String>,
    #[prost(btree_map = "string, string", tag = "2")]
    pub(super) key_values: BTreeMap<String, String>,
}

/// With empty rules it denies all, and with none it allows all.
#[derive(Message, Serialize)]
pub(super) struct Rbac {
    #[prost(message, tag = "1")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rules: Option<Rules>,
    /// For the network filter only.
    #[prost(string, tag = "3")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) stat_prefix: String,
}

#[derive(Message, Serialize)]
pub(super) struct Rules {}

fn string_value<S: Serializer>(any: &Option<Any>, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct StringValue<'a> {
        #[serde(rename = "@type")]
        type_url: &'a str,
        value: Option<&'a str>,
    }
    let value = any.as_ref().and_then(|any| str::from_utf8(fields::last(&any.value, 1).ok()?).ok());
    StringValue { type_url: STRING_VALUE, value }.serialize(serializer)
}

fn failure_policy<S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(if *number == FAIL_RELOAD { "FAIL_RELOAD" } else { "FAIL_CLOSED" })
}

fn is_unspecified(failure_policy: &i32) -> bool {
    *failure_policy == UNSPECIFIED
}

fn duration<S: Serializer>(
    duration: &Option<prost_types::Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&duration.unwrap_or_default())
}

fn base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD.encode(bytes))
}

pub(super) const UNSPECIFIED: i32 = 0;
pub(super) const FAIL_RELOAD: i32 = 1;
pub(super) const FAIL_CLOSED: i32 = 2;
pub(super) const FAIL_OPEN: i32 = 3;
pub(super) const STRING_VALUE: &str = "type.googleapis.com/google.protobuf.StringValue";
pub(super) const EXTENSION_CONFIG: &str =
    "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig";
