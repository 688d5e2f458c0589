//! Reads a control plane's Wasm filters by Istio's conventions, and rewrites them to load a local
//! module. No error quotes a value, since the value might be the pull secret.

mod binary;
pub(crate) mod template;
mod typed_struct;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use larder_credentials::Secret;
use larder_fetcher::{Code, Request, Source};
use larder_plugins::{
    FailStrategy, Failure, FilterKind, FilterSlot, ModuleSpec, PluginSpec, RelayedSpec, Settings,
    Template, TrialMode,
};
use prost::Message;

use super::wasm_type_url;
use crate::proto::{
    fields::{self, MessageEditor},
    messages::{self, Any, DataSource, PluginConfig, TypedExtensionConfig, message_name},
};

/// What the relay has to do with an ECDS resource.
pub(crate) enum Rewrite {
    Unchanged,
    /// The filter's code is local already. Envoy gets this resource, which lacks Istio's variables.
    WithoutIstioVariables(Vec<u8>),
    /// The filter's code is remote, so the sidecar pulls it and serves the filter as a plugin.
    Remote(Box<RelayedSpec>),
}

/// A Wasm filter's settings, from either encoding. It has no `Debug`, since it may hold a secret.
#[derive(Default)]
struct WasmFilter {
    root_id: String,
    vm_id: String,
    allow_on_headers_stop_iteration: bool,
    /// The plugin's and the VM's configuration, as the plugin gets them. `None` if one is JSON for
    /// a message type that only Envoy can encode.
    configurations: Option<[Vec<u8>; 2]>,
    variables: BTreeMap<String, String>,
    host_variables: BTreeSet<String>,
    failure_policy: i32,
    fail_open: bool,
    remote: Option<RemoteCode>,
}

#[derive(Default)]
struct RemoteCode {
    uri: String,
    sha256: String,
    timeout: Option<Duration>,
}

/// What a rewrite does to the filter's `code`.
#[derive(Clone, Copy)]
enum CodeChange<'a> {
    Keep,
    Clear,
    /// Loads this module, and sets the failure policy of this `PluginConfig` if there is one.
    Local(&'a DataSource, Option<&'a PluginConfig>),
}

/// Reads a `TypedExtensionConfig`. Returns its name, and what to do with it.
pub(crate) fn read(resource: &[u8], trial: TrialMode) -> Result<(String, Rewrite), String> {
    let extension = TypedExtensionConfig::decode(resource).map_err(|error| error.to_string())?;
    let name = extension.name.clone();
    // A damaged length can stretch the name over the secret, so errors quote only a valid name.
    let is_valid_name =
        !name.is_empty() && name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control);
    let with_name =
        |problem: String| if is_valid_name { format!("{name:?}: {problem}") } else { problem };
    let Some((kind, filter)) = parse(extension).map_err(with_name)? else {
        return Ok((name, Rewrite::Unchanged));
    };
    let rewrite = match &filter.remote {
        Some(_) if !is_valid_name => {
            return Err(with_name(format!(
                "a name is 1 to {MAX_NAME_BYTES} bytes, with no control character"
            )));
        }
        Some(remote) => {
            let template =
                Template::new(rewrite_resource(resource, CodeChange::Clear).map_err(with_name)?);
            let slot = FilterSlot { kind, fail_strategy: filter.fail_strategy() };
            let settings =
                Settings { slot, template: Some(template), ..Settings::default() }.into();
            let spec = fetch_request(remote, &filter.variables).map(|request| PluginSpec {
                name: name.clone(),
                wanted: ModuleSpec { request, settings, plane: None },
                fallback: None,
                refresh_interval: PluginSpec::REFRESH_INTERVAL,
                tests: Default::default(),
                // The control plane decides which requests a filter gets, and when it changes.
                scope: Default::default(),
                rollout: Default::default(),
                keep_versions: PluginSpec::KEEP_VERSIONS,
                first_attempt_timeout: remote
                    .timeout
                    .filter(|it| !it.is_zero())
                    .map_or(DEFAULT_TIMEOUT, |it| it.min(MAX_TIMEOUT)),
                trial: if filter.configurations.is_some() { trial } else { TrialMode::Off },
            });
            let (name, url) = (name.clone(), Source::redact(&remote.uri));
            Rewrite::Remote(Box::new(RelayedSpec { name, url, slot, spec: spec.map(Arc::new) }))
        }
        None if filter.variables.keys().any(|key| is_istio_variable(key)) => {
            Rewrite::WithoutIstioVariables(
                rewrite_resource(resource, CodeChange::Keep).map_err(with_name)?,
            )
        }
        None => Rewrite::Unchanged,
    };
    Ok((name, rewrite))
}

