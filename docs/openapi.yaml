openapi: 3.1.0
info:
  title: larder
  version: 0.1.0
  description: >-
    The API on `listen`. It has no authentication. `probeListen` serves the routes tagged `probes`.
    Each GET also takes HEAD, and later releases may add fields. Any route answers 403 to a request
    that comes from a web page, and 405 to another method. reference/http-api.md says more.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers:
  - url: http://127.0.0.1:7870
security: []
tags: [{name: modules}, {name: plugins}, {name: probes}]

paths:
  /v1/lookup:
    parameters:
      - $ref: "#/components/parameters/url"
      - $ref: "#/components/parameters/policy"
      - $ref: "#/components/parameters/sha256"
      - $ref: "#/components/parameters/secret"
      - $ref: "#/components/parameters/version"
    get:
      operationId: lookup
      tags: [modules]
      summary: Says where a module is, after pulling it if need be
      responses:
        "200":
          description: The module is in the cache.
          content: {application/json: {schema: {$ref: "#/components/schemas/Lookup"}}}
        "400": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "422": {$ref: "#/components/responses/Problem"}
        "500": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}
        "507": {$ref: "#/components/responses/Problem"}

  /v1/module:
    parameters:
      - $ref: "#/components/parameters/url"
      - $ref: "#/components/parameters/policy"
      - $ref: "#/components/parameters/sha256"
      - $ref: "#/components/parameters/secret"
      - $ref: "#/components/parameters/version"
      - $ref: "#/components/parameters/Range"
      - $ref: "#/components/parameters/If-Range"
      - $ref: "#/components/parameters/If-None-Match"
    get:
      operationId: getModuleByUrl
      tags: [modules]
      summary: Gives a module's bytes, after pulling it if need be
      responses:
        "200": {$ref: "#/components/responses/Bytes"}
        "206": {$ref: "#/components/responses/Bytes"}
        "304": {description: The ETag matches.}
        "400": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "416": {$ref: "#/components/responses/Problem"}
        "422": {$ref: "#/components/responses/Problem"}
        "500": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}
        "507": {$ref: "#/components/responses/Problem"}

  /v1/modules:
    get:
      operationId: listModules
      tags: [modules]
      summary: Lists the cache, most recently used first
      responses:
        "200":
          description: The modules.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Listed"}}}}
        default: {$ref: "#/components/responses/Problem"}

  /v1/modules/{digest}:
    parameters:
      - {name: digest, in: path, required: true, schema: {$ref: "#/components/schemas/Digest"}}
      - $ref: "#/components/parameters/Range"
      - $ref: "#/components/parameters/If-Range"
      - $ref: "#/components/parameters/If-None-Match"
    get:
      operationId: getModuleByDigest
      tags: [modules]
      summary: Gives a cached module's bytes
      responses:
        "200": {$ref: "#/components/responses/Bytes"}
        "206": {$ref: "#/components/responses/Bytes"}
        "304": {description: The ETag matches.}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "416": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/plugins:
    get:
      operationId: listPlugins
      tags: [plugins]
      summary: Lists the declared and the relayed plugins, and removed ones that an Envoy uses
      responses:
        "200":
          description: Their status.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Plugin"}}}}

  /v1/plugins/{name}:
    parameters:
      - $ref: "#/components/parameters/name"
    get:
      operationId: getPlugin
      tags: [plugins]
      summary: Gives one plugin's status
      responses:
        "200": {$ref: "#/components/responses/Plugin"}
        "404": {$ref: "#/components/responses/Problem"}

  /v1/plugins/{name}/refresh:
    parameters:
      - $ref: "#/components/parameters/name"
      - name: force
        in: query
        description: Also runs the trial again, ends rollbacks, and offers Envoy the versions that it has rejected.
        schema: {type: boolean, default: false}
    post:
      operationId: refreshPlugin
      tags: [plugins]
      summary: Asks the source now, and waits for up to a minute
      responses:
        "200": {$ref: "#/components/responses/Plugin"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}

  /v1/plugins/{name}/rollback:
    parameters:
      - $ref: "#/components/parameters/name"
      - name: to
        in: query
        description: The digest of a saved version's module, manifest, index or settings.
        schema: {type: string, pattern: "^(sha256:)?[0-9A-Fa-f]{12,64}$"}
    post:
      operationId: rollBackPlugin
      tags: [plugins]
      summary: Goes one version further back, or to the given one
      responses:
        "200": {$ref: "#/components/responses/Plugin"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}

  /v1/plugins/{name}/promote:
    parameters:
      - $ref: "#/components/parameters/name"
    post:
      operationId: promotePlugin
      tags: [plugins]
      summary: Runs the release that is held back
      responses:
        "200": {$ref: "#/components/responses/Plugin"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}

  /v1/plugins/{name}/history:
    parameters:
      - $ref: "#/components/parameters/name"
    get:
      operationId: getPluginHistory
      tags: [plugins]
      summary: Lists the saved versions, and then the refused releases
      responses:
        "200":
          description: Both groups have the newest first.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Release"}}}}
        "404": {$ref: "#/components/responses/Problem"}

  /v1/status:
    get:
      operationId: getStatus
      tags: [plugins]
      summary: Gives the whole sidecar's status
      responses:
        "200":
          description: The status.
          content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}

  /:
    get:
      operationId: getPage
      tags: [plugins]
      summary: The status page
      responses:
        "200": {description: One self-contained page., content: {text/html: {}}}
        default: {$ref: "#/components/responses/Problem"}

  /healthz:
    get:
      operationId: getHealth
      tags: [probes]
      summary: Answers while the process runs
      responses:
        "200": {description: It runs., content: {text/plain: {}}}

  /readyz:
    get:
      operationId: getReadiness
      tags: [probes]
      summary: Answers 200 while every plugin that fails closed can run, or has run in Envoy
      responses:
        "200": {description: It is ready., content: {text/plain: {}}}
        "503": {$ref: "#/components/responses/Problem"}

  /metrics:
    get:
      operationId: getMetrics
      tags: [probes]
      summary: Prometheus metrics
      responses:
        "200": {description: The metrics., content: {application/openmetrics-text: {}}}

