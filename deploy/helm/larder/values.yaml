# Build the image from the Containerfile, and push it where your cluster can pull it.
image:
  repository: wasm-larder
  tag: "" # the chart's appVersion
  digest: "" # overrides the tag
  pullPolicy: IfNotPresent

# sidecar: delivers the plugins over gRPC, and upgrades them live.
# init: pulls them once before Envoy starts, and writes them to files for Envoy.
mode: sidecar

# larder.yaml. Running pods follow `plugins`, `denyDigests` and `signatures`, and any other change
# replaces them. The chart sets the directories, `probeListen` and where Secrets come from.
config:
  plugins: []
  # - name: auth
  #   url: oci://registry.example/team/auth:v1
  #   imagePullSecret: pull
  maxCacheSize: 256MiB
  logFormat: json
  # Only `kubectl exec` reaches this. With 127.0.0.1:7870, `kubectl port-forward` does too, and so
  # does every container of the pod.
  listen: unix:/var/lib/larder/api.sock
  envoy:
    xdsListen: 127.0.0.1:7872

# Public files to put beside larder.yaml, by name: keys for `signatures`, authorities, providers.
files: {}

# Secrets with logins or certificates for registries. Envoy's container sees none of them.
secrets:
  mounted: [] # no RBAC; a change arrives within about a minute
  watched: [] # a Role limited to these names; a change arrives at once

serviceAccount:
  create: true
  name: "" # the Deployment's name
  annotations: {}

# For probes, metrics and the gate. Use "::" in a cluster without IPv4.
bindAddress: 0.0.0.0
probePort: 7871

# The memory limit leaves room for a plugin's trial. There is no CPU limit, which would only slow a pod's start.
resources:
  requests: {cpu: 50m, memory: 48Mi}
  limits: {memory: 256Mi}

securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

# Additions to larder's container, written as in a pod's spec.
env: []
lifecycle: {} # with the chart's own Envoy, a preStop hook that runs `larder drain`
volumeMounts: []
volumes: []

# The source of the cache's volume. The default is an emptyDir, which outlasts a container's
# restart, but not its pod. All pods would share a claim, so it must be ReadWriteMany, and writable for
# larder's user: set podSecurityContext.fsGroup.
cacheVolume: {}

# A DaemonSet keeps the plugins in this directory of each node, and the pods read it as a seed.
# Both then need a namespace at the `privileged` Pod Security level.
nodeCache:
  enabled: false
  path: "" # /var/lib/larder/<namespace>/<the Deployment's name>
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 192Mi}

envoy:
  # With false, the chart creates no Deployment of Envoy. Use that for a gate, or for a chart of your own.
  enabled: true
  image:
    repository: envoyproxy/envoy
    tag: distroless-v1.40.2
    digest: ""
    pullPolicy: IfNotPresent
  port: 10000
  statusPort: 10001 # /ready and /stats/prometheus
  concurrency: 2
  # Envoy's own Route and Cluster messages.
  routes:
    - match: {prefix: /}
      direct_response: {status: 200, body: {inline_string: "Set envoy.routes.\n"}}
  clusters: []
  # Envoy's whole configuration instead, as a template. It must answer /ready on statusPort, and
  # have its admin interface on 127.0.0.1:9901 to be drained.
  bootstrap: ""
  # How long Envoy keeps serving once its pod is being deleted. It asks clients to leave meanwhile.
  drainSeconds: 15
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  args: [] # more flags, such as [--log-level, warn]
  env: []
  volumeMounts: []

replicas: 2 # null leaves it to an autoscaler
service:
  type: ClusterIP
  port: 80
  extraPorts: [] # such as {name: https, port: 443, targetPort: 10443}, for an envoy.bootstrap
  externalTrafficPolicy: "" # Local lets plugins see a load balancer's clients
  annotations: {}
# Lets a drained node take one pod at a time.
podDisruptionBudget: true

fullnameOverride: ""
imagePullSecrets: []
initContainers: [] # these run before larder
extraContainers: []
podSecurityContext: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""

# A registry in the cluster that serves the releases of config.plugins which passed their checks.
# Its pods share `image`, `config`, `files`, `secrets`, `nodeCache`, `env`, `volumes`, `volumeMounts`,
# `initContainers`, `imagePullSecrets` and both security contexts with the sidecar.
gate:
  enabled: false
  # One of these two is required.
  loginSecret: "" # a Secret with username, password and optionally previousPassword
  anonymous: false
  # A Secret with tls.crt and tls.key. The chart mounts both Secrets in the gate's pods alone,
  # unless `secrets` lists them.
  tlsSecret: ""
  port: 7880
  replicas: 2 # null leaves it to an autoscaler
  # How long a replica keeps serving once it is being deleted, while the Service drops it.
  drainSeconds: 5
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 384Mi}
  service:
    name: "" # the gate's Deployment's name
    type: ClusterIP
    port: 7880
    externalTrafficPolicy: ""
    annotations: {}
  # Each list of sources is a NetworkPolicy's `from`, where [] means any address.
  networkPolicy:
    enabled: true
    from: [{namespaceSelector: {}}] # who may pull: by default, every pod of the cluster
    metricsFrom: [{namespaceSelector: {}}]
    webhookFrom: [] # the API server, which is usually not a pod
    egress: [] # a NetworkPolicy's `egress` rules; with none, all is allowed
  podDisruptionBudget: true
  serviceAccount:
    create: true
    name: "" # the gate's Deployment's name
    annotations: {}
  # These two are added to the values of the same name above.
  podLabels:
    # A proxy in this pod would need its plugins from the gate that it stands in front of.
    sidecar.istio.io/inject: "false"
  podAnnotations: {}
  # These three default to the values of the same name above.
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  affinity: {}
  topologySpreadConstraints: [] # by default, over nodes and zones where that is possible

# Checks the plugins of Istio's, Envoy Gateway's and Higress's resources. It runs in the gate's pods.
controller:
  enabled: false
  # It can read every Secret in these. The default is the release's namespace, and ["*"] means all.
  namespaces: []
  webhook:
    enabled: true
    port: 7843
    # Helm makes a certificate and a token, and keeps them across upgrades. `helm template` and
    # Argo CD make new ones each time, so with those, set these three.
    tlsSecret: "" # tls.crt and tls.key, for <the Deployment's name>-webhook.<namespace>.svc
    caBundle: "" # the certificate of its authority, as PEM
    token: "" # at least 16 lower-case letters and digits, by which the webhook knows the API server
    # For the ValidatingWebhookConfiguration. cert-manager.io/inject-ca-from can replace caBundle.
    annotations: {}

monitoring:
  annotations: true # prometheus.io/scrape and related annotations
  podMonitor: false # these two need the Prometheus Operator
  rules: false
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {} # for the three objects above, so that Prometheus and Grafana select them
