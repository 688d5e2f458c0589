{{/*
The chart's values as the gate's pod sees them. With these, the templates of the sidecar's pod
also make the gate's.
*/}}
{{- define "larder.gateValues" -}}
{{- $gate := .Values.gate -}}
{{- $values := omit .Values "config" "global" | deepCopy -}}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" -}}
  {{- with get $gate $key }}{{ $_ := set $values $key . }}{{ end -}}
{{- end -}}
{{- /* The proxies' own would select the wrong pods. */ -}}
{{- range $key := list "affinity" "topologySpreadConstraints" -}}
  {{- $_ := set $values $key (get $gate $key) -}}
{{- end -}}
{{- range $key := list "podLabels" "podAnnotations" -}}
  {{- $_ := set $values $key (merge dict (get $gate $key | default dict) (get $values $key | default dict)) -}}
{{- end -}}
{{- $account := deepCopy $gate.serviceAccount -}}
{{- if and $account.create (not $account.name) -}}
  {{- $_ := set $account "name" (print (include "larder.fullname" .) "-gate") -}}
{{- end -}}
{{- $watched := (.Values.secrets).watched | default list -}}
{{- $mounted := (.Values.secrets).mounted | default list -}}
{{- range compact (list $gate.loginSecret $gate.tlsSecret) -}}
  {{- if not (has . (concat $watched $mounted)) }}{{ $mounted = append $mounted . }}{{ end -}}
{{- end -}}
{{- $_ := set $values "serviceAccount" $account -}}
{{- $_ := set $values "secrets" (dict "mounted" $mounted "watched" $watched) -}}
{{- /* Like a sidecar, the gate keeps running and reloads its plugins. */ -}}
{{- $_ := set $values "mode" "sidecar" -}}
{{- toYaml $values -}}
{{- end -}}

{{/* Takes the gate's view of the chart. */}}
{{- define "larder.gateConfig" -}}
{{- $gate := .Values.gate -}}
{{- $config := omit (include "larder.config" . | fromYaml) "envoy" -}}
{{- /* A rollout needs Envoy's reports. Under FAIL_OPEN, a replica would be ready with nothing to serve. */ -}}
{{- range $config.plugins }}{{ $_ := unset . "rollout" }}{{ $_ := unset . "failStrategy" }}{{ end -}}
{{- $section := dict "listen" (include "larder.listenAddress" (list . $gate.port)) -}}
{{- range $key := list "loginSecret" "anonymous" "tlsSecret" -}}
  {{- with get $gate $key }}{{ $_ := set $section $key . }}{{ end -}}
{{- end -}}
{{- $_ := set $config "gate" $section -}}
{{- if (.Values.controller).enabled -}}
  {{- $_ := set $config "controller" (include "larder.controllerConfig" . | fromYaml) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{- define "larder.checkGateValues" -}}
{{- $gate := .Values.gate -}}
{{- if not (or $gate.loginSecret $gate.anonymous) -}}
  {{- fail "set gate.loginSecret to a Secret with username and password, or gate.anonymous to true to let all who reach the gate pull the plugins" -}}
{{- end -}}
{{- if and $gate.loginSecret $gate.anonymous }}{{ fail "set gate.loginSecret or gate.anonymous, not both" }}{{ end -}}
{{- $api := regexFind ":[0-9]+$" (.Values.config.listen | default ":7870") | trimPrefix ":" -}}
{{- $ports := list (int $gate.port) (int .Values.probePort) (int $api) -}}
{{- if include "larder.hasWebhook" . }}{{ $ports = append $ports (int .Values.controller.webhook.port) }}{{ end -}}
{{- if ne (len $ports) (len (uniq $ports)) -}}
  {{- fail "gate.port, controller.webhook.port, probePort and config.listen must all differ" -}}
{{- end -}}
{{- if and .Values.envoy.enabled (eq (include "larder.gateServiceName" .) (include "larder.fullname" .)) -}}
  {{- fail "gate.service.name is the name of Envoy's Service, so choose another or set envoy.enabled to false" -}}
{{- end -}}
{{- range .Values.config.plugins -}}
  {{- if not (regexMatch "^[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*$" (lower .name)) -}}
    {{- fail (printf "config.plugins: the gate serves %q as a repository, whose name ends in a letter or digit and has no two of `.`, `_` and `-` side by side" .name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "larder.gateServiceName" -}}
{{- .Values.gate.service.name | default (print (include "larder.fullname" .) "-gate") -}}
{{- end -}}

{{- define "larder.gateServiceAccountName" -}}
{{- include "larder.serviceAccountName" (set (pick . "Chart" "Release") "Values" (include "larder.gateValues" . | fromYaml)) -}}
{{- end -}}

{{- define "larder.gateSelector" -}}
{{ include "larder.labels" . }}
app.kubernetes.io/component: gate
{{- end -}}
