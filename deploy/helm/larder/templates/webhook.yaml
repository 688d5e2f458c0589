{{- /* The Secret and the webhook's configuration share one file, so that both get the same random values. */}}
{{- if and (.Values.gate).enabled (include "larder.hasWebhook" .) }}
{{- $webhook := .Values.controller.webhook }}
{{- $name := print (include "larder.fullname" .) "-webhook" }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- /* The API server allows no capitals in a webhook's path. */}}
{{- $token := $webhook.token | default (get $kept "token" | b64dec | trim) | default (randAlphaNum 32 | lower) }}
{{- $data := dict "token" (b64enc $token) }}
{{- $caBundle := $webhook.caBundle | default "" | b64enc }}
{{- if not $webhook.tlsSecret }}
{{- $tls := pick $kept "ca.crt" "tls.crt" "tls.key" }}
{{- if ne (len $tls) 3 }}
{{- $authority := genCA (print $name " authority") 3650 }}
{{- $certificate := genSignedCert $name nil (list $host) 3650 $authority }}
{{- $tls = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
{{- $data = merge $data $tls }}
{{- $caBundle = get $tls "ca.crt" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "larder.metadata" (list . "-webhook") | nindent 2 }}
data:
  {{- toYaml $data | nindent 2 }}
---
{{- /* The gate's own Service may be a load balancer, which must not carry the webhook. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "larder.metadata" (list . "-webhook") | nindent 2 }}
spec:
  selector:
    {{- include "larder.gateSelector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- $metadata := omit (include "larder.metadata" (list . "") | fromYaml) "namespace" }}
  {{- set $metadata "name" (include "larder.clusterWideName" .) | toYaml | nindent 2 }}
  {{- with $webhook.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
webhooks:
  - name: {{ quote $host }}
    clientConfig:
      service:
        name: {{ quote $name }}
        namespace: {{ quote .Release.Namespace }}
        port: 443
        {{- /* Without the token, anybody who reaches the port could forge a review. */}}
        path: /validate/{{ $token }}
      {{- with $caBundle }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      {{- range include "larder.pluginResources" . | fromYamlArray }}
      - {{ merge . (dict "apiVersions" (list "*") "operations" (list "CREATE" "UPDATE") "scope" "Namespaced") | toJson }}
      {{- end }}
    {{- $namespaces := include "larder.watchedNamespaces" . | fromJsonArray }}
    {{- if not (has "*" $namespaces) }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $namespaces }}}
    {{- end }}
    {{- /* A controller that is down must not keep anybody from fixing a plugin. */}}
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 10
    admissionReviewVersions: [v1]
{{- end }}
