# This is what `larder envoy-config --config plugins.yaml --bootstrap` prints.
node: {id: envoy, cluster: envoy}

static_resources:
  listeners:
    - name: main
      address:
        socket_address: {address: "127.0.0.1", port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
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
                        - match: {prefix: /}
                          direct_response: {status: 200, body: {inline_string: "ok\n"}}
                # With these, a plugin sees the same path and host as the upstream.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                strip_any_host_port: true
                strip_trailing_host_dot: true
                # The sidecar is told of crashes and of long requests, and gets a sample of other requests while it asks for one.
                access_log:
                  - name: larder
                    filter:
                      or_filter:
                        filters:
                          - runtime_filter:
                              runtime_key: larder.sampled_per_million
                              percent_sampled: {numerator: 0, denominator: MILLION}
                              use_independent_randomness: true
                          - duration_filter: {comparison: {op: GE, value: {default_value: 9000, runtime_key: larder.stuck_after}}}
                          - and_filter:
                              filters:
                                - grpc_status_filter: {statuses: [UNAVAILABLE]}
                                - extension_filter:
                                    name: envoy.access_loggers.extension_filters.cel
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                                      expression: response.code_details == 'wasm_fail_stream'
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.grpc.v3.HttpGrpcAccessLogConfig
                      common_config:
                        log_name: larder
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: larder}}
                        buffer_flush_interval: 0.1s
                        filter_state_objects_to_log:
                          - larder.random
                          - envoy.extensions.filters.http.composite.matched_actions
                          - envoy.filters.network.http_connection_manager.local_reply_owner
                http_filters:
                  # This comes before the plugins. It decides which requests a canary gets.
                  - name: larder.random
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config
                      on_request_headers:
                        - object_key: larder.random
                          factory_key: envoy.string
                          format_string: {text_format_source: {inline_string: "%UNIQUE_ID%"}}
                  - name: "hello"
                    config_discovery:
                      config_source:
                        resource_api_version: V3
                        initial_fetch_timeout: 60s
                        api_config_source:
                          api_type: GRPC
                          transport_api_version: V3
                          grpc_services:
                            - envoy_grpc:
                                cluster_name: larder
                                retry_policy: {retry_back_off: {base_interval: 0.1s, max_interval: 2s}}
                              initial_metadata: [{key: larder-composite, value: "1"}]
                      type_urls:
                        - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                        - type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
                        - type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
                      default_config: {"@type":"type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC","rules":{}}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: larder
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: larder
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: "127.0.0.1", port_value: 7872}

# The statistics tell the sidecar which plugin has crashed, and stop when a worker hangs.
stats_flush_interval: 0.5s
stats_sinks:
  - name: larder
    typed_config:
      "@type": type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig
      transport_api_version: V3
      grpc_service: {envoy_grpc: {cluster_name: larder}}
      report_counters_as_deltas: true
      histogram_emit_mode: SUMMARY
# Through this layer the sidecar asks for a sample of the access log.
layered_runtime:
  layers:
    - name: larder
      rtds_layer:
        name: larder
        rtds_config:
          resource_api_version: V3
          initial_fetch_timeout: 0.1s
          api_config_source:
            api_type: GRPC
            transport_api_version: V3
            grpc_services:
              - envoy_grpc:
                  cluster_name: larder
                  retry_policy: {retry_back_off: {base_interval: 0.1s, max_interval: 2s}}
    - {name: admin, admin_layer: {}}
# Envoy ends if a plugin hangs one of its threads, so that it can be restarted.
watchdogs:
  main_thread_watchdog: {kill_timeout: 30s}
  worker_watchdog: {kill_timeout: 30s}
