# A pull-through cache in the cluster takes the fleet's downloads. Pull a release through it once
# before a rollout, because it may pass every request on to the registry until it has the module.
config:
  plugins:
    - name: auth
      url: oci://registry.example/team/auth:stable
      imagePullPolicy: Always
  registries:
    registry.example:
      mirrors: [mirror.example]
      # With true, the registry gets no load while the mirror is down, and new pods get no plugin.
      mirrorsOnly: false
    mirror.example:
      tlsSecret: mirror-ca # a Secret with the mirror's ca.crt

secrets:
  mounted: [mirror-ca]
