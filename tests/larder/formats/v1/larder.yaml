cacheDir: cache
envoy: {dir: envoy}
signatures: [{match: 'oci://registry.example/*', keys: [cosign.pub]}]
plugins:
  - {name: auth, url: 'oci://registry.example/auth:v1', pluginConfig: {realm: example}}
