{{- $larder := .Subcharts.larder -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {app: {{ .Release.Name }}}
  template:
    metadata:
      labels:
        app: {{ .Release.Name }}
        {{- include "larder.podLabels" $larder | nindent 8 }}
      annotations:
        checksum/envoy: {{ include (print .Template.BasePath "/envoy.yaml") . | sha256sum | quote }}
        {{- include "larder.podAnnotations" $larder | nindent 8 }}
    spec:
      serviceAccountName: {{ include "larder.serviceAccountName" $larder }}
      automountServiceAccountToken: false
      initContainers:
        {{- include "larder.container" $larder | nindent 8 }}
      containers:
        - name: proxy
          image: envoyproxy/envoy:distroless-v1.40.2
          args: [--config-path, /etc/envoy/envoy.yaml, --concurrency, "2", --disable-hot-restart]
          ports:
            - {name: http, containerPort: 10000}
          securityContext:
            runAsNonRoot: true
            runAsUser: 101
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: envoy, mountPath: /etc/envoy, readOnly: true}
            {{- include "larder.proxyVolumeMounts" $larder | nindent 12 }}
      volumes:
        - {name: envoy, configMap: {name: {{ .Release.Name }}}}
        {{- include "larder.volumes" $larder | nindent 8 }}
