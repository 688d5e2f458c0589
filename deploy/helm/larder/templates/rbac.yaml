{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata := include "larder.metadata" (list . "") | fromYaml }}
  {{- set $metadata "name" (include "larder.serviceAccountName" .) | toYaml | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
{{- with (.Values.secrets).watched }}
{{- if eq (include "larder.serviceAccountName" $) "default" }}
{{- fail "secrets.watched would open these Secrets to every pod with the default service account; set serviceAccount.name" }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "larder.metadata" (list $ "") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
    resourceNames: {{ toJson . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "larder.metadata" (list $ "") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "larder.fullname" $ | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "larder.serviceAccountName" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
