//! Wasm filters from a control plane, in Istio's conventions: what they ask for, and the same
//! filters with a local module. No error quotes a value, since one may be the pull secret.

mod binary;
mod json;
mod template;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use larder_credentials::Secret;
use larder_fetcher::{Code, Request, Source};
use prost::Message;

pub(crate) use self::template::Template;
use super::{
    fields::{self, Draft},
    messages::{self, Any, DataSource, PluginConfig, TypedExtensionConfig},
    resource::type_urls,
};
use crate::plugins::{
    Choice, Declaration, FailStrategy, Failure, FilterKind, Settings, Slot, TrialMode, Wish,
};

/// What to do with an ECDS resource.
pub(super) enum Reading {
    Untouched,
    /// Its code is local, and this is the resource without Istio's variables.
    Scrubbed(Vec<u8>),
    Remote(Box<Wish>),
}

/// The settings of a filter, in either encoding. It cannot be printed.
#[derive(Default)]
struct Filter {
    root_id: String,
    vm_id: String,
    allow_on_headers_stop_iteration: bool,
    /// `None` if only Envoy can tell the bytes.
    configurations: Option<[Vec<u8>; 2]>,
    variables: BTreeMap<String, String>,
    host_variables: BTreeSet<String>,
    failure_policy: i32,
    fail_open: bool,
    remote: Option<Remote>,
}

#[derive(Default)]
struct Remote {
    uri: String,
    sha256: String,
    timeout: Option<Duration>,
}

#[derive(Clone, Copy)]
enum CodeChange<'a> {
    Keep,
    Clear,
    /// With the failure policy to set, if any.
    Local(&'a DataSource, Option<&'a PluginConfig>),
}

/// Reads a `TypedExtensionConfig`, and gives its name.
pub(super) fn read(resource: &[u8], trial: TrialMode) -> Result<(String, Reading), String> {
    let extension = TypedExtensionConfig::decode(resource).map_err(|error| error.to_string())?;
    let name = extension.name.clone();
    // A damaged length can stretch a name over the rest.
    let is_plain = !name.is_empty() && name.len() <= MAX_NAME && !name.contains(char::is_control);
    let named = |problem: String| if is_plain { format!("{name:?}: {problem}") } else { problem };
    let Some((kind, filter)) = parse(extension).map_err(named)? else {
        return Ok((name, Reading::Untouched));
    };
    let reading = match &filter.remote {
        Some(_) if !is_plain => {
            return Err(named(format!(
                "a name is 1 to {MAX_NAME} bytes, with no control character"
            )));
        }
        Some(remote) => {
            let template = Template::new(rewritten(resource, CodeChange::Clear).map_err(named)?);
            let slot = Slot { kind, fail_strategy: filter.fail_strategy() };
            let settings =
                Settings { slot, template: Some(template), ..Settings::default() }.into();
            let declaration = request(remote, &filter.variables).map(|request| Declaration {
                name: name.clone(),
                wanted: Choice { request, settings },
                fallback: None,
                refresh_interval: Declaration::REFRESH_INTERVAL,
                keep_versions: Declaration::KEEP_VERSIONS,
                patience: remote
                    .timeout
                    .filter(|it| !it.is_zero())
                    .map_or(PATIENCE, |it| it.min(MAX_PATIENCE)),
                trial: if filter.configurations.is_some() { trial } else { TrialMode::Off },
            });
            let (name, url) = (name.clone(), Source::redact(&remote.uri));
            Reading::Remote(Box::new(Wish {
                name,
                url,
                slot,
                declaration: declaration.map(Arc::new),
            }))
        }
        None if filter.variables.keys().any(|key| is_istios(key)) => {
            Reading::Scrubbed(rewritten(resource, CodeChange::Keep).map_err(named)?)
        }
        None => Reading::Untouched,
    };
    Ok((name, reading))
}

/// `None` if it is no Wasm filter.
fn parse(extension: TypedExtensionConfig) -> Result<Option<(FilterKind, Filter)>, String> {
    let config = extension.typed_config.ok_or("it has no typed_config")?;
    let undecodable = |error: prost::DecodeError| error.to_string();
    if !is_typed_struct(&config.type_url) {
        let filter = |kind| Ok((kind, binary::read(&config.value).map_err(undecodable)?));
        return kind_of(&config.type_url).map(filter).transpose();
    }
    let inner = String::from_utf8_lossy(fields::last(&config.value, 1).map_err(undecodable)?);
    let filter =
        |kind| Ok((kind, json::read(&fields::merged(&config.value, 2).map_err(undecodable)?)?));
    kind_of(&inner).map(filter).transpose()
}

