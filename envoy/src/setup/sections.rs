//! The sections of Envoy's configuration that larder needs, as YAML. Names and paths are written as
//! JSON, which quotes them and is valid YAML.

use std::{net::SocketAddr, sync::Arc};

use larder_plugins::{FilterKind, PluginSpec, filter_file_path};
use serde_json::json;

use super::{
    ACTIONS_KEY, COMPOSITE_HEADER, CRASH_DETAILS, ConfigSource, REPLY_OWNER_KEY, RUNTIME_LAYER,
    SAMPLE_KEY, STUCK_AFTER, XdsAddress, indent, under,
};
use crate::filter::{
    composite::{self, RANDOM_KEY},
    encode, rbac_type_url, wasm_type_url,
};

/// A section is empty if it is not needed.
pub(super) struct Sections {
    /// Keys of the HTTP connection manager. The last one is the list `http_filters`.
    pub(super) http: String,
    /// Entries for a filter chain's `filters`.
    pub(super) network: String,
    /// Entries for `clusters`.
    pub(super) clusters: String,
    pub(super) top_level: String,
}

impl Sections {
    pub(super) fn new(plugins: &[Arc<PluginSpec>], source: &ConfigSource) -> Self {
        let [mut http, network] = [FilterKind::Http, FilterKind::Network].map(|kind| {
            let of_kind = plugins.iter().filter(|plugin| plugin.wanted.settings.slot.kind == kind);
            of_kind.map(|plugin| filter(plugin, source)).collect::<String>()
        });
        let (mut clusters, mut top_level) = (String::new(), String::new());
        if let ConfigSource::Grpc { address, delta, is_relay } = source {
            clusters = cluster(address);
            top_level.extend(is_relay.then(|| ads_config(*delta)));
            top_level.extend((!plugins.is_empty()).then(statistics_and_sampling));
        }
        top_level.extend((!plugins.is_empty()).then_some(WATCHDOG));
        if !http.is_empty() {
            let [log, first_filter] = match source {
                ConfigSource::Grpc { .. } => [access_log(), random_value()],
                ConfigSource::Files(_) => Default::default(),
            };
            http =
                format!("{NORMALISATION}{log}{}", under("http_filters", &(first_filter + &http)));
        }
        Self { http, network, clusters, top_level }
    }
}

fn filter(plugin: &PluginSpec, source: &ConfigSource) -> String {
    let slot = plugin.wanted.settings.slot;
    let is_http = slot.kind == FilterKind::Http;
    let source = match source {
        ConfigSource::Files(dir) => {
            let path = json!(filter_file_path(dir, &plugin.name).to_string_lossy());
            format!("path_config_source: {{path: {path}}}")
        }
        ConfigSource::Grpc { delta, .. } => {
            let mut source = api_config_source(*delta, 2);
            if is_http {
                source +=
                    &format!("    initial_metadata: [{{key: {COMPOSITE_HEADER}, value: \"1\"}}]");
            }
            format!("initial_fetch_timeout: 60s\n{}", under("api_config_source", &source))
        }
    };
    let types = [wasm_type_url(slot.kind), rbac_type_url(slot.kind)];
    let types = types.into_iter().chain(is_http.then_some(composite::TYPE_URL));
    format!(
        "- name: {}
  config_discovery:
    config_source:
      resource_api_version: V3
{}    type_urls:
{}    default_config: {}
",
        json!(plugin.name),
        indent(&source, 6),
        types.map(|type_url| format!("      - {type_url}\n")).collect::<String>(),
        encode::to_json(encode::typed_config(encode::stand_in(&plugin.name, slot).into())),
    )
}

fn random_value() -> String {
    format!(
        r#"# This comes before the plugins. It decides which requests a canary gets.
- name: {RANDOM_KEY}
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config
    on_request_headers:
      - object_key: {RANDOM_KEY}
        factory_key: envoy.string
        format_string: {{text_format_source: {{inline_string: "%UNIQUE_ID%"}}}}
"#
    )
}

