{{/* The pieces of Envoy's configuration that `larder envoy-config` prints. Each template gives list items or keys, or nothing. */}}

{{- define "larder.httpFilters" -}}
{{- $filters := include "larder.filters" (list . "HTTP") | trim -}}
{{- if and $filters (eq .Values.mode "sidecar") -}}
- name: larder.random
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config
    on_request_headers:
      - object_key: larder.random
        factory_key: envoy.string
        format_string: {text_format_source: {inline_string: "%UNIQUE_ID%"}}
{{ end -}}
{{ $filters }}
{{- end -}}

{{/* Keys of the HTTP connection manager. */}}
{{- define "larder.httpSettings" -}}
normalize_path: true
merge_slashes: true
path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
strip_any_host_port: true
strip_trailing_host_dot: true
{{- if eq .Values.mode "sidecar" }}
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
{{- end -}}
{{- end -}}

{{/* Keys at the top level of Envoy's configuration. */}}
{{- define "larder.topLevel" -}}
watchdogs:
  main_thread_watchdog: {kill_timeout: 30s}
  worker_watchdog: {kill_timeout: 30s}
{{- if eq .Values.mode "sidecar" }}
stats_flush_interval: 0.5s
stats_sinks:
  - name: larder
    typed_config:
      "@type": type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig
      transport_api_version: V3
      grpc_service: {envoy_grpc: {cluster_name: larder}}
      report_counters_as_deltas: true
      histogram_emit_mode: SUMMARY
layered_runtime:
  layers:
    - name: larder
      rtds_layer:
        name: larder
        rtds_config:
          resource_api_version: V3
          initial_fetch_timeout: 0.1s
          api_config_source:
            {{- include "larder.apiConfigSource" . | nindent 12 }}
    - {name: admin, admin_layer: {}}
{{- end -}}
{{- end -}}

{{- define "larder.apiConfigSource" -}}
api_type: GRPC
transport_api_version: V3
grpc_services:
  - envoy_grpc:
      cluster_name: larder
      retry_policy: {retry_back_off: {base_interval: 0.1s, max_interval: 2s}}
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
        {{- include "larder.apiConfigSource" $ | nindent 8 }}
            {{- if eq $type "HTTP" }}
            initial_metadata: [{key: larder-composite, value: "1"}]
            {{- end }}
      {{- end }}
    type_urls:
      - {{ $prefix }}.wasm.v3.Wasm
      - {{ $prefix }}.rbac.v3.RBAC
      {{- if eq $type "HTTP" }}
      - type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
      {{- end }}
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
