# New pods start during a registry outage, from a cache that is baked into the sidecar's image.
#
#   larder warm --cache-dir seed oci://registry.example/team/auth:v1
#
#   FROM registry.example/wasm-larder:0.1.0
#   COPY seed /opt/larder/seed
image:
  repository: registry.example/wasm-larder-seeded
  tag: auth-v1

config:
  seedDirs: [/opt/larder/seed]
  plugins:
    - name: auth
      url: oci://registry.example/team/auth:v2
      # The seed contains this release, which runs until the wanted release can be pulled.
      fallback: {url: "oci://registry.example/team/auth:v1"}