components:
  parameters:
    url:
      name: url
      in: query
      required: true
      description: An `oci://`, `https://` or `http://` URL. No scheme means `oci://`.
      schema: {type: string, maxLength: 8192, examples: ["oci://registry.example/team/auth:v1"]}
    policy:
      name: policy
      in: query
      description: The default is `Always` for the tag `latest`, and otherwise `IfNotPresent`.
      schema: {type: string, enum: [Always, IfNotPresent, Never]}
    sha256:
      name: sha256
      in: query
      description: The digest of the index, the manifest or the module.
      schema: {type: string, pattern: "^(sha256:)?[0-9A-Fa-f]{64}$"}
    secret:
      name: secret
      in: query
      description: The only Secret whose logins are used.
      schema: {type: string, maxLength: 1024}
    version:
      name: version
      in: query
      description: "`Always` is a hit while this equals the version last confirmed with the source."
      schema: {type: string, maxLength: 1024}
    name: {name: name, in: path, required: true, schema: {type: string}}
    Range: {name: Range, in: header, description: A single range., schema: {type: string}}
    If-Range: {name: If-Range, in: header, schema: {type: string}}
    If-None-Match: {name: If-None-Match, in: header, schema: {type: string}}

  responses:
    Bytes:
      description: The module, or the range of it that was asked for.
      headers:
        ETag: {description: Its digest in quotes., schema: {type: string}}
      content: {application/wasm: {}}
    Plugin:
      description: The plugin's status. It never holds the plugin's settings.
      content: {application/json: {schema: {$ref: "#/components/schemas/Plugin"}}}
    Problem:
      description: An error. guides/troubleshooting.md says what to do about each code.
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}

  schemas:
    Hex: {type: string, pattern: "^[0-9a-f]{64}$"}
    HexOrNull: {type: [string, "null"], pattern: "^[0-9a-f]{64}$"}
    Digest: {type: string, pattern: "^sha256:[0-9a-f]{64}$"}
    DigestOrNull: {type: [string, "null"], pattern: "^sha256:[0-9a-f]{64}$"}
    Outcome: {type: string, enum: [hit, pulled, revalidated, stale]}
    Verdict: {type: [string, "null"], enum: [pass, fail, inconclusive, null]}
    Signers: {type: array, items: {type: string}, description: The keys and identities that satisfy the rules.}
    Code:
      type: string
      enum:
        - invalid_request
        - forbidden_source
        - access_denied
        - not_found
        - not_cached
        - checksum_mismatch
        - no_module
        - invalid_module
        - incompatible_module
        - untrusted_module
        - too_large
        - unavailable
        - cache_full
        - disk_error

    Problem:
      type: object
      required: [status, title, code, detail]
      properties:
        status: {type: integer}
        title: {type: string}
        code: {$ref: "#/components/schemas/Code"}
        detail: {type: string, description: "The step that failed, the cause, and what to try."}
        url: {type: string}

    Lookup:
      type: object
      required: [url, outcome, sha256, size, path, href, manifestDigest, indexDigest]
      properties:
        url: {type: string, description: "Normalised, with any password and query redacted."}
        outcome: {$ref: "#/components/schemas/Outcome"}
        sha256: {$ref: "#/components/schemas/Hex"}
        size: {type: integer}
        path: {type: string, description: "A read-only file, which stays for at least a minute."}
        href: {type: string, description: The route for its bytes.}
        manifestDigest: {$ref: "#/components/schemas/DigestOrNull"}
        indexDigest: {$ref: "#/components/schemas/DigestOrNull"}
        signedBy: {$ref: "#/components/schemas/Signers"}
        warning: {type: string, description: "Why it is stale, or fails a rule that only warns."}

    Listed:
      type: object
      required: [sha256, size, path, href, pinned, held, lastUsed, sources]
      properties:
        sha256: {$ref: "#/components/schemas/Hex"}
        size: {type: integer}
        path: {type: string}
        href: {type: string}
        pinned: {type: boolean}
        held: {type: boolean, description: Whether a plugin keeps it.}
        lastUsed: {type: string, format: date-time}
        sources:
          type: array
          items:
            type: object
            required: [url, manifestDigest, indexDigest]
            properties:
              url: {type: string}
              manifestDigest: {$ref: "#/components/schemas/DigestOrNull"}
              indexDigest: {$ref: "#/components/schemas/DigestOrNull"}
              signedBy: {$ref: "#/components/schemas/Signers"}
              untrusted: {type: string, description: Why it fails a signature rule.}

    Plugin:
      type: object
      required: [name, url, state, sha256, previous, accepted, error, code, warning, type, failStrategy,
        fallback, relayed, verdict, signedBy, outcome, size, path, href, manifestDigest, indexDigest,
        lastCheck, nextAttempt, history, configError, held, notice, proxies, vm_id, removed,
        publishedUrl, tag, trialReason, progress, rollout, automaticRollback, crashes, disabled, semver,
        gateDigest]
      properties:
        name: {type: string}
        url: {type: string}
        state: {type: string, enum: [pending, ready, degraded, failed]}
        sha256: {$ref: "#/components/schemas/HexOrNull", description: The module that is published.}
        previous: {$ref: "#/components/schemas/HexOrNull", description: The module that was published before.}
        accepted: {$ref: "#/components/schemas/HexOrNull", description: The module that Envoy last accepted.}
        held: {$ref: "#/components/schemas/HexOrNull", description: The module that promote would run.}
        error: {type: [string, "null"], description: Why the wanted version does not run.}
        code:
          anyOf: [{$ref: "#/components/schemas/Code"}, {enum: [rolled_back, held_back, config_unavailable]}, {type: "null"}]
        warning: {type: [string, "null"], description: Why the source could not confirm it.}
        type: {type: string, enum: [HTTP, NETWORK]}
        failStrategy: {type: string, enum: [FAIL_CLOSE, FAIL_OPEN, FAIL_RELOAD]}
        fallback: {type: boolean, description: Whether the fallback runs.}
        relayed: {type: boolean, description: Whether a control plane names it.}
        removed: {type: boolean, description: "Whether it is no longer declared, but still served."}
        notice: {type: [string, "null"], description: Where what Envoy does differs from what the state suggests.}
        proxies: {type: array, items: {$ref: "#/components/schemas/Proxy"}}
        progress: {type: string, enum: [complete, under_way, stopped], description: Whether Envoy runs the wanted version in full.}
        rollout:
          anyOf: [{$ref: "#/components/schemas/Rollout"}, {type: "null"}]
        automaticRollback:
          enum: [crash, hang, canary, null]
          description: Why the sidecar has gone back to the published version by itself.
        crashes: {type: integer, description: The crashes that Envoy has reported since the sidecar started.}
        disabled: {type: boolean, description: Whether every request passes without the plugin.}
        vm_id: {type: [string, "null"]}
        publishedUrl: {type: [string, "null"]}
        tag: {type: [string, "null"]}
        verdict: {$ref: "#/components/schemas/Verdict"}
        trialReason: {type: [string, "null"], description: "Why the verdict is not a pass, or what went wrong in a built-in exchange."}
        signedBy: {$ref: "#/components/schemas/Signers"}
        outcome:
          anyOf: [{$ref: "#/components/schemas/Outcome"}, {type: "null"}]
        size: {type: [integer, "null"]}
        path: {type: [string, "null"]}
        href: {type: [string, "null"]}
        manifestDigest: {$ref: "#/components/schemas/DigestOrNull"}
        indexDigest: {$ref: "#/components/schemas/DigestOrNull"}
        gateDigest: {$ref: "#/components/schemas/DigestOrNull", description: The manifest that the gate serves as `current`.}
        semver: {type: [string, "null"], description: The range of tags that the plugin follows.}
        lastCheck: {type: [string, "null"], format: date-time}
        nextAttempt: {type: [string, "null"], format: date-time}
        history:
          type: array
          description: Newest first.
          items:
            type: object
            required: [at, what]
            properties:
              at: {type: string, format: date-time}
              what: {type: string}
        configError: {type: [string, "null"]}

    Proxy:
      type: object
      description: An Envoy that is subscribed to a plugin, and the version that it runs.
      required: [node, envoyVersion, runs, reports, sha256, url, tag, verdict]
      properties:
        node: {type: string}
        envoyVersion: {type: [string, "null"]}
        runs: {type: string, enum: [published, baseline, disabled, outdated, kept, stand_in, nothing]}
        reports: {type: [boolean, "null"], description: Whether it sends reports. It is null for a relayed plugin.}
        sha256: {$ref: "#/components/schemas/HexOrNull"}
        url: {type: [string, "null"]}
        tag: {type: [string, "null"]}
        verdict: {$ref: "#/components/schemas/Verdict"}

    Rollout:
      type: object
      required: [baseline, until, canary]
      properties:
        baseline: {$ref: "#/components/schemas/HexOrNull", description: The module that a rollback would go to.}
        until: {type: [string, "null"], format: date-time, description: When the step or the watch ends.}
        canary:
          type: [object, "null"]
          required: [percent, step, steps, counts, baselineCounts]
          properties:
            percent: {type: integer}
            step: {type: integer}
            steps: {type: integer}
            counts: {$ref: "#/components/schemas/Counts"}
            baselineCounts: {$ref: "#/components/schemas/Counts"}

    Counts:
      type: object
      description: What one version did with the sampled requests of a canary's step.
      required: [requests, refused, limited, errors, crashes, slowerThan]
      properties:
        requests: {type: integer}
        refused: {type: integer, description: "The plugin answered, but not with 429."}
        limited: {type: integer, description: The plugin answered 429.}
        errors: {type: integer, description: "The plugin let it through, and the answer was a 5xx."}
        crashes: {type: integer}
        slowerThan:
          type: array
          items: {type: integer}
          description: How many took longer than 50, 100, 200, 400, 800, 1600 and 3200 ms, without the upstream.

    Release:
      type: object
      required: [state, sha256, configHash, url, tag, verdict, publishedAt, endedAt, reason]
      properties:
        state: {type: string, enum: [published, saved, rolled_back, held, refused]}
        sha256: {$ref: "#/components/schemas/HexOrNull", description: "The module, or the image if it gave none."}
        configHash: {$ref: "#/components/schemas/HexOrNull"}
        url: {type: [string, "null"]}
        tag: {type: [string, "null"]}
        verdict: {$ref: "#/components/schemas/Verdict"}
        publishedAt: {type: [string, "null"], format: date-time}
        endedAt: {type: [string, "null"], format: date-time}
        reason: {type: [string, "null"], description: "Why it ended, or was refused."}

    Status:
      type: object
      required: [ready, configError, restartNeeded, plugins, removed, undeclared, upstream, gate, controller]
      properties:
        ready: {type: boolean}
        configError: {type: [string, "null"], description: Why the configuration file was not reloaded.}
        restartNeeded: {type: array, items: {type: string}, description: Changed keys that wait for a restart.}
        plugins: {type: array, items: {$ref: "#/components/schemas/Plugin"}}
        removed: {type: array, items: {$ref: "#/components/schemas/Plugin"}, description: "No longer declared, but still served."}
        undeclared: {type: array, items: {type: string}, description: Names that an Envoy asks for and that no plugin has.}
        upstream:
          type: [object, "null"]
          required: [url, streams, error]
          properties:
            url: {type: string}
            streams: {type: integer}
            error: {type: [string, "null"]}
        gate:
          type: [object, "null"]
          required: [listen, error]
          properties:
            listen: {type: string}
            error: {type: [string, "null"], description: Why the gate can serve nobody.}
        controller:
          type: [object, "null"]
          required: [leader, problems, writeErrors, resources]
          properties:
            leader: {type: boolean, description: Whether this replica follows tags and writes.}
            problems: {type: array, items: {type: string}, description: Why watches on the API server are failing.}
            writeErrors: {type: integer}
            resources:
              type: array
              description: One for each plugin of each resource.
              items:
                type: object
                required: [resource, url, follows, state, sha256, reason, message]
                properties:
                  resource: {type: string, description: "The kind, the namespace, the name and any entry, with slashes between them."}
                  url: {type: [string, "null"], description: "The tag that is followed, or else the URL that the mesh pulls."}
                  follows: {type: boolean}
                  state: {enum: [pending, ready, degraded, failed]}
                  sha256: {type: [string, "null"], description: "The module that the gate serves, or else the one that was checked."}
                  reason: {enum: [PluginReady, PluginRefused, PluginUnchecked, ReleaseHeldBack, null]}
                  message: {type: [string, "null"]}
