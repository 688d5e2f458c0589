//! The fields of Envoy's filter configuration that we set or read, for both protobuf and JSON.

use std::collections::BTreeMap;

use prost::Message;
use serde::{Serialize, Serializer};

#[derive(Clone, PartialEq, Message)]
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
    #[serde(skip)]
    pub(super) fail_open: bool,
    #[prost(int32, tag = "7")]
    #[serde(serialize_with = "failure_policy")]
    pub(super) failure_policy: i32,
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
    #[serde(skip)]
    pub(super) configuration: Option<Any>,
    #[prost(message, tag = "7")]
    pub(super) environment_variables: Option<Environment>,
}

#[derive(Message, Serialize)]
#[prost(skip_debug)]
pub(super) struct Code {
    #[prost(message, tag = "1")]
    pub(super) local: Option<LocalFile>,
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

#[derive(Message, Serialize)]
pub(super) struct LocalFile {
    #[prost(string, tag = "1")]
    pub(super) filename: String,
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
    let text = any.as_ref().and_then(|any| String::decode(&any.value[..]).ok());
    serde_json::json!({"@type": STRING_VALUE, "value": text}).serialize(serializer)
}

fn failure_policy<S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(match *number {
        FAIL_RELOAD => "FAIL_RELOAD",
        FAIL_OPEN => "FAIL_OPEN",
        _ => "FAIL_CLOSED",
    })
}

pub(super) const FAIL_RELOAD: i32 = 1;
pub(super) const FAIL_CLOSED: i32 = 2;
pub(super) const FAIL_OPEN: i32 = 3;
pub(super) const STRING_VALUE: &str = "type.googleapis.com/google.protobuf.StringValue";
pub(super) const EXTENSION_CONFIG: &str =
    "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig";
