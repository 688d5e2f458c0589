{{/* The pieces of Envoy's configuration that `larder envoy-config` prints. Each template gives list items, or nothing. */}}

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
      {{- $denies := ne (.failStrategy | default "") "FAIL_OPEN" }}
      {{- if and $denies (eq $type "NETWORK") }}
      "@type": {{ $prefix }}.wasm.v3.Wasm
      config:
        name: {{ quote .name }}
        root_id: ""
        failure_policy: FAIL_CLOSED
        vm_config:
          vm_id: {{ quote .name }}
          runtime: envoy.wasm.runtime.v8
          environment_variables: {host_env_keys: [], key_values: {}}
          # A plugin that closes each new connection.
          code: {local: {inline_bytes: AGFzbQEAAAABEANgAX8Bf2AAAGADf39/AX8CGgEDZW52EnByb3h5X2Nsb3NlX3N0cmVhbQAAAwUEAQAAAgUDAQAAB3sGBm1lbW9yeQIAF3Byb3h5X2FiaV92ZXJzaW9uXzBfMl8xAAEGbWFsbG9jAAIXcHJveHlfb25fbmV3X2Nvbm5lY3Rpb24AAxhwcm94eV9vbl9kb3duc3RyZWFtX2RhdGEABBZwcm94eV9vbl91cHN0cmVhbV9kYXRhAAQKGAQCAAsEAEEACwkAQQIQABpBAQsEAEEBCw==}}
      {{- else }}
      "@type": {{ $prefix }}.rbac.v3.RBAC
      {{- if $denies }}
      rules: {}
      {{- end }}
      {{- if eq $type "NETWORK" }}
      stat_prefix: {{ quote .name }}
      {{- end }}
      {{- end }}
{{- end -}}
{{- end -}}
{{- end -}}
