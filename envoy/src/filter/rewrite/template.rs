//! A control plane's filter with neither its code nor its secret, which is what may be saved.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use larder_cache::Digest;
use larder_preflight::Plugin;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{CodeChange, Filter, parse, rewritten};
use crate::envoy::messages::{DataSource, TypedExtensionConfig};

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Template {
    pub(crate) digest: Digest,
    resource: Arc<[u8]>,
}

impl Template {
    pub(super) fn new(resource: Vec<u8>) -> Self {
        Self { digest: Digest::of(&resource), resource: resource.into() }
    }

    /// A `TypedExtensionConfig` that loads this module.
    pub(in crate::envoy) fn with_module(&self, source: &DataSource) -> Vec<u8> {
        let policy = self.filter().and_then(|filter| filter.policy_to_set());
        // It was rewritten once already, or checked when it was loaded.
        rewritten(&self.resource, CodeChange::Local(source, policy.as_ref())).unwrap_or_default()
    }

    /// What a trial is given, and the variables that Envoy adds from its own environment.
    pub(crate) fn settings(&self) -> Option<(Plugin, Vec<String>)> {
        let filter = self.filter()?;
        let mut plugin = Plugin::default();
        [plugin.configuration, plugin.vm_configuration] = filter.configurations.unwrap_or_default();
        (plugin.root_id, plugin.environment) = (Some(filter.root_id), filter.variables);
        plugin.vm_id = Some(filter.vm_id);
        plugin.allow_on_headers_stop_iteration = filter.allow_on_headers_stop_iteration;
        Some((plugin, filter.host_variables.into_iter().collect()))
    }

    fn filter(&self) -> Option<Filter> {
        Some(parse(TypedExtensionConfig::decode(&self.resource[..]).ok()?).ok()??.1)
    }
}

impl Serialize for Template {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.resource))
    }
}

impl<'de> Deserialize<'de> for Template {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let template = STANDARD.decode(String::deserialize(deserializer)?).ok().map(Self::new);
        template
            .filter(|it| it.settings().is_some())
            .ok_or_else(|| de::Error::custom("no Wasm filter"))
    }
}
