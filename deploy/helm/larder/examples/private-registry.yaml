# A signed plugin from a private registry, in front of a Service.
#
#   kubectl create secret docker-registry pull --docker-server registry.example ...
#   helm install gateway . -f examples/private-registry.yaml --set-file 'files.cosign\.pub=cosign.pub'
secrets:
  mounted: [pull]

config:
  plugins:
    - name: auth
      url: oci://registry.example/team/auth:v2
      imagePullSecret: pull
      pluginConfig: {issuer: https://login.example}
      fallback: {url: "oci://registry.example/team/auth:v1"}
  allowSources: [registry.example/team/*]
  signatures:
    - match: "*"
      keys: [cosign.pub]

envoy:
  routes:
    - match: {prefix: /}
      route: {cluster: app}
  clusters:
    - name: app
      type: STRICT_DNS
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: app.example, port_value: 8080}
