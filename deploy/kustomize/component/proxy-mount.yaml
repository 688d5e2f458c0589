# This object only holds values for the replacement in kustomization.yaml. It is not in the output.
apiVersion: wasm-larder/v1
kind: LarderProxyMount
metadata:
  name: cache
  annotations:
    config.kubernetes.io/local-config: "true"
mount: {name: larder-cache, mountPath: /var/cache/larder, readOnly: true}
