larder:
  envoy:
    enabled: false
  secrets:
    watched: [pull]
  config:
    plugins:
      - name: auth
        url: oci://registry.example/team/auth:v1
        imagePullSecret: pull
