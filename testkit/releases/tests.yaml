# One test for each sentence of README.md about what the plugin does.
- name: a public path needs no login
  request: {path: /static/app.js, headers: {x-user: alice}}
  expect: {requestHeaders: {x-user: null}}
- name: another path needs a login
  request: {path: /api/items?next=/static/}
  expect: {forwarded: false, status: 401}
- name: a key names its user
  request: {path: /api/items/1, headers: {x-api-key: Key-4f1c9A}}
  upstream: {headers: {x-internal: "yes"}, body: ok}
  expect: {requestHeaders: {x-user: alice}, responseHeaders: {x-internal: null}}
- name: an unknown key is refused
  request: {path: /api/items/1, headers: {x-api-key: Key-000000}}
  expect: {forwarded: false, status: 401}
- name: a token names its user
  request: {path: /api/items/1, headers: {authorization: Bearer carol.4102444800.86bcf052964c3b3d}}
  expect: {requestHeaders: {x-user: carol}}
- name: an expired token is refused
  request: {path: /api/items/1, headers: {authorization: Bearer carol.1600000000.d493c7d4bdd1fa4b}}
  expect: {forwarded: false, status: 401}
- name: a forged token is refused
  request: {path: /api/items/1, headers: {authorization: Bearer carol.4102444800.0}}
  expect: {forwarded: false, status: 401}
- name: the decider may refuse
  request: {path: /admin, headers: {x-api-key: Key-77d0bE}}
  calls: [{cluster: upstream, status: 403}]
  expect: {forwarded: false, status: 403}
- name: a decider that fails refuses too
  request: {path: /admin, headers: {x-api-key: Key-77d0bE}}
  calls: [{cluster: upstream, error: timeout}]
  expect: {forwarded: false, status: 403}
- name: the decider may allow
  request: {path: /admin, headers: {x-api-key: Key-4f1c9A}}
  calls: [{cluster: upstream, status: 200}]
  expect: {requestHeaders: {x-user: alice}}
- name: an order has a quantity
  request: {method: POST, path: /api/orders, headers: {x-api-key: Key-4f1c9A}, body: '{"quantity": 1}'}
  expect: {forwarded: true, status: 200}
- name: an order without a quantity is refused
  request: {method: POST, path: /api/orders, headers: {x-api-key: Key-4f1c9A}, body: "{}"}
  expect: {forwarded: false, status: 400}
