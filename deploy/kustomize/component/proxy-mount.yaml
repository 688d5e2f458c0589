# Only a source for the replacement. It is left out of the output.
apiVersion: wasm-larder/v1
kind: LarderProxyMount
metadata:
  name: cache
  annotations:
    config.kubernetes.io/local-config: "true"
mount: {name: larder-cache, mountPath: /var/cache/larder, readOnly: true}
