//! The proxy whose rules a module is checked against.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{EnvoyVersion, Since};

/// The proxy that a module must fit. The default is an unpatched Envoy. It prints as its name,
/// such as `Envoy 1.36`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Target {
    /// Whose rules apply.
    pub host: Host,
    /// The Envoy whose rules apply under [`Host::Envoy`]. With `None` it is the newest one known.
    pub envoy_version: Option<EnvoyVersion>,
    /// The further imports that a patched proxy offers. Any type is accepted for these.
    pub extra_imports: Vec<ImportName>,
}

impl Target {
    /// This target with Higress as its host.
    pub fn for_higress(self) -> Self {
        Self { host: Host::Higress, envoy_version: None, ..self }
    }

    pub(crate) fn is_envoy(&self) -> bool {
        matches!(self.host, Host::Envoy | Host::Higress)
    }

    pub(crate) fn version(&self) -> EnvoyVersion {
        self.envoy_version.unwrap_or(EnvoyVersion::NEWEST)
    }

    /// Whether the proxy has an ability, or `None` if its version was not measured. Hosts other
    /// than Envoy are taken to have what the newest Envoy has.
    pub(crate) fn has(&self, since: Since) -> Option<bool> {
        if self.is_envoy() { self.version() } else { EnvoyVersion::NEWEST }.has(since)
    }

    pub(crate) fn has_extra_import(&self, module: &str, name: &str) -> bool {
        self.extra_imports.iter().any(|ImportName(extra)| {
            extra.strip_prefix(module).and_then(|rest| rest.strip_prefix('.')) == Some(name)
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host {
            Host::Envoy => write!(f, "{} {}", self.host, self.version()),
            host => host.fmt(f),
        }
    }
}

/// A set of rules for plugins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Host {
    /// Envoy with V8, with its own functions and its own limits.
    #[default]
    Envoy,
    /// The ABI and WASI alone, on any runtime.
    ProxyWasm,
    /// Higress's build of Envoy, with its ABI marker and its further host functions.
    Higress,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Envoy => "Envoy",
            Self::ProxyWasm => "proxy-wasm",
            Self::Higress => "Higress",
        })
    }
}

/// An import, written `module.name`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImportName(String);

impl FromStr for ImportName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().split_once('.') {
            Some((module, name))
                if !module.is_empty() && !name.is_empty() && !text.contains('*') =>
            {
                Ok(Self(format!("{module}.{name}")))
            }
            _ => Err(ParseError(
                "an import reads module.name, such as env.proxy_redis_call, with no wildcard",
            )),
        }
    }
}

/// A value could not be parsed. The message says how to write it.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub(crate) &'static str);
