# Delivers one plugin to an Envoy that runs with envoy-plugins.yaml.
envoy:
  xdsListen: 127.0.0.1:7872

plugins:
  - name: hello
    url: oci://localhost:5000/hello:latest
    refreshInterval: 5s

registries:
  localhost:5000:
    plainHttp: true
