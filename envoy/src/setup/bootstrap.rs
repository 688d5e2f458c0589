//! Renders a whole configuration for an Envoy with one listener and one upstream.

use std::{net::SocketAddr, sync::Arc};

use larder_plugins::PluginSpec;
use serde_json::json;
use url::Host;

use super::{
    ConfigSource, NODE, indent,
    sections::{Sections, load_assignment, socket_address},
    under,
};

/// What a whole configuration needs besides the plugins.
pub struct ProxyOptions {
    /// Where Envoy takes traffic.
    pub listen: SocketAddr,
    /// The host and the port that it forwards to. With `None`, it answers requests with 200.
    pub upstream: Option<(Host, u16)>,
    /// Where its admin interface listens, if it has one.
    pub admin: Option<SocketAddr>,
}

/// Renders YAML that Envoy runs as it is. It forwards TCP if there are only network plugins, and has
/// no listener if there are no plugins.
pub fn render_bootstrap(
    plugins: &[Arc<PluginSpec>],
    source: &ConfigSource,
    options: &ProxyOptions,
) -> String {
    let Sections { http, network, mut clusters, top_level } = Sections::new(plugins, source);
    let last_filter = match &options.upstream {
        Some(_) if http.is_empty() => TCP_PROXY.to_owned(),
        Some(_) => connection_manager(&http, "route: {cluster: upstream}"),
        None => connection_manager(&http, DIRECT_RESPONSE),
    };
    let listener = format!(
        "- name: main\n  address:\n    {}\n  filter_chains:\n    - filters:\n{}",
        socket_address(&options.listen),
        indent(&(network + &last_filter), 8)
    );
    if let Some((host, port)) = &options.upstream {
        let (host, kind) = match host {
            Host::Domain(name) => (name.clone(), "STRICT_DNS\n  dns_lookup_family: V4_PREFERRED"),
            Host::Ipv4(address) => (address.to_string(), "STATIC"),
            Host::Ipv6(address) => (address.to_string(), "STATIC"),
        };
        let address = format!("socket_address: {{address: {}, port_value: {port}}}", json!(host));
        clusters += &format!("- name: upstream\n  type: {kind}\n");
        clusters += &load_assignment("upstream", &address);
    }
    let admin =
        options.admin.map(|it| format!("admin:\n  address:\n    {}\n", socket_address(&it)));
    let listeners = under("listeners", if plugins.is_empty() { "" } else { &listener });
    let resources = under("static_resources", &(listeners + &under("clusters", &clusters)));
    format!("{NODE}{}\n{resources}\n{top_level}", admin.unwrap_or_default())
}

/// `keys` is empty, or ends with the list of filters.
fn connection_manager(keys: &str, route: &str) -> String {
    format!(
        r#"- name: envoy.filters.network.http_connection_manager
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
    stat_prefix: main
    # This keeps a client from choosing its own address with a header.
    use_remote_address: true
    request_headers_timeout: 30s
    route_config:
      virtual_hosts:
        - name: all
          domains: ["*"]
          routes:
            - match: {{prefix: /}}
              {route}
{}      - name: envoy.filters.http.router
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
"#,
        indent(if keys.is_empty() { "http_filters:" } else { keys }, 4)
    )
}

const DIRECT_RESPONSE: &str = r#"direct_response: {status: 200, body: {inline_string: "ok\n"}}"#;
const TCP_PROXY: &str = r#"- name: envoy.filters.network.tcp_proxy
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
    stat_prefix: main
    cluster: upstream
"#;
