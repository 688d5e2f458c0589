//! Envoy's filter messages as protobuf and as JSON, with only the fields that the sidecar uses.
//!
//! Messages that may hold a secret have no `Debug`.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use larder_plugins::FailStrategy;
use prost::Message;
use serde::{Serialize, Serializer};

use super::fields;

#[derive(Clone, PartialEq, Eq, Message)]
#[prost(skip_debug)]
pub(crate) struct Any {
    #[prost(string, tag = "1")]
    pub(crate) type_url: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) value: Bytes,
}

impl Any {
    pub(crate) fn new(type_url: &str, message: &impl Message) -> Self {
        Self { type_url: type_url.into(), value: message.encode_to_vec().into() }
    }
}

/// The last segment of a type URL. Protobuf ignores the rest.
pub(crate) fn message_name(type_url: &str) -> &str {
    type_url.rsplit('/').next().unwrap_or_default()
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct TypedExtensionConfig {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(message, tag = "2")]
    pub(crate) typed_config: Option<Any>,
}

/// The HTTP or the network Wasm filter. Both have the same fields.
#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(crate) struct Wasm {
    #[prost(message, tag = "1")]
    pub(crate) config: Option<PluginConfig>,
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(crate) struct PluginConfig {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) root_id: String,
    #[prost(message, tag = "3")]
    pub(crate) vm_config: Option<VmConfig>,
    /// A declared plugin's is always a `StringValue`, which Envoy unwraps for the plugin.
    #[prost(message, tag = "4")]
    #[serde(serialize_with = "string_value", skip_serializing_if = "Option::is_none")]
    pub(crate) configuration: Option<Any>,
    #[prost(bool, tag = "5")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) fail_open: bool,
    #[prost(int32, tag = "7")]
    #[serde(serialize_with = "failure_policy", skip_serializing_if = "is_unspecified")]
    pub(crate) failure_policy: i32,
    #[prost(message, tag = "8")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reload_config: Option<ReloadConfig>,
    /// In protobuf, this is a `BoolValue`.
    #[prost(message, tag = "9")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) allow_on_headers_stop_iteration: Option<bool>,
}

impl PluginConfig {
    /// Sets only the fields that say what Envoy does after the plugin crashes.
    pub(crate) fn with_fail_strategy(strategy: FailStrategy) -> Self {
        // Envoy's default of a second would answer 503 for that long after each crash.
        let base_interval = Some(prost_types::Duration { seconds: 0, nanos: 10_000_000 });
        match strategy {
            FailStrategy::Close => Self { failure_policy: FAIL_CLOSED, ..Self::default() },
            // Under `failure_policy: FAIL_OPEN`, the request that crashes the plugin gets a 503.
            FailStrategy::Open => Self { fail_open: true, ..Self::default() },
            FailStrategy::Reload => Self {
                failure_policy: FAIL_RELOAD,
                reload_config: Some(ReloadConfig {
                    backoff: Some(BackoffStrategy { base_interval }),
                }),
                ..Self::default()
            },
        }
    }
}

#[derive(Message, Serialize)]
pub(crate) struct ReloadConfig {
    #[prost(message, tag = "1")]
    backoff: Option<BackoffStrategy>,
}

#[derive(Message, Serialize)]
struct BackoffStrategy {
    #[prost(message, tag = "1")]
    #[serde(serialize_with = "duration")]
    base_interval: Option<prost_types::Duration>,
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(crate) struct VmConfig {
    #[prost(string, tag = "1")]
    pub(crate) vm_id: String,
    #[prost(string, tag = "2")]
    pub(crate) runtime: String,
    #[prost(message, tag = "3")]
    pub(crate) code: Option<AsyncDataSource>,
    #[prost(message, tag = "4")]
    #[serde(serialize_with = "string_value", skip_serializing_if = "Option::is_none")]
    pub(crate) configuration: Option<Any>,
    #[prost(message, tag = "7")]
    pub(crate) environment_variables: Option<EnvironmentVariables>,
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(crate) struct AsyncDataSource {
    #[prost(message, tag = "1")]
    pub(crate) local: Option<DataSource>,
    #[prost(message, tag = "2")]
    #[serde(skip)]
    pub(crate) remote: Option<RemoteDataSource>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct RemoteDataSource {
    #[prost(message, tag = "1")]
    pub(crate) http_uri: Option<HttpUri>,
    #[prost(string, tag = "2")]
    pub(crate) sha256: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(crate) struct HttpUri {
    #[prost(string, tag = "1")]
    pub(crate) uri: String,
    #[prost(message, tag = "3")]
    pub(crate) timeout: Option<prost_types::Duration>,
}

/// A local module. Exactly one of the two fields is set.
#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(crate) struct DataSource {
    #[prost(string, tag = "1")]
    #[serde(skip_serializing_if = "String::is_empty")]
    filename: String,
    #[prost(bytes, tag = "2")]
    #[serde(serialize_with = "base64", skip_serializing_if = "Vec::is_empty")]
    inline_bytes: Vec<u8>,
}

impl DataSource {
    pub(crate) fn file(path: &Path) -> Self {
        Self { filename: path.to_string_lossy().into_owned(), inline_bytes: Vec::new() }
    }

    pub(crate) fn inline(inline_bytes: Vec<u8>) -> Self {
        Self { filename: String::new(), inline_bytes }
    }
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(crate) struct EnvironmentVariables {
    #[prost(string, repeated, tag = "1")]
    pub(crate) host_env_keys: Vec<String>,
    #[prost(btree_map = "string, string", tag = "2")]
    pub(crate) key_values: BTreeMap<String, String>,
}

/// The RBAC filter. It denies all traffic if `rules` is empty, and allows all if `rules` is absent.
#[derive(Message, Serialize)]
pub(crate) struct Rbac {
    #[prost(message, tag = "1")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rules: Option<Rules>,
    /// Only the network filter has this field.
    #[prost(string, tag = "3")]
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) stat_prefix: String,
}

#[derive(Message, Serialize)]
pub(crate) struct Rules {}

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

// These are the values of Envoy's `FailurePolicy`.
pub(crate) const UNSPECIFIED: i32 = 0;
pub(crate) const FAIL_RELOAD: i32 = 1;
pub(crate) const FAIL_CLOSED: i32 = 2;
pub(crate) const FAIL_OPEN: i32 = 3;

pub(crate) const STRING_VALUE: &str = "type.googleapis.com/google.protobuf.StringValue";
pub(crate) const EXTENSION_CONFIG: &str =
    "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig";
