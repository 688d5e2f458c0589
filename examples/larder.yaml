# Every key is optional. docs/reference/configuration.md lists them all.
cacheDir: /var/cache/larder
maxCacheSize: 512Mi
expiry: 30d
listen: 127.0.0.1:7870
probeListen: 0.0.0.0:7871
logFormat: json

allowSources: [registry.example/team/*]

credentials:
  secretsDir: /etc/larder/secrets

registries:
  registry.example:
    pullSecret: pull
    tlsSecret: tls
    mirrors: [mirror.kube-system:5000]
  mirror.kube-system:5000:
    plainHttp: true

envoy:
  xdsListen: unix:/run/larder/xds.sock

plugins:
  - name: auth
    url: oci://registry.example/team/auth:v2
    pluginConfig: {issuer: https://login.example}
    fallback: {url: "oci://registry.example/team/auth:v1"}
