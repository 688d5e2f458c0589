# Tests of the plugin under the configuration `gateway`. Those whose names start with "fails" must.
- name: the default request passes
  expect:
    forwarded: true
    status: 200
    body: null
    requestBody: null
    responseHeaders:
      X-Seen: 1
      x-notes: 'query=none end=true path=none code=\xc8\x00\x00\x00\x00\x00\x00\x00 end=true'
- name: the VM is that of the test before
  request: {method: PUT, path: "/a%20b?c=d", body: 12}
  upstream: {status: 503, body: busy}
  expect:
    status: 503
    body: busy
    requestBody: 12
    requestHeaders: {content-length: 2}
    responseHeaders: {x-seen: 2, x-notes: {matches: '^query=c=d end=false .*xf7\\x01.* end=false$'}}
- name: no token is refused
  request: {path: /auth}
  expect:
    forwarded: false
    status: 401
    body: {contains: token}
    responseHeaders: {x-refused: "yes", content-type: text/plain, x-seen: 3}
- name: a refusal of HEAD has no body
  request: {method: HEAD, path: /auth}
  expect: {status: 401, body: null, responseHeaders: {content-length: 8}}
- name: a refusal of gRPC is a status in the headers
  request: {method: POST, path: /auth, headers: {content-type: application/grpc}, body: x}
  expect: {status: 200, body: null, responseHeaders: {grpc-status: 16, grpc-message: no token}}
- name: a good token passes
  request: {method: POST, path: /auth, headers: {authorization: Bearer good}, body: "{}"}
  calls: [{cluster: authz, status: 200, headers: {x-user: alice}, body: ok}]
  upstream: {body: hello}
  expect:
    forwarded: true
    body: hello
    requestHeaders: {x-user: alice, authorization: null}
    requestBody: "{}"
- name: a bad token is refused
  request: {path: /auth, headers: {authorization: Bearer bad}}
  calls: [{status: 401, body: [ex, pired]}]
  expect: {forwarded: false, status: 403, body: 401 expired}
- name: a call times out
  request: {path: /auth/hasty, headers: {authorization: a}}
  calls: [{error: timeout}]
  expect: {forwarded: false, body: 504 upstream request timeout}
- name: a cluster is unreachable
  request: {path: /auth, headers: {authorization: a}}
  calls: [{error: unreachable}]
  expect: {forwarded: false, body: {matches: ^503 upstream connect error}}
- name: a call is reset
  request: {path: /auth, headers: {authorization: a}}
  calls: [{error: reset}]
  expect: {forwarded: false, status: 502, body: reset}
- name: one call leads to another
  request: {path: /auth/twice, headers: {authorization: a}}
  calls: [{cluster: authz, body: again}, {cluster: audit, headers: {x-user: bob}}]
  expect: {forwarded: true, requestHeaders: {x-user: bob}}
- name: a response waits for a call
  request: {path: /audit}
  calls: [{cluster: audit, body: noted}]
  upstream: {body: [a, b], trailers: {x-sum: 1}}
  expect: {body: ab, responseHeaders: {x-audit: noted}, responseTrailers: {x-sum: 1}}
- name: a timer wakes a request
  request: {method: POST, path: /delay, body: [a, b]}
  expect: {forwarded: true, requestBody: ab}
- name: chunks are buffered
  request: {method: POST, path: /shout, body: [one, " two", " three"]}
  expect: {requestBody: ONE TWO THREE}
- name: trailers end a buffered body
  request: {method: POST, path: /shout, body: [one, two], trailers: {x-sum: 6}}
  upstream: {body: [a, b], trailers: {x-internal: 1, x-sum: 2}}
  expect:
    requestBody: ONETWO
    requestTrailers: {x-sum: 6, x-count: 1}
    body: ab
    responseTrailers: {x-internal: null, x-sum: 2}
- name: chunks and trailers wait for a call
  request: {method: POST, path: /auth, headers: {authorization: a}, body: [a, b], trailers: {t: u}}
  calls: [{}]
  expect: {requestBody: ab, requestTrailers: {t: u, x-count: 1}}
- name: chunks that waited for a call are buffered
  request: {method: POST, path: /auth/shout, headers: {authorization: a}, body: [a, b]}
  calls: [{}]
  expect: {requestBody: AB}
- name: Envoy loses such chunks if trailers follow, and repeats the trailers
  request:
    {method: POST, path: /auth/shout, headers: {authorization: a}, body: [a, b], trailers: {t: u}}
  calls: [{}]
  expect: {requestBody: null, requestTrailers: {t: u, x-count: 2}}
- name: a body is refused after its headers have gone on
  request: {method: POST, path: /inspect, body: [abc, de]}
  expect: {forwarded: false, status: 400, body: 5 bytes}
- name: a response is replaced
  request: {path: /hide}
  upstream: {body: secret}
  expect: {forwarded: true, status: 404, body: hidden, responseHeaders: {x-seen: null}}
- name: a response is rewritten
  request: {path: /wrap}
  upstream: {body: hello}
  expect: {body: <<hello}
- name: a stale content-length cuts a longer body
  request: {path: /stale}
  upstream: {body: hello}
  expect: {body: <<hel}
- name: a request without a path goes nowhere
  request: {path: /no-path}
  expect: {forwarded: false, status: 404}
- name: fails on a stale content-length before a shorter body
  request: {path: /shorten}
  upstream: {body: hello}
  expect: {status: 200}
- name: fails on a reply after the response has begun
  request: {path: /too-late}
  upstream: {body: [a, b]}
  expect: {status: 500}
- name: fails on every wrong expectation
  request: {method: POST, path: /shout, headers: {a: b}, body: [c, d], trailers: {e: f}}
  upstream: {status: 201, headers: {g: h}, body: i, trailers: {j: k}}
  expect:
    status: 200
    body: {contains: x}
    responseHeaders: {g: null, absent: x}
    responseTrailers: {j: {matches: x}}
    requestHeaders: {a: x}
    requestBody: cd
    requestTrailers: {e: x}
- name: fails on a refusal
  request: {path: /auth}
  expect: {forwarded: true, status: 200}
- name: fails on another cluster
  request: {path: /auth, headers: {authorization: a}}
  calls: [{cluster: audit}]
  expect: {status: 403}
- name: fails on a call that has no answer
  request: {path: /auth, headers: {authorization: a}}
  expect: {status: 403}
- name: fails on a call that is not made
  calls: [{cluster: authz}]
  expect: {status: 200}
# Envoy's VM is dead after this one.
- name: fails on a crash, since headers cannot be changed after a resume
  request: {path: /auth/edits-late, headers: {authorization: a}}
  calls: [{}]
  expect: {status: 200}
