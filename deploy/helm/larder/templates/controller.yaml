{{- if (.Values.controller).enabled }}
{{- include "larder.checkControllerValues" . }}
{{- $subject := dict "kind" "ServiceAccount" "name" (include "larder.gateServiceAccountName" .) "namespace" .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "larder.metadata" (list . "-lease") | nindent 2 }}
rules:
  {{- /* RBAC cannot limit `create` to a name. */}}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [{{ quote .Release.Name }}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "larder.metadata" (list . "-lease") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ print (include "larder.fullname" .) "-lease" | quote }}
subjects: [{{ toJson $subject }}]
{{- range $namespace := include "larder.watchedNamespaces" . | fromJsonArray }}
{{- $kind := "Role" }}
{{- $metadata := include "larder.metadata" (list $ "") | fromYaml }}
{{- $metadata = merge (dict "name" (include "larder.clusterWideName" $) "namespace" $namespace) $metadata }}
{{- if eq $namespace "*" }}
{{- $kind = "ClusterRole" }}
{{- $metadata = omit $metadata "namespace" }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- range include "larder.pluginResources" $ | fromYamlArray }}
  - {{ set . "verbs" (list "list" "watch" "patch") | toJson }}
  {{- end }}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- /* Envoy Gateway pulls again only when a policy's target is annotated. */}}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gateways, httproutes, grpcroutes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ quote $metadata.name }}
subjects: [{{ toJson $subject }}]
{{- end }}
{{- end }}
