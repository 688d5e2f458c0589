# A gate for Istio or Envoy Gateway, with no Envoy of the chart's own. The proxies pull
# oci://larder-gate.<namespace>.svc:7880/auth:current.
#
#   kubectl create secret generic gate-login --from-literal username=mesh --from-file password
#   helm install larder . -f examples/gate.yaml
envoy:
  enabled: false

gate:
  enabled: true
  loginSecret: gate-login
  networkPolicy:
    from:
      - namespaceSelector:
          matchLabels: {istio-injection: enabled}
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: istio-ingress}

config:
  plugins:
    - name: auth
      url: oci://registry.example/team/auth
      semver: ^1.2
