# Every key is optional. docs/configuration.md lists them all.
cacheDir: /var/cache/larder
maxCacheSize: 512Mi
expiry: 30d
listen: 127.0.0.1:7870
probeListen: 0.0.0.0:7871
logFormat: json

credentials:
  dockerConfig: /etc/larder/pull/.dockerconfigjson

registries:
  localhost:5000:
    plainHttp: true
