{{- $larder := .Subcharts.larder -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  envoy.yaml: |
    node: {id: envoy, cluster: envoy}
    {{- include "larder.topLevel" $larder | nindent 4 }}
    static_resources:
      listeners:
        - address:
            socket_address: {address: 0.0.0.0, port_value: 10000}
          filter_chains:
            - filters:
                {{- include "larder.networkFilters" $larder | nindent 16 }}
                - name: http
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                    stat_prefix: main
                    {{- include "larder.httpSettings" $larder | nindent 20 }}
                    route_config:
                      virtual_hosts:
                        - {name: all, domains: ["*"], routes: [{match: {prefix: /}, direct_response: {status: 200}}]}
                    http_filters:
                      {{- include "larder.httpFilters" $larder | nindent 22 }}
                      - name: router
                        typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
      clusters:
        {{- include "larder.clusters" $larder | nindent 8 }}
