# What the plugin must do. `larder check --tests tests.yaml plugin.wasm` runs these.
- name: a response gets the greeting
  expect:
    forwarded: true
    status: 200
    responseHeaders: {x-plugin: hello from Rust}

- name: an error from the upstream gets it too
  request: {path: /missing}
  upstream: {status: 404, body: no such page}
  expect:
    status: 404
    body: no such page
    responseHeaders: {x-plugin: {contains: hello}}

- name: the upstream's own greeting is replaced
  upstream: {headers: {x-plugin: hello from the upstream}}
  expect:
    responseHeaders: {x-plugin: {matches: "^hello from Rust$"}}

- name: the request is left alone
  request: {method: POST, path: /orders, headers: {authorization: Bearer good}, body: "{}"}
  expect:
    forwarded: true
    requestHeaders: {authorization: Bearer good, x-plugin: null}
