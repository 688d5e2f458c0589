//! Works out the settings that Istio, Envoy Gateway or Higress would give a resource's plugin.

use larder_fetcher::ControlPlane;
use larder_preflight::{Kind, Plugin};
use serde_json::{Map, Value};

use super::fields::{boolean, exact_text, field, get, list, mapping};

/// What a plugin is given by its system.
pub struct ResourceSettings {
    /// The settings for a trial.
    pub plugin: Plugin,
    /// The variables that the plugin gets from the proxy's environment.
    pub host_variables: Vec<String>,
}

/// `wasm` is the part of the resource that describes one plugin. Returns `None` if the resource
/// turns the plugin off.
pub(super) fn read(plane: ControlPlane, wasm: &Value) -> Result<Option<ResourceSettings>, String> {
    match plane {
        ControlPlane::EnvoyGateway => gateway_settings(wasm).map(Some),
        ControlPlane::Higress => {
            higress_configuration(wasm)?.map(|config| istio_settings(wasm, config)).transpose()
        }
        _ => istio_settings(wasm, fields_of(wasm, "pluginConfig")?).map(Some),
    }
}

/// Reads Istio's fields, which Higress's resource shares.
fn istio_settings(wasm: &Value, config: Map<String, Value>) -> Result<ResourceSettings, String> {
    let (mut plugin, mut host_variables) = (Plugin::default(), Vec::new());
    plugin.kind = Some(match upper_case(wasm, "type")?.as_str() {
        "" | "UNSPECIFIED_PLUGIN_TYPE" | "HTTP" => Kind::Http,
        "NETWORK" => Kind::Network,
        _ => return Err("type is HTTP or NETWORK".into()),
    });
    plugin.root_id = Some(exact_text(wasm, "pluginName")?.into());
    // For an empty mapping, Istio sends no configuration at all.
    if !config.is_empty() {
        plugin.configuration = Value::from(config).to_string().into();
    }
    for variable in list(mapping(wasm, "vmConfig")?, "env")? {
        let name: String =
            field(variable, "name")?.ok_or("an entry of vmConfig.env has no name")?;
        match upper_case(variable, "valueFrom")?.as_str() {
            "" | "INLINE" => {
                plugin.environment.insert(name, exact_text(variable, "value")?.into());
            }
            "HOST" => host_variables.push(name),
            _ => return Err("valueFrom is INLINE or HOST".into()),
        }
    }
    Ok(ResourceSettings { plugin, host_variables })
}

fn gateway_settings(wasm: &Value) -> Result<ResourceSettings, String> {
    let mut plugin = Plugin::default();
    plugin.kind = Some(Kind::Http);
    plugin.root_id = Some(exact_text(wasm, "rootID")?.into());
    let config = get(wasm, "config");
    if !config.is_null() {
        plugin.configuration = config.to_string().into();
    }
    let names = list(mapping(wasm, "env")?, "hostKeys")?.iter();
    let names: Option<_> = names.map(|name| name.as_str().map(String::from)).collect();
    Ok(ResourceSettings { plugin, host_variables: names.ok_or("hostKeys is not a list of names")? })
}

/// Unless there is a `pluginConfig`, Higress builds one from `defaultConfig` and `matchRules`. It
/// runs no plugin if all of those are disabled.
fn higress_configuration(spec: &Value) -> Result<Option<Map<String, Value>>, String> {
    if !get(spec, "pluginConfig").is_null() {
        return fields_of(spec, "pluginConfig").map(Some);
    }
    let mut rules = Vec::new();
    for rule in list(spec, "matchRules")? {
        if !boolean(rule, "configDisable")? {
            rules.push(higress_rule(rule)?);
        }
    }
    let mut config = match boolean(spec, "defaultConfigDisable")? {
        true if rules.is_empty() => return Ok(None),
        true => Map::new(),
        false => fields_of(spec, "defaultConfig")?,
    };
    if !rules.is_empty() {
        config.insert("_rules_".into(), rules.into());
    }
    Ok(Some(config))
}

fn higress_rule(rule: &Value) -> Result<Value, String> {
    let (mut config, mut has_condition) = (fields_of(rule, "config")?, false);
    for (key, target) in
        [("ingress", "_match_route_"), ("service", "_match_service_"), ("domain", "_match_domain_")]
    {
        let names = list(rule, key)?;
        if !names.is_empty() {
            config.insert(target.into(), names.into());
            has_condition = true;
        }
    }
    let refusal =
        "Higress would refuse it: an entry of matchRules has no ingress, service or domain";
    has_condition.then(|| config.into()).ok_or_else(|| refusal.into())
}

fn fields_of(object: &Value, key: &str) -> Result<Map<String, Value>, String> {
    Ok(mapping(object, key)?.as_object().cloned().unwrap_or_default())
}

fn upper_case(object: &Value, key: &str) -> Result<String, String> {
    Ok(exact_text(object, key)?.trim().to_ascii_uppercase())
}
