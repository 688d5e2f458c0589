{{/* Envoy's side, as `larder envoy-config` prints it. Each gives items of a list, or nothing. */}}

{{- define "larder.httpFilters" -}}
{{- include "larder.filters" (list . "HTTP") | trim -}}
{{- end -}}

{{- define "larder.networkFilters" -}}
{{- include "larder.filters" (list . "NETWORK") | trim -}}
{{- end -}}

{{- define "larder.clusters" -}}
{{- if eq .Values.mode "sidecar" -}}
{{- $address := .Values.config.envoy.xdsListen -}}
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
                {{- if hasPrefix "unix:" $address }}
                pipe: {path: {{ trimPrefix "unix:" $address | quote }}}
                {{- else }}
                socket_address:
                  address: {{ regexReplaceAll "^\\[|\\]?:[0-9]+$" $address "" | quote }}
                  port_value: {{ regexFind "[0-9]+$" $address }}
                {{- end }}
{{- end -}}
{{- end -}}

{{- define "larder.filters" -}}
{{- $ := first . -}}
{{- $type := last . -}}
{{- $prefix := print "type.googleapis.com/envoy.extensions.filters." (lower $type) -}}
{{- range $.Values.config.plugins -}}
{{- if eq (.type | default "HTTP") $type }}
- name: {{ quote .name }}
  config_discovery:
    config_source:
      resource_api_version: V3
      {{- if eq $.Values.mode "init" }}
      path_config_source: {path: {{ printf "/run/larder/%s.json" .name | quote }}}
      {{- else }}
      initial_fetch_timeout: 60s
      api_config_source:
        api_type: GRPC
        transport_api_version: V3
        grpc_services:
          - envoy_grpc:
              cluster_name: larder
              retry_policy: {retry_back_off: {base_interval: 0.1s, max_interval: 2s}}
      {{- end }}
    type_urls:
      - {{ $prefix }}.wasm.v3.Wasm
      - {{ $prefix }}.rbac.v3.RBAC
    default_config:
      "@type": {{ $prefix }}.rbac.v3.RBAC
      {{- if ne (.failStrategy | default "") "FAIL_OPEN" }}
      rules: {}
      {{- end }}
      {{- if eq $type "NETWORK" }}
      stat_prefix: {{ quote .name }}
      {{- end }}
{{- end -}}
{{- end -}}
{{- end -}}
