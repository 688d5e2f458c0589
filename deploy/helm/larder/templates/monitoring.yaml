{{- $labels := (.Values.monitoring).labels | default dict }}
{{- if (.Values.monitoring).podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "larder.metadata" (list . "" $labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "larder.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    {{- if or (eq .Values.mode "sidecar") (.Values.nodeCache).enabled (.Values.gate).enabled }}
    - {port: larder-metrics, path: /metrics}
    {{- end }}
    - {port: envoy-status, path: /stats/prometheus}
{{- end }}
{{- if (.Values.monitoring).rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "larder.metadata" (list . "" $labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if (.Values.monitoring).dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "larder.metadata" (list . "-dashboard" $labels (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  larder.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
