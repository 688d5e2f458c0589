//! The settings of a relayed plugin.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use larder_cache::Digest;
use larder_preflight::Plugin;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A control plane's filter without its code and its pull secret, so that it may be saved. Only a
/// [`Delivery`](crate::Delivery) can read it.
#[derive(Clone, PartialEq, Eq)]
pub struct Template {
    pub(super) digest: Digest,
    bytes: Arc<[u8]>,
}

impl Template {
    /// Wraps an encoded filter.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { digest: Digest::of(&bytes), bytes: bytes.into() }
    }

    /// The encoded filter.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Serialize for Template {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.bytes))
    }
}

impl<'de> Deserialize<'de> for Template {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?);
        bytes.map(Self::new).map_err(|_| de::Error::custom("a template is not base64"))
    }
}

/// The settings that a [`Template`] holds.
pub struct TemplateSettings {
    /// What a trial is given.
    pub plugin: Plugin,
    /// The variables that Envoy adds from its own environment.
    pub host_variables: Vec<String>,
}