/// The status filter comes first because it is cheap. It takes HTTP's 503 as gRPC's `UNAVAILABLE`.
fn access_log() -> String {
    let stuck_after = STUCK_AFTER.as_millis();
    format!(
        r#"# The sidecar is told of crashes and of long requests, and gets a sample of other requests while it asks for one.
access_log:
  - name: larder
    filter:
      or_filter:
        filters:
          - runtime_filter:
              runtime_key: {SAMPLE_KEY}
              percent_sampled: {{numerator: 0, denominator: MILLION}}
              use_independent_randomness: true
          - duration_filter: {{comparison: {{op: GE, value: {{default_value: {stuck_after}, runtime_key: larder.stuck_after}}}}}}
          - and_filter:
              filters:
                - grpc_status_filter: {{statuses: [UNAVAILABLE]}}
                - extension_filter:
                    name: envoy.access_loggers.extension_filters.cel
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                      expression: response.code_details == '{CRASH_DETAILS}'
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.access_loggers.grpc.v3.HttpGrpcAccessLogConfig
      common_config:
        log_name: larder
        transport_api_version: V3
        grpc_service: {{envoy_grpc: {{cluster_name: larder}}}}
        buffer_flush_interval: 0.1s
        filter_state_objects_to_log:
          - {RANDOM_KEY}
          - {ACTIONS_KEY}
          - {REPLY_OWNER_KEY}
"#
    )
}

/// Envoy has an admin layer only by default, so it must be listed beside any other.
fn statistics_and_sampling() -> String {
    format!(
        r#"# The statistics tell the sidecar which plugin has crashed, and stop when a worker hangs.
stats_flush_interval: 0.5s
stats_sinks:
  - name: larder
    typed_config:
      "@type": type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig
      transport_api_version: V3
      grpc_service: {{envoy_grpc: {{cluster_name: larder}}}}
      report_counters_as_deltas: true
      histogram_emit_mode: SUMMARY
# Through this layer the sidecar asks for a sample of the access log.
layered_runtime:
  layers:
    - name: {RUNTIME_LAYER}
      rtds_layer:
        name: {RUNTIME_LAYER}
        rtds_config:
          resource_api_version: V3
          initial_fetch_timeout: 0.1s
          api_config_source:
{}    - {{name: admin, admin_layer: {{}}}}
"#,
        indent(&api_config_source(false, 2), 12)
    )
}

fn ads_config(delta: bool) -> String {
    format!(
        "dynamic_resources:
  cds_config: {{ads: {{}}, resource_api_version: V3}}
  lds_config: {{ads: {{}}, resource_api_version: V3}}
  ads_config:
{}",
        // The back-off is long because a whole fleet's retries reach the control plane.
        indent(&api_config_source(delta, 30), 4)
    )
}

fn api_config_source(delta: bool, max_retry_seconds: u32) -> String {
    format!(
        "api_type: {}
transport_api_version: V3
grpc_services:
  - envoy_grpc:
      cluster_name: larder
      retry_policy: {{retry_back_off: {{base_interval: 0.1s, max_interval: {max_retry_seconds}s}}}}
",
        if delta { "DELTA_GRPC" } else { "GRPC" }
    )
}

fn cluster(address: &XdsAddress) -> String {
    let address = match address {
        XdsAddress::Tcp(address) => socket_address(address),
        XdsAddress::Unix(path) => format!("pipe: {{path: {}}}", json!(path.to_string_lossy())),
    };
    format!(
        r#"- name: larder
  typed_extension_protocol_options:
    envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
      "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
      explicit_http_config: {{http2_protocol_options: {{}}}}
{}"#,
        load_assignment("larder", &address)
    )
}

/// The last key of a cluster that has one address.
pub(super) fn load_assignment(cluster: &str, address: &str) -> String {
    format!(
        "  load_assignment:
    cluster_name: {cluster}
    endpoints:
      - lb_endpoints:
          - endpoint:
              address:
                {address}
"
    )
}

pub(super) fn socket_address(address: &SocketAddr) -> String {
    format!("socket_address: {{address: \"{}\", port_value: {}}}", address.ip(), address.port())
}

const NORMALISATION: &str = "\
# With these, a plugin sees the same path and host as the upstream.
normalize_path: true
merge_slashes: true
path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
strip_any_host_port: true
strip_trailing_host_dot: true
";

/// The limit is far above the time that a large plugin needs to start. Envoy 1.36 applies the main
/// thread's limit to its workers, so both are set.
const WATCHDOG: &str = "\
# Envoy ends if a plugin hangs one of its threads, so that it can be restarted.
watchdogs:
  main_thread_watchdog: {kill_timeout: 30s}
  worker_watchdog: {kill_timeout: 30s}
";