/// Returns `None` if the extension is not a Wasm filter.
fn parse(extension: TypedExtensionConfig) -> Result<Option<(FilterKind, WasmFilter)>, String> {
    let config = extension.typed_config.ok_or("it has no typed_config")?;
    let undecodable = |error: prost::DecodeError| error.to_string();
    if !is_typed_struct(&config.type_url) {
        let filter = |kind| Ok((kind, binary::read(&config.value).map_err(undecodable)?));
        return kind_of(&config.type_url).map(filter).transpose();
    }
    let inner = String::from_utf8_lossy(fields::last(&config.value, 1).map_err(undecodable)?);
    let filter = |kind| {
        Ok((kind, typed_struct::read(&fields::merged(&config.value, 2).map_err(undecodable)?)?))
    };
    kind_of(&inner).map(filter).transpose()
}

/// Removes Istio's variables from a Wasm filter and changes its code. The encoding stays the same.
fn rewrite_resource(resource: &[u8], code: CodeChange<'_>) -> Result<Vec<u8>, String> {
    let rewrite = |config: &[u8]| {
        let Any { type_url, value } = Any::decode(config)?;
        let value = match is_typed_struct(&type_url) {
            true => fields::edit(&value, &[2], |filter| typed_struct::rewrite(filter, code))?,
            false => binary::rewrite(&value, code)?,
        };
        Ok(MessageEditor::without(config, &[2])?.with(2, value).finish())
    };
    fields::edit(resource, &[2], rewrite).map_err(|error| error.to_string())
}

/// Builds the fetcher's request from the filter's remote code and Istio's variables.
fn fetch_request(
    remote: &RemoteCode,
    variables: &BTreeMap<String, String>,
) -> Result<Request, Failure> {
    let invalid = |detail: String| Failure::new(Code::InvalidRequest, detail);
    if remote.uri.trim().is_empty() {
        return Err(invalid("reading code.remote: it has no http_uri".into()));
    }
    let mut request = Request::new(remote.uri.parse()?);
    if request.source.is_file() {
        let detail = "reading code.remote: a control plane may not name a file; use code.local";
        return Err(Failure::new(Code::ForbiddenSource, detail.into()));
    }
    // Envoy's own schema demands a value, so istiod sends "nil" for no checksum.
    let pin = Some(remote.sha256.trim()).filter(|pin| !["", "nil"].contains(pin));
    request.pin = pin
        .map(str::parse)
        .transpose()
        .map_err(|it| invalid(format!("reading code.remote: {it}")))?;
    request.policy = variables.get(PULL_POLICY).and_then(|policy| policy.parse().ok());
    request.version =
        variables.get(RESOURCE_VERSION).filter(|version| !version.is_empty()).cloned();
    if let Some(docker_config) = variables.get(PULL_SECRET) {
        let secret = Secret::of_docker_config(docker_config);
        // An empty secret fails even if the module is cached, as it does in Istio.
        if docker_config.trim().is_empty() {
            let detail = format!(
                "finding credentials: {PULL_SECRET} is empty; the control plane could not read the Secret"
            );
            return Err(Failure::new(Code::AccessDenied, detail));
        }
        (request.secret, request.secret_contents) = (Some(PULL_SECRET.into()), Some(secret));
    }
    Ok(request)
}

impl WasmFilter {
    fn fail_strategy(&self) -> FailStrategy {
        match self.failure_policy {
            messages::UNSPECIFIED if self.fail_open => FailStrategy::Open,
            messages::UNSPECIFIED | messages::FAIL_RELOAD => FailStrategy::Reload,
            messages::FAIL_OPEN => FailStrategy::Open,
            _ => FailStrategy::Close,
        }
    }

    /// A filter with no failure policy gets the default of declared plugins. `FAIL_OPEN` becomes
    /// `fail_open`, which also lets the crashing request through. Any other policy stays.
    fn policy_to_set(&self) -> Option<PluginConfig> {
        let is_open_or_unset =
            [messages::UNSPECIFIED, messages::FAIL_OPEN].contains(&self.failure_policy);
        (is_open_or_unset && !self.fail_open)
            .then(|| PluginConfig::with_fail_strategy(self.fail_strategy()))
    }
}

fn is_istio_variable(variable: &str) -> bool {
    variable.starts_with("ISTIO_META")
}

fn kind_of(type_url: &str) -> Option<FilterKind> {
    let is_of = |kind: &FilterKind| message_name(wasm_type_url(*kind)) == message_name(type_url);
    [FilterKind::Http, FilterKind::Network].into_iter().find(is_of)
}

fn is_typed_struct(type_url: &str) -> bool {
    ["udpa.type.v1.TypedStruct", "xds.type.v3.TypedStruct"].contains(&message_name(type_url))
}

const PULL_SECRET: &str = "ISTIO_META_WASM_IMAGE_PULL_SECRET";
const PULL_POLICY: &str = "ISTIO_META_WASM_IMAGE_PULL_POLICY";
const RESOURCE_VERSION: &str = "ISTIO_META_WASM_PLUGIN_RESOURCE_VERSION";
const MAX_NAME_BYTES: usize = 1024;
/// How long the first attempt may take if the filter sets no timeout. This is Istio's default.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

#[cfg(test)]
mod tests;
