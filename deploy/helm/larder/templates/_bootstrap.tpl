{{/* The configuration of the chart's own Envoy. */}}
{{- define "larder.bootstrap" -}}
{{- if .Values.envoy.bootstrap -}}
{{ tpl .Values.envoy.bootstrap . }}
{{- else -}}
{{- $socket := printf "address: %q, ipv4_compat: %t" .Values.bindAddress (eq .Values.bindAddress "::") -}}
node: {id: envoy, cluster: {{ include "larder.fullname" . | quote }}}
{{ include "larder.topLevel" . }}
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}
static_resources:
  listeners:
    - name: main
      address:
        socket_address: { {{- $socket }}, port_value: {{ int .Values.envoy.port }}}
      filter_chains:
        - filters:
            {{- with include "larder.networkFilters" . }}{{ nindent 12 . }}{{ end }}
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: main
                {{- include "larder.httpSettings" . | nindent 16 }}
                {{- /* This keeps a client from choosing its own address with a header. */}}
                use_remote_address: true
                request_headers_timeout: 30s
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes: {{ toJson (.Values.envoy.routes | default list) }}
                http_filters:
                  {{- with include "larder.httpFilters" . }}{{ nindent 18 . }}{{ end }}
                  {{- include "larder.router" . | nindent 18 }}
    - name: status
      address:
        socket_address: { {{- $socket }}, port_value: {{ int .Values.envoy.statusPort }}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: status
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - {match: {path: /ready}, route: {cluster: envoy-admin}}
                        - {match: {path: /stats/prometheus}, route: {cluster: envoy-admin}}
                http_filters:
                  {{- include "larder.router" . | nindent 18 }}
  clusters:
    - name: envoy-admin
      load_assignment:
        cluster_name: envoy-admin
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9901}
    {{- include "larder.clusters" . | nindent 4 }}
    {{- with .Values.envoy.clusters }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}
{{- end -}}

{{- define "larder.router" -}}
- name: envoy.filters.http.router
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
{{- end -}}
