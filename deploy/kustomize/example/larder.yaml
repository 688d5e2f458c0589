# The component sets the directories and probeListen. It mounts the Secret larder-pull, if there is one.
listen: unix:/var/lib/larder/api.sock
logFormat: json
maxCacheSize: 256MiB

envoy:
  xdsListen: 127.0.0.1:7872

plugins:
  - name: auth
    url: oci://registry.example/team/auth:v1
