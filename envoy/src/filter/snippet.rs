//! The configuration that makes Envoy ask for the declared plugins.

use std::{path::PathBuf, sync::Arc};

use serde_json::json;

use super::{Resource, file_in, resource::type_urls};
use crate::{
    config::Address,
    plugins::{Declaration, FilterKind},
};

/// Paths are absolute.
pub(crate) enum Delivery {
    Files(PathBuf),
    Grpc { address: Address, delta: bool, is_relay: bool },
}

/// YAML. Users' text goes in as JSON, which is YAML too.
pub(crate) fn render(plugins: &[Arc<Declaration>], delivery: &Delivery) -> String {
    let mut sections = Vec::new();
    for (kind, heading) in [
        (FilterKind::Http, "# In the HTTP connection manager, before the router:\nhttp_filters:\n"),
        (FilterKind::Network, "# In the filter chain, before its last filter:\nfilters:\n"),
    ] {
        let of_kind = plugins.iter().filter(|plugin| plugin.wanted.settings.slot.kind == kind);
        let filters: String = of_kind.map(|plugin| filter(plugin, delivery)).collect();
        if !filters.is_empty() {
            sections.push(heading.to_owned() + &filters);
        }
    }
    if let Delivery::Grpc { address, delta, is_relay } = delivery {
        sections.extend(is_relay.then(|| aggregated(*delta)));
        sections.push(cluster(address));
    }
    sections.push(
        "# At the top level, unless there is one:\nnode: {id: envoy, cluster: envoy}\n".into(),
    );
    sections.join("\n")
}

fn filter(plugin: &Declaration, delivery: &Delivery) -> String {
    let slot = plugin.wanted.settings.slot;
    let source = match delivery {
        Delivery::Files(dir) => {
            format!(
                "path_config_source: {{path: {}}}",
                json!(file_in(dir, &plugin.name).to_string_lossy())
            )
        }
        Delivery::Grpc { delta, .. } => format!(
            "initial_fetch_timeout: 60s
        api_config_source:
          {}",
            api(*delta, 2).replace('\n', "\n          ")
        ),
    };
    let ([wasm, rbac], stand_in) = (type_urls(slot.kind), Resource::stand_in(&plugin.name, slot));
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
        stand_in.filter(),
    )
}

fn aggregated(delta: bool) -> String {
    format!(
        "# At the top level:
dynamic_resources:
  cds_config: {{ads: {{}}, resource_api_version: V3}}
  lds_config: {{ads: {{}}, resource_api_version: V3}}
  ads_config:
    {}
",
        // These retries reach the control plane, from a whole fleet.
        api(delta, 30).replace('\n', "\n    ")
    )
}

fn api(delta: bool, most_seconds_to_retry: u32) -> String {
    format!(
        "api_type: {}
transport_api_version: V3
grpc_services:
  - envoy_grpc:
      cluster_name: larder
      retry_policy: {{retry_back_off: {{base_interval: 0.1s, max_interval: {most_seconds_to_retry}s}}}}",
        if delta { "DELTA_GRPC" } else { "GRPC" }
    )
}

fn cluster(address: &Address) -> String {
    let address = match address {
        Address::Tcp(address) => {
            format!(
                "socket_address: {{address: \"{}\", port_value: {}}}",
                address.ip(),
                address.port()
            )
        }
        Address::Unix(path) => format!("pipe: {{path: {}}}", json!(path.to_string_lossy())),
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
