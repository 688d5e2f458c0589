{{- if (.Values.nodeCache).enabled }}
{{- $selector := set (include "larder.labels" . | fromYaml) "app.kubernetes.io/component" "node-cache" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "larder.metadata" (list . "-node") | nindent 2 }}
data:
  {{- merge (dict "larder.yaml" (print (include "larder.nodeConfig" .) "\n")) (.Values.files | default dict) | toYaml | nindent 2 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "larder.metadata" (list . "-node") | nindent 2 }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels:
        {{- merge (include "larder.podLabels" . | fromYaml) $selector (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- $annotations := dict "checksum/larder" (include "larder.checksum" .) }}
        {{- merge $annotations (.Values.podAnnotations | default dict) (include "larder.scrapeAnnotations" . | fromYaml) | toYaml | nindent 8 }}
    spec:
      {{- include "larder.podBase" (list .) | nindent 6 }}
      {{- with (.Values.affinity).nodeAffinity }}
      affinity:
        nodeAffinity: {{ toJson . }}
      {{- end }}
      containers:
        - name: larder-node
          {{- include "larder.containerBase" . | nindent 10 }}
          args: [serve]
          {{- include "larder.probes" . | nindent 10 }}
          resources: {{ toJson (.Values.nodeCache).resources }}
          {{- /* kubelet creates the directory for root. No capability is needed to use it. */}}
          securityContext: {{ mergeOverwrite (deepCopy .Values.securityContext) (dict "runAsNonRoot" false "runAsUser" 0 "runAsGroup" 0) | toJson }}
          volumeMounts:
            {{- include "larder.ownMounts" . | nindent 12 }}
      volumes:
        - name: larder-config
          configMap: {name: {{ print (include "larder.fullname" .) "-node" | quote }}}
        - name: larder-cache
          {{- include "larder.nodeDirectory" . | nindent 10 }}
        {{- include "larder.ownVolumes" . | nindent 8 }}
{{- end }}
