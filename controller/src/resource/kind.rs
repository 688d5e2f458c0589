//! The kinds of resource that name Wasm plugins.

use larder_fetcher::ControlPlane;
use serde_json::Value;

use super::Entry;

/// A kind of Kubernetes resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Istio's `WasmPlugin`.
    IstioWasmPlugin,
    /// Istio's `TrafficExtension`.
    TrafficExtension,
    /// Envoy Gateway's `EnvoyExtensionPolicy`.
    EnvoyExtensionPolicy,
    /// Higress's `WasmPlugin`.
    HigressWasmPlugin,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 4] = [
        Self::IstioWasmPlugin,
        Self::TrafficExtension,
        Self::EnvoyExtensionPolicy,
        Self::HigressWasmPlugin,
    ];

    /// Finds a kind by its name and its API group, in any letter case. With no group, a `WasmPlugin`
    /// is Istio's.
    pub fn find(name: &str, group: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| {
            kind.name().eq_ignore_ascii_case(name)
                && (group.is_empty() || kind.group().eq_ignore_ascii_case(group))
        })
    }

    /// The value of `kind` in a manifest.
    pub fn name(self) -> &'static str {
        match self {
            Self::IstioWasmPlugin | Self::HigressWasmPlugin => "WasmPlugin",
            Self::TrafficExtension => "TrafficExtension",
            Self::EnvoyExtensionPolicy => "EnvoyExtensionPolicy",
        }
    }

    /// The API group.
    pub fn group(self) -> &'static str {
        match self {
            Self::IstioWasmPlugin | Self::TrafficExtension => "extensions.istio.io",
            Self::EnvoyExtensionPolicy => "gateway.envoyproxy.io",
            Self::HigressWasmPlugin => "extensions.higress.io",
        }
    }

    /// The system that reads this kind.
    pub fn plane(self) -> ControlPlane {
        match self {
            Self::IstioWasmPlugin | Self::TrafficExtension => ControlPlane::Istio,
            Self::EnvoyExtensionPolicy => ControlPlane::EnvoyGateway,
            Self::HigressWasmPlugin => ControlPlane::Higress,
        }
    }

    /// The plugins that a resource's `spec` describes.
    pub fn entries(self, spec: &Value) -> Result<Vec<Entry>, String> {
        let only = |wasm: &Value| vec![Entry::new(self.plane(), None, wasm)];
        Ok(match (self, &spec["wasm"]) {
            (Self::IstioWasmPlugin | Self::HigressWasmPlugin, _) => only(spec),
            (_, Value::Null) => Vec::new(),
            (Self::TrafficExtension, wasm) => only(wasm),
            (Self::EnvoyExtensionPolicy, Value::Array(all)) => {
                let entry = |(index, wasm): (usize, &Value)| {
                    let name = wasm["name"].as_str().map_or_else(|| index.to_string(), Into::into);
                    Entry::new(self.plane(), Some(name.escape_debug().to_string()), wasm)
                };
                all.iter().enumerate().map(entry).collect()
            }
            (Self::EnvoyExtensionPolicy, _) => return Err("spec.wasm is not a list".into()),
        })
    }

    /// The name in a status, which tells the two kinds of `WasmPlugin` apart.
    pub(crate) fn label(self) -> &'static str {
        if self == Self::HigressWasmPlugin { "HigressWasmPlugin" } else { self.name() }
    }

    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::IstioWasmPlugin | Self::HigressWasmPlugin => "wasmplugins",
            Self::TrafficExtension => "trafficextensions",
            Self::EnvoyExtensionPolicy => "envoyextensionpolicies",
        }
    }
}
