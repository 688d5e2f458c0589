{{- if .Values.serviceAccount.create }}
{{ include "larder.serviceAccount" . }}
{{- end }}
{{- with (.Values.secrets).watched }}
{{- $accounts := dict "serviceAccount" (include "larder.serviceAccountName" $) }}
{{- if ($.Values.gate).enabled }}
{{- $_ := set $accounts "gate.serviceAccount" (include "larder.gateServiceAccountName" $) }}
{{- end }}
{{- range $key, $account := $accounts }}
{{- if eq $account "default" }}
{{- fail (printf "secrets.watched would open these Secrets to every pod with the default service account; set %s.name" $key) }}
{{- end }}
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
  {{- range values $accounts | sortAlpha | uniq }}
  - kind: ServiceAccount
    name: {{ quote . }}
    namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
{{- end }}
