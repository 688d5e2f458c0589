# For /etc/larder/larder.yaml. The sockets are for root and the user larder, and xds.sock also for its group.
cacheDir: /var/lib/larder
listen: unix:/run/larder/api.sock
probeListen: 127.0.0.1:7871

envoy:
  xdsListen: unix:/run/larder/xds.sock

# credentials:
#   dockerConfig: config.json

plugins:
  # - name: auth
  #   url: oci://registry.example/team/auth:v1
