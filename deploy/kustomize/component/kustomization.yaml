# Adds the sidecar to each Deployment that has the label `wasm-larder/sidecar: "true"`. The first
# container must be the proxy, and the ConfigMap `larder` must hold larder.yaml. See ../example.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: sidecar.yaml
    target: {kind: Deployment, labelSelector: wasm-larder/sidecar=true}
  # That has put it first, where it could wait for ever for what another init container sets up.
  - patch: |-
      - {op: test, path: /spec/template/spec/initContainers/0/name, value: larder}
      - {op: move, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/-}
    target: {kind: Deployment, labelSelector: wasm-larder/sidecar=true}

# A patch would need the proxy container's name, or a list of mounts that exists already.
resources: [proxy-mount.yaml]
replacements:
  - source: {kind: LarderProxyMount, fieldPath: mount}
    targets:
      - select: {kind: Deployment, labelSelector: wasm-larder/sidecar=true}
        fieldPaths: ["spec.template.spec.containers.0.volumeMounts.[name=larder-cache]"]
        options: {create: true}
