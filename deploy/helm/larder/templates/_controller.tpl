{{- define "larder.watchedNamespaces" -}}
{{- .Values.controller.namespaces | default (list .Release.Namespace) | toJson -}}
{{- end -}}

{{/* The kinds of resource that name a plugin, as rules without verbs or operations. */}}
{{- define "larder.pluginResources" -}}
- {apiGroups: [extensions.istio.io], resources: [wasmplugins, trafficextensions]}
- {apiGroups: [extensions.higress.io], resources: [wasmplugins]}
- {apiGroups: [gateway.envoyproxy.io], resources: [envoyextensionpolicies]}
{{- end -}}

{{/* For objects outside the release's namespace, where a release of the same name may have some too. */}}
{{- define "larder.clusterWideName" -}}
{{ include "larder.fullname" . }}.{{ .Release.Namespace }}
{{- end -}}

{{/* Gives "true", or nothing. */}}
{{- define "larder.hasWebhook" -}}
{{- if and (.Values.controller).enabled ((.Values.controller).webhook).enabled }}true{{ end -}}
{{- end -}}

{{/* The section `controller` of the gate's larder.yaml. */}}
{{- define "larder.controllerConfig" -}}
namespaces: {{ include "larder.watchedNamespaces" . }}
leaseName: {{ quote .Release.Name }}
{{- if include "larder.hasWebhook" . }}
webhook:
  listen: {{ include "larder.listenAddress" (list . .Values.controller.webhook.port) | quote }}
  certFile: /var/run/larder-webhook-tls/tls.crt
  keyFile: /var/run/larder-webhook-tls/tls.key
  tokenFile: /var/run/larder-webhook/token
{{- end }}
{{- end -}}

{{- define "larder.checkControllerValues" -}}
{{- if not (.Values.gate).enabled -}}
  {{- fail "the controller runs in the gate's pods, so controller.enabled needs gate.enabled" -}}
{{- end -}}
{{- $namespaces := include "larder.watchedNamespaces" . | fromJsonArray -}}
{{- if and (has "*" $namespaces) (gt (len $namespaces) 1) -}}
  {{- fail "controller.namespaces: \"*\" means all namespaces, so list no other beside it" -}}
{{- end -}}
{{- if has (include "larder.gateServiceAccountName" .) (list "default" (include "larder.serviceAccountName" .)) -}}
  {{- fail "the controller can read every Secret of its namespaces, so give it an account that no other pod uses in gate.serviceAccount.name" -}}
{{- end -}}
{{- if include "larder.hasWebhook" . -}}
  {{- $webhook := .Values.controller.webhook -}}
  {{- if and $webhook.caBundle (not $webhook.tlsSecret) -}}
    {{- fail "controller.webhook.caBundle needs controller.webhook.tlsSecret, with a certificate from that authority" -}}
  {{- end -}}
  {{- if and $webhook.tlsSecret (not (or $webhook.caBundle $webhook.annotations)) -}}
    {{- fail "controller.webhook.tlsSecret needs controller.webhook.caBundle, or annotations that have it injected" -}}
  {{- end -}}
  {{- if eq ($webhook.tlsSecret | default "") (print (include "larder.fullname" .) "-webhook") -}}
    {{- fail (printf "controller.webhook.tlsSecret: the chart keeps the token in a Secret named %q, so choose another name" $webhook.tlsSecret) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
