plugins:
  - {name: auth, url: 'oci://registry.example/auth:v1', pluginConfig: {realm: example}}
  - {name: limit, url: 'oci://registry.example/limit:v1', pluginConfig: {rate: 20}, pluginName: main, vmConfig: {env: [{name: ZONE, value: eu}, {name: POD, valueFrom: HOST}]}}
  - {name: audit, url: 'oci://registry.example/audit:v1', failStrategy: FAIL_OPEN, type: NETWORK}
  - {name: cors, url: 'oci://registry.example/cors:v1'}
  - {name: broken, url: 'oci://registry.example/broken:v1', fallback: {url: 'oci://registry.example/limit:v1'}}
cacheDir: cache
