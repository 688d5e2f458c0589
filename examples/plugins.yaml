# Delivers one plugin to the Envoy of envoy-plugins.yaml. examples/README.md has the walk-through.
envoy:
  xdsListen: 127.0.0.1:7872

plugins:
  - name: hello
    url: oci://localhost:5000/hello:latest
    refreshInterval: 5s

registries:
  localhost:5000:
    plainHttp: true
