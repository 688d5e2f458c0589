# For `promtool test rules`. Each alert is silent at first, and then fires for the first series only.
rule_files: [../files/alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - {series: 'larder_plugin_state{job="gateway", instance="a", name="auth", state="failed"}', values: 1x5}
      - {series: 'larder_plugin_state{job="gateway", instance="b", name="auth", state="failed"}', values: 1x5}
      - {series: 'larder_plugin_state{job="gateway", instance="c", name="limit", state="failed"}', values: 0 1 0 1 0}
      - {series: 'larder_plugin_state{job="gateway", instance="d", name="limit", state="degraded"}', values: 1x5}
      - {series: 'larder_plugin_state{job="gateway", instance="e", name="other", state="failed", container="larder-node"}', values: 1x5}
      - {series: 'larder_plugin_state{job="pods", instance="f", name="other", state="failed", app_kubernetes_io_component="node-cache"}', values: 1x5}
    alert_rule_test:
      - {alertname: LarderPluginFailed, eval_time: 0m}
      - alertname: LarderPluginFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: gateway, name: auth}
            exp_annotations:
              summary: "2 sidecar(s) have no version of auth. Envoy denies requests there, or lets all pass under FAIL_OPEN."

  - interval: 1m
    input_series:
      - {series: 'larder_plugin_state{job="gateway", instance="a", name="auth", state="degraded"}', values: 1x20}
      - {series: 'larder_plugin_state{job="gateway", instance="b", name="limit", state="degraded"}', values: 0x20}
      - {series: 'larder_plugin_state{job="gateway", instance="c", name="limit", state="ready"}', values: 1x20}
    alert_rule_test:
      - {alertname: LarderPluginDegraded, eval_time: 14m}
      - alertname: LarderPluginDegraded
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, name: auth}
            exp_annotations:
              summary: "1 sidecar(s) do not run auth as it is declared."

  - interval: 1m
    input_series:
      - {series: 'larder_plugin_proxies{job="gateway", instance="a", name="auth", runs="published"}', values: 1 0x15}
      - {series: 'larder_plugin_proxies{job="gateway", instance="a", name="auth", runs="other"}', values: 0x16}
      - {series: 'larder_plugin_proxies{job="gateway", instance="a", name="limit", runs="published"}', values: 1 0x15}
      - {series: 'larder_plugin_proxies{job="gateway", instance="a", name="limit", runs="other"}', values: 0 1x15}
      - {series: 'larder_plugin_proxies{job="gateway", instance="b", name="files", runs="published"}', values: 0x16}
    alert_rule_test:
      - {alertname: LarderPluginNotInUse, eval_time: 10m}
      - alertname: LarderPluginNotInUse
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, name: auth}
            exp_annotations:
              summary: "At 1 sidecar(s), no Envoy uses auth any more."

  - interval: 1m
    input_series:
      - {series: 'larder_plugin_info{job="gateway", instance="a", name="auth", sha256="aa"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gateway", instance="b", name="auth", sha256="aa"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gateway", instance="c", name="auth", sha256="bb"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gateway", instance="d", name="limit", sha256="cc"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gateway", instance="e", name="limit", sha256="cc"}', values: 1x35}
      - {series: 'larder_plugin_info{job="pods", instance="f", name="auth", sha256="aa", app_kubernetes_io_instance="inner"}', values: 1x35}
      - {series: 'larder_plugin_info{job="pods", instance="g", name="auth", sha256="bb", app_kubernetes_io_instance="outer"}', values: 1x35}
    alert_rule_test:
      - {alertname: LarderVersionsDiffer, eval_time: 29m}
      - alertname: LarderVersionsDiffer
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, name: auth}
            exp_annotations:
              summary: "2 different modules run as auth."

  - interval: 1m
    input_series:
      - {series: 'larder_config_ok{job="gateway", instance="a"}', values: 0x10}
      - {series: 'larder_config_ok{job="gateway", instance="b"}', values: 1x10}
    alert_rule_test:
      - {alertname: LarderConfigRejected, eval_time: 4m}
      - alertname: LarderConfigRejected
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: gateway}
            exp_annotations:
              summary: "1 sidecar(s) cannot load their configuration. They run on, but a new one would not start."

  - interval: 1m
    input_series:
      - {series: 'larder_pulls_total{job="gateway", instance="a", result="unavailable"}', values: 0+2x20}
      - {series: 'larder_pulls_total{job="gateway", instance="b", result="unavailable"}', values: 0 3x20}
      - {series: 'larder_pulls_total{job="gateway", instance="c", result="revalidated"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: LarderSourceUnavailable, eval_time: 15m}
      - alertname: LarderSourceUnavailable
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway}
            exp_annotations:
              summary: "1 sidecar(s) cannot reach a source. What is cached keeps running."

  - interval: 1m
    input_series:
      - {series: 'larder_pulls_total{job="gateway", instance="a", result="access_denied"}', values: 0+2x15}
      - {series: 'larder_pulls_total{job="gateway", instance="b", result="not_found"}', values: 0 1x15}
      - {series: 'larder_pulls_total{job="gateway", instance="c", result="unavailable"}', values: 0+2x15}
      - {series: 'larder_pulls_total{job="gateway", instance="d", result="revalidated"}', values: 0+1x15}
    alert_rule_test:
      - {alertname: LarderPullsRefused, eval_time: 10m}
      - alertname: LarderPullsRefused
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, result: access_denied}
            exp_annotations:
              summary: "Pulls end in access_denied in 1 sidecar(s)."

  - interval: 1m
    input_series:
      - {series: 'larder_mirror_failures_total{job="gateway", instance="a"}', values: 0x4 1x4 2x4 3x4 4x4 5x4}
      - {series: 'larder_mirror_failures_total{job="gateway", instance="b"}', values: 0 1x30}
    alert_rule_test:
      - {alertname: LarderMirrorFailing, eval_time: 15m}
      - alertname: LarderMirrorFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway}
            exp_annotations:
              summary: "1 sidecar(s) pass over a mirror, so its load goes to the next one or to the registry."

  - interval: 1m
    input_series:
      - {series: 'larder_secret_watch_up{job="gateway", instance="a"}', values: 0x20}
      - {series: 'larder_secret_watch_up{job="gateway", instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: LarderSecretWatchDown, eval_time: 14m}
      - alertname: LarderSecretWatchDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway}
            exp_annotations:
              summary: "1 sidecar(s) cannot watch their Secrets, and would miss a rotation."

  - interval: 1m
    input_series:
      - {series: 'larder_certificate_expiry_timestamp_seconds{job="gateway", instance="a", registry="registry.example", kind="client"}', values: 518400x20}
      - {series: 'larder_certificate_expiry_timestamp_seconds{job="gateway", instance="b", registry="registry.example", kind="ca"}', values: 691200x20}
    alert_rule_test:
      - {alertname: LarderCertificateExpiring, eval_time: 14m}
      - alertname: LarderCertificateExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, registry: registry.example, kind: client}
            exp_annotations:
              summary: "The client certificate for registry.example has expired, or will within a week."

  - interval: 1m
    input_series:
      - {series: 'larder_relay_upstream_up{job="gateway", instance="a"}', values: 0x10}
      - {series: 'larder_relay_upstream_up{job="gateway", instance="b"}', values: 1x10}
    alert_rule_test:
      - {alertname: LarderControlPlaneAway, eval_time: 4m}
      - alertname: LarderControlPlaneAway
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway}
            exp_annotations:
              summary: "1 sidecar(s) cannot reach the control plane, so their Envoys get no updates."

  - interval: 1m
    input_series:
      - {series: 'up{job="gateway", instance="a"}', values: 1 0x40}
      - {series: 'larder_build_info{job="gateway", instance="a"}', values: 1 stale}
      - {series: 'up{job="gateway", instance="b"}', values: 1x40}
      - {series: 'larder_build_info{job="gateway", instance="b"}', values: 1x40}
      - {series: 'up{job="database", instance="c"}', values: 0x40}
    alert_rule_test:
      - {alertname: LarderDown, eval_time: 5m}
      - alertname: LarderDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway}
            exp_annotations:
              summary: "1 sidecar(s) or gate replica(s) do not answer. Envoy keeps its plugins, but may not get them after a restart."

  - interval: 1m
    input_series:
      - {series: 'larder_plugin_automatic_rollback{job="gateway", instance="a", name="auth", cause="crash"}', values: 0 0 1x20}
      - {series: 'larder_plugin_automatic_rollback{job="gateway", instance="a", name="auth", cause="hang"}', values: 0x22}
      - {series: 'larder_plugin_crashes_total{job="gateway", instance="a", name="auth"}', values: 0 0 1x20}
      - {series: 'larder_plugin_crashes_total{job="gateway", instance="a", name="limit"}', values: 7x22}
    alert_rule_test:
      - {alertname: LarderPluginRolledBack, eval_time: 1m}
      - alertname: LarderPluginRolledBack
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, name: auth, cause: crash}
            exp_annotations:
              summary: "1 sidecar(s) have rolled back a release of auth by themselves (crash)."
      - {alertname: LarderPluginCrashing, eval_time: 1m}
      - alertname: LarderPluginCrashing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: gateway, name: auth}
            exp_annotations:
              summary: "auth has crashed in Envoy at 1 sidecar(s) in the last ten minutes."
      - {alertname: LarderPluginCrashing, eval_time: 15m}

  - interval: 1m
    input_series:
      - {series: 'larder_gate_up{job="gate", instance="a"}', values: 0x5}
      - {series: 'larder_gate_up{job="gate", instance="b"}', values: 0 1x4}
    alert_rule_test:
      - {alertname: LarderGateCannotServe, eval_time: 1m}
      - alertname: LarderGateCannotServe
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: gate}
            exp_annotations:
              summary: "1 gate replica(s) lack their login or their certificate, and serve nobody."

  - interval: 1m
    input_series:
      - {series: 'larder_plugin_state{job="gate", instance="a", name="auth", state="failed", container="larder-gate"}', values: 1x5}
      - {series: 'larder_plugin_state{job="gate", instance="b", name="auth", state="failed", app_kubernetes_io_component="gate"}', values: 1x5}
      - {series: 'larder_plugin_state{job="gate", instance="a", name="limit", state="failed", container="larder-gate"}', values: 0x5}
      - {series: 'larder_plugin_state{job="gate", instance="c", name="other", state="failed", container="larder-node"}', values: 1x5}
    alert_rule_test:
      - {alertname: LarderGatePluginFailed, eval_time: 0m}
      - {alertname: LarderPluginFailed, eval_time: 3m}
      - alertname: LarderGatePluginFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: gate, name: auth}
            exp_annotations:
              summary: "2 gate replica(s) have no version of auth to serve."

  - interval: 1m
    input_series:
      - {series: 'larder_gate_requests_total{job="gate", instance="a", result="no_release"}', values: 0 0 1x20}
      - {series: 'larder_gate_requests_total{job="gate", instance="b", result="no_release"}', values: 7x22}
      - {series: 'larder_gate_requests_total{job="gate", instance="b", result="unauthorized"}', values: 0+5x22}
    alert_rule_test:
      - {alertname: LarderGatePullsFail, eval_time: 1m}
      - alertname: LarderGatePullsFail
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: gate}
            exp_annotations:
              summary: "1 gate replica(s) had no release for a pull in the last ten minutes."
      - {alertname: LarderGatePullsFail, eval_time: 15m}

  - interval: 1m
    input_series:
      - {series: 'larder_plugin_info{job="gate", instance="a", name="auth", sha256="aa", container="larder-gate"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gate", instance="b", name="auth", sha256="bb", app_kubernetes_io_component="gate"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gate", instance="a", name="limit", sha256="cc", container="larder-gate"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gate", instance="b", name="limit", sha256="cc", app_kubernetes_io_component="gate"}', values: 1x35}
      - {series: 'larder_plugin_info{job="gate", instance="c", name="limit", sha256="dd", container="larder"}', values: 1x35}
    alert_rule_test:
      - {alertname: LarderGateReplicasDiffer, eval_time: 14m}
      - {alertname: LarderVersionsDiffer, eval_time: 31m}
      - alertname: LarderGateReplicasDiffer
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: gate, name: auth}
            exp_annotations:
              summary: "The gate's replicas serve 2 different modules as auth."

  - interval: 1m
    input_series:
      - {series: 'larder_controller_leader{job="gate", instance="a"}', values: 0x10}
      - {series: 'larder_resource_state{job="gate", instance="a", resource="WasmPlugin/team/auth", state="ready"}', values: 1x10}
      - {series: 'larder_controller_leader{job="led", instance="b"}', values: 0x10}
      - {series: 'larder_controller_leader{job="led", instance="c"}', values: 0 0 1x8}
      - {series: 'larder_resource_state{job="led", instance="b", resource="WasmPlugin/team/auth", state="ready"}', values: 1x10}
      - {series: 'larder_controller_leader{job="sidecars", instance="d"}', values: 0x10}
      - {series: 'larder_controller_watch_up{job="gate", instance="a"}', values: 0x10}
      - {series: 'larder_controller_watch_up{job="gate", instance="b"}', values: 0 0 1x8}
    alert_rule_test:
      - {alertname: LarderControllerHasNoLeader, eval_time: 4m}
      - alertname: LarderControllerHasNoLeader
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: gate}
            exp_annotations:
              summary: "No replica of the controller leads, so no release is promoted and no Event is written."
      - {alertname: LarderControllerWatchDown, eval_time: 4m}
      - alertname: LarderControllerWatchDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: gate}
            exp_annotations:
              summary: "1 replica(s) of the controller cannot watch the cluster, and miss changes of resources."

  - interval: 1m
    input_series:
      - {series: 'larder_controller_write_errors_total{job="gate", instance="a"}', values: 0+1x20}
      - {series: 'larder_controller_write_errors_total{job="gate", instance="b"}', values: 0 3x20}
    alert_rule_test:
      - {alertname: LarderControllerWritesFail, eval_time: 15m}
      - alertname: LarderControllerWritesFail
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: gate}
            exp_annotations:
              summary: "1 replica(s) of the controller cannot write to the cluster, so proxies may miss releases."

  - interval: 1m
    input_series:
      - {series: 'larder_resource_state{job="gate", instance="a", resource="WasmPlugin/team/auth", state="failed"}', values: 1x20}
      - {series: 'larder_resource_state{job="gate", instance="b", resource="WasmPlugin/team/auth", state="failed"}', values: 1x20}
      - {series: 'larder_resource_state{job="gate", instance="a", resource="WasmPlugin/team/limit", state="degraded"}', values: 1x20}
      - {series: 'larder_resource_state{job="gate", instance="b", resource="WasmPlugin/team/limit", state="ready"}', values: 1x20}
      - {series: 'larder_resource_state{job="gate", instance="a", resource="WasmPlugin/team/other", state="pending"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: LarderResourceFailed, eval_time: 4m}
      - alertname: LarderResourceFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: gate, resource: WasmPlugin/team/auth}
            exp_annotations:
              summary: "WasmPlugin/team/auth has no module that passes, at 2 replica(s) of the controller."
      - {alertname: LarderResourceDegraded, eval_time: 14m}
      - alertname: LarderResourceDegraded
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: gate, resource: WasmPlugin/team/limit}
            exp_annotations:
              summary: "WasmPlugin/team/limit does not have the release that it asks for."

  - interval: 1m
    input_series:
      - {series: 'larder_webhook_reviews_total{job="gate", instance="a", result="refused"}', values: 0+1x35}
      - {series: 'larder_webhook_reviews_total{job="gate", instance="a", result="warned"}', values: 0 2x35}
      - {series: 'larder_webhook_reviews_total{job="gate", instance="a", result="admitted"}', values: 0+1x35}
    alert_rule_test:
      - {alertname: LarderWebhookKeepsObjecting, eval_time: 30m}
      - alertname: LarderWebhookKeepsObjecting
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, job: gate, result: refused}
            exp_annotations:
              summary: "The webhook's reviews have kept ending in refused for 30 minutes."
