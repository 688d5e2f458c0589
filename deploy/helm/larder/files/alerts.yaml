# Prometheus rules. docs/guides/troubleshooting.md says what to do about each alert.
# The rules name no job, so one copy covers every sidecar that a Prometheus scrapes. They count
# sidecars, so a fleet raises one alert and not one for each pod.
groups:
  - name: wasm-larder
    rules:
      - alert: LarderPluginFailed
        # The node cache's DaemonSet serves no traffic, and the gate has an alert of its own. Their
        # label depends on whether they are scraped through a PodMonitor or through annotations.
        expr: >-
          sum by (namespace, job, name)
          (larder_plugin_state{state="failed", container!~"larder-node|larder-gate", app_kubernetes_io_component!~"node-cache|gate"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} sidecar(s) have no version of {{ $labels.name }}. Envoy denies requests there, or lets all pass under FAIL_OPEN."

      - alert: LarderPluginDegraded
        expr: sum by (namespace, job, name) (larder_plugin_state{state!="ready"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecar(s) do not run {{ $labels.name }} as it is declared."

      - alert: LarderPluginRolledBack
        expr: sum by (namespace, job, name, cause) (larder_plugin_automatic_rollback) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecar(s) have rolled back a release of {{ $labels.name }} by themselves ({{ $labels.cause }})."

      - alert: LarderPluginCrashing
        expr: count by (namespace, job, name) (increase(larder_plugin_crashes_total[10m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has crashed in Envoy at {{ $value }} sidecar(s) in the last ten minutes."

      - alert: LarderPluginNotInUse
        # This fires only if an Envoy was subscribed before, because an Envoy that reads files never is.
        expr: >-
          count by (namespace, job, name)
          (sum without (runs) (larder_plugin_proxies) == 0
          and sum without (runs) (max_over_time(larder_plugin_proxies[1d])) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "At {{ $value }} sidecar(s), no Envoy uses {{ $labels.name }} any more."

      - alert: LarderVersionsDiffer
        # When pods are scraped through annotations, all Helm releases share one job.
        expr: >-
          count by (namespace, job, app_kubernetes_io_instance, name)
          (count by (namespace, job, app_kubernetes_io_instance, name, sha256)
          (larder_plugin_info{container!="larder-gate", app_kubernetes_io_component!="gate"})) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} different modules run as {{ $labels.name }}."

      - alert: LarderConfigRejected
        expr: count by (namespace, job) (larder_config_ok == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} sidecar(s) cannot load their configuration. They run on, but a new one would not start."

      - alert: LarderSourceUnavailable
        expr: count by (namespace, job) (rate(larder_pulls_total{result="unavailable"}[5m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecar(s) cannot reach a source. What is cached keeps running."

      - alert: LarderPullsRefused
        expr: count by (namespace, job, result) (rate(larder_pulls_total{result!~"pulled|revalidated|unavailable"}[5m]) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pulls end in {{ $labels.result }} in {{ $value }} sidecar(s)."

      - alert: LarderMirrorFailing
        expr: count by (namespace, job) (rate(larder_mirror_failures_total[10m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecar(s) pass over a mirror, so its load goes to the next one or to the registry."

      - alert: LarderSecretWatchDown
        expr: count by (namespace, job) (larder_secret_watch_up == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecar(s) cannot watch their Secrets, and would miss a rotation."

      - alert: LarderCertificateExpiring
        expr: min by (namespace, job, registry, kind) (larder_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} certificate for {{ $labels.registry }} has expired, or will within a week."

      - alert: LarderControlPlaneAway
        expr: count by (namespace, job) (larder_relay_upstream_up == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecar(s) cannot reach the control plane, so their Envoys get no updates."

      - alert: LarderDown
        expr: count by (namespace, job) (up == 0 and on (job, instance) last_over_time(larder_build_info[1d]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecar(s) or gate replica(s) do not answer. Envoy keeps its plugins, but may not get them after a restart."

      - alert: LarderGateCannotServe
        expr: count by (namespace, job) (larder_gate_up == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} gate replica(s) lack their login or their certificate, and serve nobody."

      - alert: LarderGatePluginFailed
        expr: >-
          sum by (namespace, job, name)
          (larder_plugin_state{state="failed", container="larder-gate"}
          or larder_plugin_state{state="failed", app_kubernetes_io_component="gate"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} gate replica(s) have no version of {{ $labels.name }} to serve."

      - alert: LarderGatePullsFail
        # One is enough, because Istio and Envoy Gateway do not try again.
        expr: count by (namespace, job) (increase(larder_gate_requests_total{result="no_release"}[10m]) > 0)
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} gate replica(s) had no release for a pull in the last ten minutes."

      - alert: LarderGateReplicasDiffer
        expr: >-
          count by (namespace, job, app_kubernetes_io_instance, name)
          (count by (namespace, job, app_kubernetes_io_instance, name, sha256)
          (larder_plugin_info{container="larder-gate"} or larder_plugin_info{app_kubernetes_io_component="gate"})) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gate's replicas serve {{ $value }} different modules as {{ $labels.name }}."

      - alert: LarderControllerHasNoLeader
        # A larder that runs no controller has no leader either, but it also has no resources.
        expr: >-
          max by (namespace, job, app_kubernetes_io_instance) (larder_controller_leader) == 0
          and count by (namespace, job, app_kubernetes_io_instance) (larder_resource_state)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No replica of the controller leads, so no release is promoted and no Event is written."

      - alert: LarderControllerWatchDown
        expr: count by (namespace, job) (larder_controller_watch_up == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replica(s) of the controller cannot watch the cluster, and miss changes of resources."

      - alert: LarderControllerWritesFail
        expr: count by (namespace, job) (rate(larder_controller_write_errors_total[10m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replica(s) of the controller cannot write to the cluster, so proxies may miss releases."

      - alert: LarderResourceFailed
        expr: count by (namespace, job, resource) (larder_resource_state{state="failed"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.resource }} has no module that passes, at {{ $value }} replica(s) of the controller."

      - alert: LarderResourceDegraded
        # One replica is enough, because only the leader knows that a release is held back.
        expr: count by (namespace, job, resource) (larder_resource_state{state=~"pending|degraded"} == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} does not have the release that it asks for."

      - alert: LarderWebhookKeepsObjecting
        # Whoever runs kubectl sees the answer. A tool that keeps applying may show it to nobody.
        expr: sum by (namespace, job, result) (rate(larder_webhook_reviews_total{result!="admitted"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The webhook's reviews have kept ending in {{ $labels.result }} for 30 minutes."
