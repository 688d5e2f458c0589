# Adds the sidecar to each Deployment that has the label `wasm-larder/sidecar: "true"`. The first
# container must be the proxy, and the ConfigMap `larder` must hold larder.yaml. See ../example.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: sidecar.yaml
    target: {kind: Deployment, labelSelector: wasm-larder/sidecar=true}
  # The patch above puts the sidecar first, where it could wait for ever for something that another
  # init container sets up. This patch moves the sidecar to the end.
  - patch: |-
      - {op: test, path: /spec/template/spec/initContainers/0/name, value: larder}
      - {op: move, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/-}
    target: {kind: Deployment, labelSelector: wasm-larder/sidecar=true}

# This mounts the cache in the proxy's container. It is a replacement, because a patch would need
# that container's name, or a list of mounts that exists already.
resources: [proxy-mount.yaml]
replacements:
  - source: {kind: LarderProxyMount, fieldPath: mount}
    targets:
      - select: {kind: Deployment, labelSelector: wasm-larder/sidecar=true}
        fieldPaths: ["spec.template.spec.containers.0.volumeMounts.[name=larder-cache]"]
        options: {create: true}
