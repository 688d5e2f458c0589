//! The settings with which a proxy runs a plugin.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{ParseError, PluginTests};

/// How the proxy will set a module up. It may hold secrets, so it does not implement `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plugin {
    /// Where the plugin runs. With `None` it is a filter, and the trial finds out which kind.
    pub kind: Option<Kind>,
    /// Envoy's `root_id`, if it is known.
    pub root_id: Option<String>,
    /// Envoy's `vm_id`, if it is known.
    pub vm_id: Option<String>,
    /// Envoy's `allow_on_headers_stop_iteration`: a plugin that pauses on headers still gets the body.
    pub allow_on_headers_stop_iteration: bool,
    /// What `proxy_on_configure` gets.
    pub configuration: Vec<u8>,
    /// What `proxy_on_vm_start` gets.
    pub vm_configuration: Vec<u8>,
    /// The VM's environment.
    pub environment: BTreeMap<String, String>,
    /// Whether the proxy will add variables to `environment` whose values are not known.
    pub environment_is_partial: bool,
    /// What the plugin must do.
    #[serde(default, skip_serializing_if = "PluginTests::is_empty")]
    pub tests: PluginTests,
    /// If this is set, `configuration` holds secrets, and this text stands for it in the key of a
    /// stored verdict. It must change whenever `configuration` does. Only a report that passed is
    /// then stored, since such a report holds no text from the plugin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_revision: Option<String>,
}

impl Plugin {
    /// Returns a copy without the two configurations, and the configurations themselves. They may
    /// be megabytes, and JSON would write each byte as a number.
    pub(crate) fn split(&self) -> (Self, [&[u8]; 2]) {
        let rest = Self {
            root_id: self.root_id.clone(),
            vm_id: self.vm_id.clone(),
            environment: self.environment.clone(),
            tests: self.tests.clone(),
            secret_revision: self.secret_revision.clone(),
            configuration: Vec::new(),
            vm_configuration: Vec::new(),
            ..*self
        };
        (rest, [&self.configuration, &self.vm_configuration])
    }
}

/// Where in a proxy a plugin runs. It parses in any letter case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    /// A filter of HTTP requests.
    Http,
    /// A filter of connections.
    Network,
    /// A plugin that sees no traffic, as in Envoy's `bootstrap_extensions`.
    Service,
}

impl FromStr for Kind {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "http" => Ok(Self::Http),
            "network" => Ok(Self::Network),
            "service" => Ok(Self::Service),
            _ => Err(ParseError("a plugin's type is HTTP, NETWORK or SERVICE")),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "HTTP",
            Self::Network => "NETWORK",
            Self::Service => "SERVICE",
        })
    }
}
