{{/* What the sidecar, the init container, the DaemonSet and the gate have in common. */}}
{{- define "larder.baseConfig" -}}
{{- $config := deepCopy .Values.config -}}
{{- $credentials := $config.credentials | default dict -}}
{{- if (.Values.secrets).mounted -}}
  {{- $_ := set $credentials "secretsDir" "/var/run/larder-secrets" -}}
{{- end -}}
{{- with (.Values.secrets).watched -}}
  {{- $_ := set $credentials "kubernetes" (dict "namespace" $.Release.Namespace "secrets" .) -}}
{{- end -}}
{{- with $credentials }}{{ $_ := set $config "credentials" . }}{{ end -}}
{{- $_ := set $config "cacheDir" "/var/cache/larder" -}}
{{- $_ := set $config "stateDir" "/var/lib/larder/state" -}}
{{- $_ := set $config "probeListen" (include "larder.listenAddress" (list . .Values.probePort)) -}}
{{- toYaml $config -}}
{{- end -}}

{{/* Takes (list CHART PORT). */}}
{{- define "larder.listenAddress" -}}
{{- $host := (first .).Values.bindAddress -}}
{{- printf "%s:%d" (ternary (printf "[%s]" $host) $host (contains ":" $host)) (int (last .)) -}}
{{- end -}}

{{- define "larder.config" -}}
{{- include "larder.checkValues" . -}}
{{- $config := include "larder.baseConfig" . | fromYaml -}}
{{- if eq .Values.mode "init" -}}
  {{- $_ := set $config "envoy" (dict "dir" "/run/larder") -}}
{{- end -}}
{{- if (.Values.nodeCache).enabled -}}
  {{- $_ := set $config "seedDirs" (prepend ($config.seedDirs | default list) "/var/cache/larder-node") -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/*
The DaemonSet only fills a cache. It runs no plugin's code, and so needs no plugin's settings.
A fallback is a plugin of its own there, since it would otherwise be pulled only when needed.
*/}}
{{- define "larder.nodeConfig" -}}
{{- $config := omit (include "larder.baseConfig" . | fromYaml) "envoy" -}}
{{- $plugins := list -}}
{{- range $config.plugins -}}
  {{- $plugin := set (pick . "name" "url" "semver" "sha256" "imagePullPolicy" "imagePullSecret" "refreshInterval") "trial" "off" -}}
  {{- $plugins = append $plugins $plugin -}}
  {{- if (.fallback).url -}}
    {{- $name := dict "name" (print .name ".fallback") -}}
    {{- $plugins = append $plugins (merge $name (pick .fallback "url" "sha256") (omit $plugin "semver" "sha256" "imagePullPolicy")) -}}
  {{- end -}}
{{- end -}}
{{- toYaml (set $config "plugins" $plugins) -}}
{{- end -}}

{{/* A hash of the settings that a running pod cannot reload. A change of it replaces the pods. */}}
{{- define "larder.checksum" -}}
{{- include "larder.checksumOf" (list . (include "larder.config" .)) -}}
{{- end -}}

{{/* Takes (list CHART LARDER.YAML). */}}
{{- define "larder.checksumOf" -}}
{{- $ := first . -}}
{{- $config := last . | fromYaml -}}
{{- $files := $.Values.files | default dict -}}
{{- if eq $.Values.mode "sidecar" -}}
  {{- $config = omit $config "plugins" "denyDigests" "signatures" -}}
  {{- $files = pick $files (($config.credentials).providerConfig | default "" | base) -}}
{{- end -}}
{{- list $config $files | toJson | sha256sum -}}
{{- end -}}

{{/* Refuses mistakes that the schema cannot see, before they reach running pods through the ConfigMap. */}}
{{- define "larder.checkValues" -}}
{{- $config := .Values.config -}}
{{- $given := concat ((.Values.secrets).mounted | default list) ((.Values.secrets).watched | default list) -}}
{{- $wanted := list -}}
{{- $names := list -}}
{{- range $config.plugins -}}
  {{- if has (lower .name) $names }}{{ fail (printf "config.plugins: the name %q is used twice" .name) }}{{ end -}}
  {{- $names = append $names (lower .name) -}}
  {{- $wanted = append $wanted .imagePullSecret -}}
{{- end -}}
{{- $paths := pick ($config.credentials | default dict) "providerConfig" "dockerConfig" | values -}}
{{- $paths = concat $paths (omit (($config.envoy).upstream | default dict) "url" "trial" | values) -}}
{{- range $config.registries -}}
  {{- with . -}}
    {{- $wanted = concat $wanted (list .pullSecret .tlsSecret) -}}
    {{- $paths = concat $paths (list .caFile .certFile .keyFile) -}}
  {{- end -}}
{{- end -}}
{{- range $config.signatures -}}
  {{- $paths = concat $paths (list .trustRoot) (.keys | default list) -}}
{{- end -}}
{{- range compact $paths -}}
  {{- if not (or (isAbs .) (hasKey ($.Values.files | default dict) (clean .))) -}}
    {{- fail (printf "config names the file %q, so give it under files if it is public, or else mount it and give its absolute path" .) -}}
  {{- end -}}
{{- end -}}
{{- range compact $wanted -}}
  {{- if not (has (trimPrefix (ternary (print $.Release.Namespace "/") "" (not (empty $.Values.secrets.watched))) (trim .)) $given) -}}
    {{- fail (printf "config names the Secret %q, so list it in secrets.mounted or secrets.watched" .) -}}
  {{- end -}}
{{- end -}}
{{- if .Values.envoy.enabled -}}
  {{- $xds := regexFind ":[0-9]+$" ($config.envoy.xdsListen | default "") | trimPrefix ":" -}}
  {{- $ports := list (int .Values.envoy.port) (int .Values.envoy.statusPort) (int .Values.probePort) (int $xds) 9901 -}}
  {{- if ne (len $ports) (len (uniq $ports)) -}}
    {{- fail "envoy.port, envoy.statusPort, probePort, config.envoy.xdsListen and Envoy's admin port 9901 must all differ" -}}
  {{- end -}}
{{- end -}}
{{- if and (eq .Values.mode "init") (not $config.plugins) -}}
  {{- fail "with `mode: init` there is nothing to do without config.plugins" -}}
{{- end -}}
{{- if ($config.envoy).upstream -}}
  {{- if eq .Values.mode "init" }}{{ fail "config.envoy.upstream needs `mode: sidecar`" }}{{ end -}}
  {{- if and .Values.envoy.enabled (not .Values.envoy.bootstrap) -}}
    {{- fail "config.envoy.upstream needs an envoy.bootstrap whose ads_config names the cluster larder" -}}
  {{- end -}}
{{- end -}}
{{- end -}}
