apiVersion: v2
name: larder
description: Envoy with Wasm plugins from OCI registries, delivered by the larder sidecar
type: application
version: 0.1.0
appVersion: 0.1.0
# The chart needs native sidecars, and a preStop hook that can sleep without a shell.
kubeVersion: ">=1.30.0-0"
keywords: [envoy, wasm, proxy-wasm, oci]
annotations:
  licenses: Apache-2.0
