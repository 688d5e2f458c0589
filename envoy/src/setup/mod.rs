//! Renders Envoy's own configuration: the sections to paste into one, or a whole one.

mod bootstrap;
mod sections;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use larder_plugins::PluginSpec;

pub use self::bootstrap::{ProxyOptions, render_bootstrap};
use self::sections::Sections;

/// Where Envoy gets the filters from.
pub enum ConfigSource {
    /// Envoy watches one file for each plugin in this directory. The path must be absolute.
    Files(PathBuf),
    /// Envoy opens gRPC streams to the sidecar.
    Grpc {
        /// Where the sidecar listens.
        address: XdsAddress,
        /// Whether Envoy uses delta xDS instead of state-of-the-world.
        delta: bool,
        /// Whether Envoy also gets its listeners and clusters through the sidecar's relay.
        is_relay: bool,
    },
}

/// The address of the sidecar's gRPC listener.
pub enum XdsAddress {
    /// An IP address and a port.
    Tcp(SocketAddr),
    /// The absolute path of a Unix socket.
    Unix(PathBuf),
}

/// Renders YAML for Envoy's configuration, with a comment on where each section belongs.
pub fn render_snippet(plugins: &[Arc<PluginSpec>], source: &ConfigSource) -> String {
    let Sections { http, network, clusters, top_level } = Sections::new(plugins, source);
    let places = [
        ("In the HTTP connection manager, with the filters before the router", http),
        ("In the filter chain, before its last filter", under("filters", &network)),
        ("Under static_resources", under("clusters", &clusters)),
        ("At the top level", top_level),
        ("At the top level, unless there is one", NODE.to_owned()),
    ];
    let used = places.iter().filter(|(_, yaml)| !yaml.is_empty());
    used.map(|(place, yaml)| format!("# {place}:\n{yaml}")).collect::<Vec<_>>().join("\n")
}

/// Puts YAML under a key, unless it is empty.
fn under(key: &str, yaml: &str) -> String {
    if yaml.is_empty() { String::new() } else { format!("{key}:\n{}", indent(yaml, 2)) }
}

fn indent(yaml: &str, width: usize) -> String {
    yaml.lines().map(|line| format!("{:width$}{line}\n", "")).collect()
}

const NODE: &str = "node: {id: envoy, cluster: envoy}\n";
/// The header with which a stream says that its filter may be a composite one.
pub(crate) const COMPOSITE_HEADER: &str = "larder-composite";
/// The name of the runtime layer that the sidecar serves, and of its one key. The key is how many of
/// a million requests Envoy logs.
pub(crate) const RUNTIME_LAYER: &str = "larder";
pub(crate) const SAMPLE_KEY: &str = "larder.sampled_per_million";
/// The keys in the filter state under which Envoy names the filter that answered a request itself,
/// and the actions of its composite filters.
pub(crate) const REPLY_OWNER_KEY: &str =
    "envoy.filters.network.http_connection_manager.local_reply_owner";
pub(crate) const ACTIONS_KEY: &str = "envoy.extensions.filters.http.composite.matched_actions";
/// The response code details of a request that failed because a plugin had crashed.
pub(crate) const CRASH_DETAILS: &str = "wasm_fail_stream";
/// A request that a filter has kept for so long is stuck. This is above the usual timeouts of a plugin's
/// outbound calls, and below the ten seconds after which many clients give up.
pub(crate) const STUCK_AFTER: std::time::Duration = std::time::Duration::from_secs(9);
