# Stands for your own Deployment. All that it needs for the sidecar is the label.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  labels:
    wasm-larder/sidecar: "true"
spec:
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7871"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: envoyproxy/envoy:distroless-v1.40.2
          args: [--config-path, /etc/envoy/envoy.yaml, --concurrency, "2", --disable-hot-restart]
          ports:
            - {name: http, containerPort: 10000}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: envoy, mountPath: /etc/envoy, readOnly: true}
      volumes:
        - {name: envoy, configMap: {name: envoy}}