/// Without Istio's variables, in the encoding that it came in.
fn rewritten(resource: &[u8], code: CodeChange<'_>) -> Result<Vec<u8>, String> {
    let rewrite = |config: &[u8]| {
        let Any { type_url, value } = Any::decode(config)?;
        let value = match is_typed_struct(&type_url) {
            true => fields::edit(&value, &[2], |filter| json::rewrite(filter, code))?,
            false => binary::rewrite(&value, code)?,
        };
        Ok(Draft::without(config, &[2])?.with(2, value).finish())
    };
    fields::edit(resource, &[2], rewrite).map_err(|error| error.to_string())
}

fn request(remote: &Remote, variables: &BTreeMap<String, String>) -> Result<Request, Failure> {
    let invalid = |detail: String| Failure::new(Code::InvalidRequest, detail);
    if remote.uri.trim().is_empty() {
        return Err(invalid("reading code.remote: it has no http_uri".into()));
    }
    let mut request = Request::new(remote.uri.parse()?);
    if request.source.is_file() {
        let detail = "reading code.remote: a control plane may not name a file; use code.local";
        return Err(Failure::new(Code::ForbiddenSource, detail.into()));
    }
    // Envoy's own schema demands a value, so istiod has a word for none.
    let pin = Some(remote.sha256.trim()).filter(|pin| !["", "nil"].contains(pin));
    request.pin = pin
        .map(str::parse)
        .transpose()
        .map_err(|it| invalid(format!("reading code.remote: {it}")))?;
    request.policy = variables.get(POLICY).and_then(|policy| policy.parse().ok());
    request.version = variables.get(VERSION).filter(|version| !version.is_empty()).cloned();
    if let Some(docker_config) = variables.get(SECRET) {
        let secret = Secret::of_docker_config(docker_config);
        // Also when the module is cached, as Istio has it.
        if docker_config.trim().is_empty() {
            let detail = format!(
                "finding credentials: {SECRET} is empty; the control plane could not read the Secret"
            );
            return Err(Failure::new(Code::AccessDenied, detail));
        }
        (request.secret, request.secret_contents) = (Some(SECRET.into()), Some(secret));
    }
    Ok(request)
}

impl Filter {
    fn fail_strategy(&self) -> FailStrategy {
        match self.failure_policy {
            messages::UNSPECIFIED if self.fail_open => FailStrategy::Open,
            messages::UNSPECIFIED | messages::FAIL_RELOAD => FailStrategy::Reload,
            messages::FAIL_OPEN => FailStrategy::Open,
            _ => FailStrategy::Close,
        }
    }

    /// A filter with no policy gets the default of declared plugins, and one that fails open gets
    /// the spelling that also lets the crashing request through. Any other choice stays.
    fn policy_to_set(&self) -> Option<PluginConfig> {
        let is_open_or_unset =
            [messages::UNSPECIFIED, messages::FAIL_OPEN].contains(&self.failure_policy);
        (is_open_or_unset && !self.fail_open).then(|| PluginConfig::failing(self.fail_strategy()))
    }
}

fn is_istios(variable: &str) -> bool {
    variable.starts_with("ISTIO_META")
}

fn kind_of(type_url: &str) -> Option<FilterKind> {
    let is_of = |kind: &FilterKind| message_name(&type_urls(*kind)[0]) == message_name(type_url);
    [FilterKind::Http, FilterKind::Network].into_iter().find(is_of)
}

fn is_typed_struct(type_url: &str) -> bool {
    ["udpa.type.v1.TypedStruct", "xds.type.v3.TypedStruct"].contains(&message_name(type_url))
}

/// Protobuf ignores what comes before it.
pub(super) fn message_name(type_url: &str) -> &str {
    type_url.rsplit('/').next().unwrap_or_default()
}

const SECRET: &str = "ISTIO_META_WASM_IMAGE_PULL_SECRET";
const POLICY: &str = "ISTIO_META_WASM_IMAGE_PULL_POLICY";
const VERSION: &str = "ISTIO_META_WASM_PLUGIN_RESOURCE_VERSION";
const MAX_NAME: usize = 1024;
/// Istio's default.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_PATIENCE: Duration = Duration::from_secs(3600);

#[cfg(test)]
mod tests;
