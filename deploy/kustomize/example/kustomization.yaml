apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [gateway.yaml]
components: [../component]

images:
  - {name: wasm-larder, newName: registry.example/wasm-larder, newTag: 0.1.0}

configMapGenerator:
  - name: larder
    files: [larder.yaml]
    # With a stable name, running pods follow an edit, and keep their last good plugins.
    options: {disableNameSuffixHash: true}
  - name: envoy
    files: [envoy.yaml]
