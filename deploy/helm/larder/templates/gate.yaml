{{- if (.Values.gate).enabled }}
{{- include "larder.checkGateValues" . }}
{{- $gate := .Values.gate }}
{{- $name := print (include "larder.fullname" .) "-gate" }}
{{- $selector := include "larder.gateSelector" . | fromYaml }}
{{- $values := set (include "larder.gateValues" . | fromYaml) "config" .Values.config }}
{{- $view := dict "Chart" .Chart "Release" .Release "Values" $values "runsController" (.Values.controller).enabled }}
{{- $hasWebhook := include "larder.hasWebhook" . }}
{{- $config := include "larder.gateConfig" $view }}
{{- if $gate.serviceAccount.create }}
{{ include "larder.serviceAccount" $view }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "larder.metadata" (list . "-gate") | nindent 2 }}
data:
  {{- merge (dict "larder.yaml" (print $config "\n")) (.Values.files | default dict) | toYaml | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "larder.metadata" (list . "-gate") | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $gate.replicas) }}
  replicas: {{ int $gate.replicas }}
  {{- end }}
  {{- /* A replica that has its plugins is not stopped until its replacement has them too. */}}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels:
        {{- merge (include "larder.podLabels" . | fromYaml) $selector $values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $annotations := dict "checksum/larder" (include "larder.checksumOf" (list $view $config)) }}
        {{- merge $annotations $values.podAnnotations (include "larder.scrapeAnnotations" . | fromYaml) | toYaml | nindent 8 }}
    spec:
      {{- include "larder.podBase" (list $view "affinity" "topologySpreadConstraints") | nindent 6 }}
      {{- if not $gate.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
          {{- /* Otherwise the replicas that an upgrade is about to stop would count. */}}
          matchLabelKeys: [pod-template-hash]
        {{- end }}
      {{- end }}
      {{- /* After the hook, pulls that are under way get up to shutdownTimeout. */}}
      terminationGracePeriodSeconds: {{ add $gate.drainSeconds 15 }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      {{- with .Values.initContainers }}
      initContainers: {{ toJson . }}
      {{- end }}
      containers:
        - name: larder-gate
          {{- include "larder.containerBase" . | nindent 10 }}
          args: [serve]
          {{- $probes := include "larder.probes" . | fromYaml }}
          {{- $ports := append $probes.ports (dict "name" "gate" "containerPort" (int $gate.port)) }}
          {{- if $hasWebhook }}
          {{- $ports = append $ports (dict "name" "webhook" "containerPort" (int .Values.controller.webhook.port)) }}
          {{- end }}
          {{- set $probes "ports" $ports | toYaml | nindent 10 }}
          {{- if $gate.drainSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int $gate.drainSeconds }}}
          {{- end }}
          resources: {{ toJson $gate.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            {{- include "larder.ownMounts" $view | nindent 12 }}
            {{- if (.Values.nodeCache).enabled }}
            - {name: larder-node, mountPath: /var/cache/larder-node, readOnly: true}
            {{- end }}
            {{- if $hasWebhook }}
            - {name: larder-webhook, mountPath: /var/run/larder-webhook, readOnly: true}
            - {name: larder-webhook-tls, mountPath: /var/run/larder-webhook-tls, readOnly: true}
            {{- end }}
      volumes:
        - name: larder-config
          configMap: {name: {{ quote $name }}}
        - {name: larder-cache, emptyDir: {}}
        {{- if (.Values.nodeCache).enabled }}
        - name: larder-node
          {{- include "larder.nodeDirectory" . | nindent 10 }}
        {{- end }}
        {{- if $hasWebhook }}
        {{- $secret := print (include "larder.fullname" .) "-webhook" }}
        - name: larder-webhook
          secret: {secretName: {{ quote $secret }}}
        - name: larder-webhook-tls
          secret: {secretName: {{ .Values.controller.webhook.tlsSecret | default $secret | quote }}}
        {{- end }}
        {{- include "larder.ownVolumes" $view | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata := include "larder.metadata" (list . "") | fromYaml }}
  {{- set $metadata "name" (include "larder.gateServiceName" .) | toYaml | nindent 2 }}
  {{- with $gate.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $gate.service.type }}
  {{- with $gate.service.externalTrafficPolicy }}
  externalTrafficPolicy: {{ . }}
  {{- end }}
  {{- /* During a release, another replica may not yet have the module that a manifest names. */}}
  sessionAffinity: ClientIP
  selector: {{ toJson $selector }}
  ports:
    - {name: {{ if $gate.tlsSecret }}https{{ else }}http{{ end }}, port: {{ int $gate.service.port }}, targetPort: gate}
{{- if $gate.podDisruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "larder.metadata" (list . "-gate") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- $policy := $gate.networkPolicy | default dict }}
{{- if $policy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "larder.metadata" (list . "-gate") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson $selector }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: {{ int $gate.port }}}]
      from: {{ toJson ($policy.from | default list) }}
    - ports: [{port: {{ int .Values.probePort }}}]
      from: {{ toJson ($policy.metricsFrom | default list) }}
    {{- if $hasWebhook }}
    - ports: [{port: {{ int .Values.controller.webhook.port }}}]
      from: {{ toJson ($policy.webhookFrom | default list) }}
    {{- end }}
  {{- with $policy.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
