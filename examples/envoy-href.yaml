# Loads a plugin from the sidecar, with no shared directory. Replace
# MODULE_SHA256 with the `sha256` of a lookup, and start the sidecar first.
# docs/guides/lookups.md has the commands.
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          direct_response: {status: 200, body: {inline_string: "ok\n"}}
                http_filters:
                  - name: plugin
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                      config:
                        vm_config:
                          runtime: envoy.wasm.runtime.v8
                          code:
                            remote:
                              sha256: "MODULE_SHA256"
                              http_uri:
                                uri: "http://larder/v1/modules/sha256:MODULE_SHA256"
                                cluster: larder
                                timeout: 10s
                              retry_policy: {num_retries: 10}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: larder
      load_assignment:
        cluster_name: larder
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 7870}
