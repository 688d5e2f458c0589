//! Renders the part of Envoy's own configuration that makes it ask for the declared plugins.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use larder_plugins::{FilterKind, PluginSpec, filter_file_path};
use serde_json::json;

use super::{encode, rbac_type_url, wasm_type_url};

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
    let mut sections = Vec::new();
    for (kind, heading) in [
        (FilterKind::Http, "# In the HTTP connection manager, before the router:\nhttp_filters:\n"),
        (FilterKind::Network, "# In the filter chain, before its last filter:\nfilters:\n"),
    ] {
        let of_kind = plugins.iter().filter(|plugin| plugin.wanted.settings.slot.kind == kind);
        let filters: String = of_kind.map(|plugin| filter(plugin, source)).collect();
        if !filters.is_empty() {
            sections.push(heading.to_owned() + &filters);
        }
    }
    if let ConfigSource::Grpc { address, delta, is_relay } = source {
        sections.extend(is_relay.then(|| ads_config(*delta)));
        sections.push(cluster(address));
    }
    sections.push(
        "# At the top level, unless there is one:\nnode: {id: envoy, cluster: envoy}\n".into(),
    );
    sections.join("\n")
}

/// Names and paths are written as JSON, which quotes them and is valid YAML.
fn filter(plugin: &PluginSpec, source: &ConfigSource) -> String {
    let slot = plugin.wanted.settings.slot;
    let source = match source {
        ConfigSource::Files(dir) => {
            format!(
                "path_config_source: {{path: {}}}",
                json!(filter_file_path(dir, &plugin.name).to_string_lossy())
            )
        }
        ConfigSource::Grpc { delta, .. } => format!(
            "initial_fetch_timeout: 60s
        api_config_source:
          {}",
            api_config_source(*delta, 2).replace('\n', "\n          ")
        ),
    };
    let (wasm, rbac) = (wasm_type_url(slot.kind), rbac_type_url(slot.kind));
    format!(
        "  - name: {}
    config_discovery:
      config_source:
        resource_api_version: V3
        {source}
      type_urls:
        - {wasm}
        - {rbac}
      default_config: {}
",
        json!(plugin.name),
        encode::to_json(&encode::stand_in(&plugin.name, slot)),
    )
}

fn ads_config(delta: bool) -> String {
    format!(
        "# At the top level:
dynamic_resources:
  cds_config: {{ads: {{}}, resource_api_version: V3}}
  lds_config: {{ads: {{}}, resource_api_version: V3}}
  ads_config:
    {}
",
        // The back-off is long because a whole fleet's retries reach the control plane.
        api_config_source(delta, 30).replace('\n', "\n    ")
    )
}

fn api_config_source(delta: bool, max_retry_seconds: u32) -> String {
    format!(
        "api_type: {}
transport_api_version: V3
grpc_services:
  - envoy_grpc:
      cluster_name: larder
      retry_policy: {{retry_back_off: {{base_interval: 0.1s, max_interval: {max_retry_seconds}s}}}}",
        if delta { "DELTA_GRPC" } else { "GRPC" }
    )
}

fn cluster(address: &XdsAddress) -> String {
    let address = match address {
        XdsAddress::Tcp(address) => {
            format!(
                "socket_address: {{address: \"{}\", port_value: {}}}",
                address.ip(),
                address.port()
            )
        }
        XdsAddress::Unix(path) => format!("pipe: {{path: {}}}", json!(path.to_string_lossy())),
    };
    format!(
        r#"# Under static_resources:
clusters:
  - name: larder
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {{http2_protocol_options: {{}}}}
    load_assignment:
      cluster_name: larder
      endpoints:
        - lb_endpoints:
            - endpoint:
                address:
                  {address}
"#
    )
}
