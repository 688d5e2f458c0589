//! Reads and fills a [`Template`]: a control plane's filter with neither its code nor its secret,
//! which makes it safe to save.

use larder_plugins::{Template, TemplateSettings};
use larder_preflight::Plugin;
use prost::Message;

use super::{CodeChange, WasmFilter, parse, rewrite_resource};
use crate::proto::messages::{DataSource, TypedExtensionConfig};

/// Encodes the template as a `TypedExtensionConfig` that loads the module from `source`.
pub(crate) fn with_module(template: &Template, source: &DataSource) -> Vec<u8> {
    let policy = filter_of(template).and_then(|filter| filter.policy_to_set());
    // A template is the result of a rewrite, or was checked when it was loaded, so it decodes.
    rewrite_resource(template.bytes(), CodeChange::Local(source, policy.as_ref()))
        .unwrap_or_default()
}

/// Reads the settings for a trial. Returns `None` if the template is not a Wasm filter.
pub(crate) fn settings(template: &Template) -> Option<TemplateSettings> {
    let filter = filter_of(template)?;
    let mut plugin = Plugin::default();
    [plugin.configuration, plugin.vm_configuration] = filter.configurations.unwrap_or_default();
    (plugin.root_id, plugin.environment) = (Some(filter.root_id), filter.variables);
    plugin.vm_id = Some(filter.vm_id);
    plugin.allow_on_headers_stop_iteration = filter.allow_on_headers_stop_iteration;
    Some(TemplateSettings { plugin, host_variables: filter.host_variables.into_iter().collect() })
}

fn filter_of(template: &Template) -> Option<WasmFilter> {
    Some(parse(TypedExtensionConfig::decode(template.bytes()).ok()?).ok()??.1)
}
