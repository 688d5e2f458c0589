{{/* The parts of a pod with larder. From a parent chart, give each `.Subcharts.larder`. */}}

{{/* One item of `initContainers`. */}}
{{- define "larder.container" -}}
- name: larder
  {{- include "larder.containerBase" . | nindent 2 }}
  {{- if eq .Values.mode "init" }}
  args: [warm, --allow-degraded]
  {{- else }}
  args: [serve]
  restartPolicy: Always
  {{- /* The probe waits for a day, because larder retries a pull sooner than kubelet would restart it. */}}
  startupProbe:
    httpGet: {path: /readyz, port: {{ int .Values.probePort }}}
    periodSeconds: 1
    failureThreshold: 86400
  {{- include "larder.probes" . | nindent 2 }}
  {{- if .Values.lifecycle }}
  lifecycle: {{ toJson .Values.lifecycle }}
  {{- else if and .Values.envoy.enabled .Values.envoy.drainSeconds }}
  {{- /* kubelet runs this as soon as the pod is to be deleted, while Envoy's own hook sleeps. */}}
  lifecycle:
    preStop:
      exec: {command: [larder, drain, --admin, "127.0.0.1:9901"]}
  {{- end }}
  {{- end }}
  resources: {{ toJson .Values.resources }}
  securityContext: {{ toJson .Values.securityContext }}
  volumeMounts:
    {{- include "larder.ownMounts" . | nindent 4 }}
    {{- if eq .Values.mode "init" }}
    - {name: larder-envoy, mountPath: /run/larder}
    {{- end }}
    {{- if (.Values.nodeCache).enabled }}
    - {name: larder-node, mountPath: /var/cache/larder-node, readOnly: true}
    {{- end }}
{{- end -}}

{{/* Items of `volumes`. */}}
{{- define "larder.volumes" -}}
- name: larder-config
  configMap: {name: {{ include "larder.fullname" . | quote }}}
- name: larder-cache
  {{- .Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- if eq .Values.mode "init" }}
- {name: larder-envoy, emptyDir: {}}
{{- end }}
{{- if (.Values.nodeCache).enabled }}
- name: larder-node
  {{- include "larder.nodeDirectory" . | nindent 2 }}
{{- end }}
{{ include "larder.ownVolumes" . }}
{{- end -}}

{{/* Items of the proxy's `volumeMounts`. */}}
{{- define "larder.proxyVolumeMounts" -}}
- {name: larder-cache, mountPath: /var/cache/larder, readOnly: true}
{{- if eq .Values.mode "init" }}
- {name: larder-envoy, mountPath: /run/larder, readOnly: true}
{{- end }}
{{- end -}}

{{/* What the PodMonitor selects. */}}
{{- define "larder.podLabels" -}}
wasm-larder/release: {{ include "larder.fullname" . | quote }}
{{- end -}}

{{- define "larder.podAnnotations" -}}
checksum/larder: {{ include "larder.checksum" . | quote }}
{{- if eq .Values.mode "sidecar" }}{{ include "larder.scrapeAnnotations" . }}{{ end }}
{{- end -}}

{{/* The rest is shared with the DaemonSet and the gate, and is not for other charts. */}}

{{- define "larder.serviceAccount" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata := include "larder.metadata" (list . "") | fromYaml }}
  {{- set $metadata "name" (include "larder.serviceAccountName" .) | toYaml | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end -}}

{{- define "larder.scrapeAnnotations" -}}
{{- if (.Values.monitoring).annotations }}
prometheus.io/scrape: "true"
prometheus.io/port: {{ int .Values.probePort | quote }}
prometheus.io/path: /metrics
{{- end }}
{{- end -}}

{{- define "larder.containerBase" -}}
{{ include "larder.image" (list .Values.image .Chart.AppVersion) }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - {name: LARDER_CONFIG, value: /etc/larder/larder.yaml}
  {{- with .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{- define "larder.probes" -}}
ports:
  - {name: larder-metrics, containerPort: {{ int .Values.probePort }}}
readinessProbe:
  httpGet: {path: /readyz, port: {{ int .Values.probePort }}}
  timeoutSeconds: 5
  failureThreshold: 6
livenessProbe:
  httpGet: {path: /healthz, port: {{ int .Values.probePort }}}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end -}}

{{- define "larder.ownMounts" -}}
- {name: larder-config, mountPath: /etc/larder, readOnly: true}
- {name: larder-cache, mountPath: /var/cache/larder}
- {name: larder-state, mountPath: /var/lib/larder}
{{- range $index, $name := (.Values.secrets).mounted }}
- {name: larder-secret-{{ $index }}, mountPath: {{ print "/var/run/larder-secrets/" $name | quote }}, readOnly: true}
{{- end }}
{{- if or (.Values.secrets).watched .runsController }}
- {name: larder-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}
{{- with .Values.volumeMounts }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end -}}

{{- define "larder.ownVolumes" -}}
- {name: larder-state, emptyDir: {}}
{{- /* The Secrets are optional, so that a pod with a seed can start without them. */}}
{{- range $index, $name := (.Values.secrets).mounted }}
- name: larder-secret-{{ $index }}
  secret: {secretName: {{ quote $name }}, optional: true}
{{- end }}
{{- /* Unlike the automatic mount, this keeps the token from the other containers. */}}
{{- if or (.Values.secrets).watched .runsController }}
- name: larder-token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}
{{- with .Values.volumes }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end -}}

{{- define "larder.nodeDirectory" -}}
hostPath:
  path: {{ (.Values.nodeCache).path | default (printf "/var/lib/larder/%s/%s" .Release.Namespace (include "larder.fullname" .)) | quote }}
  type: DirectoryOrCreate
{{- end -}}

{{/* Takes (list CHART KEY...), and gives those of the values that are set. */}}
{{- define "larder.podBase" -}}
{{- $ := first . -}}
serviceAccountName: {{ include "larder.serviceAccountName" $ | quote }}
automountServiceAccountToken: false
enableServiceLinks: false
{{- range $key := concat (list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName") (rest .) }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}
