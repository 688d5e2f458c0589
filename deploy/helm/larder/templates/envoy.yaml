{{- if .Values.envoy.enabled }}
{{- $selector := set (include "larder.labels" . | fromYaml) "app.kubernetes.io/component" "proxy" }}
{{- $bootstrap := include "larder.bootstrap" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "larder.metadata" (list . "-envoy") | nindent 2 }}
data:
  envoy.yaml: |
    {{- $bootstrap | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "larder.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.replicas) }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- /* A pod that has its plugins is not stopped until its replacement has them too. */}}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels:
        {{- merge (include "larder.podLabels" . | fromYaml) $selector (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- $annotations := dict "checksum/envoy" (sha256sum $bootstrap) }}
        {{- merge $annotations (.Values.podAnnotations | default dict) (include "larder.podAnnotations" . | fromYaml) | toYaml | nindent 8 }}
    spec:
      {{- include "larder.podBase" (list . "affinity" "topologySpreadConstraints") | nindent 6 }}
      {{- /* The sidecar is stopped after Envoy, and takes up to shutdownTimeout. */}}
      terminationGracePeriodSeconds: {{ add .Values.envoy.drainSeconds 15 }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      initContainers:
        {{- with .Values.initContainers }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- include "larder.container" . | nindent 8 }}
      containers:
        - name: envoy
          {{- include "larder.image" (list .Values.envoy.image "") | nindent 10 }}
          args:
            - --config-path
            - /etc/envoy/envoy.yaml
            - --concurrency
            - {{ int .Values.envoy.concurrency | quote }}
            - --disable-hot-restart
            {{- /* By default, Envoy would take ten minutes to ask all clients to leave. */}}
            - --drain-strategy
            - immediate
            {{- with .Values.envoy.args }}{{ toYaml . | nindent 12 }}{{ end }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.envoy.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ int .Values.envoy.port }}}
            - {name: envoy-status, containerPort: {{ int .Values.envoy.statusPort }}}
          readinessProbe:
            httpGet: {path: /ready, port: {{ int .Values.envoy.statusPort }}}
            periodSeconds: 2
            {{- /* Envoy's main thread answers the probe, and that thread is busy while it compiles a plugin. */}}
            timeoutSeconds: 15
          {{- if .Values.envoy.drainSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int .Values.envoy.drainSeconds }}}
          {{- end }}
          resources: {{ toJson .Values.envoy.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: envoy-config, mountPath: /etc/envoy, readOnly: true}
            {{- include "larder.proxyVolumeMounts" . | nindent 12 }}
            {{- with .Values.envoy.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- with .Values.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        - name: envoy-config
          configMap: {name: {{ print (include "larder.fullname" .) "-envoy" | quote }}}
        {{- include "larder.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "larder.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.externalTrafficPolicy }}
  externalTrafficPolicy: {{ . }}
  {{- end }}
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
    {{- with .Values.service.extraPorts }}{{ toYaml . | nindent 4 }}{{ end }}
{{- if .Values.podDisruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "larder.metadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- end }}
