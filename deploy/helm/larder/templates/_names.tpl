{{- define "larder.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "larder.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary (include "larder.fullname" .) "default" .Values.serviceAccount.create) -}}
{{- end -}}

{{- define "larder.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes (list CHART SUFFIX [MORE LABELS]). */}}
{{- define "larder.metadata" -}}
{{- $ := first . -}}
name: {{ print (include "larder.fullname" $) (index . 1) | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- $labels := include "larder.labels" $ | fromYaml }}
  {{- $_ := set $labels "app.kubernetes.io/version" $.Chart.AppVersion }}
  {{- $_ := set $labels "app.kubernetes.io/managed-by" $.Release.Service }}
  {{- range slice . 2 }}{{ $labels = merge $labels . }}{{ end }}
  {{- toYaml $labels | nindent 2 }}
{{- end -}}

{{/* Takes (list IMAGE DEFAULT-TAG). */}}
{{- define "larder.image" -}}
{{- $image := first . -}}
{{- $version := ternary (print "@" $image.digest) (print ":" ($image.tag | default (last .))) (not (empty $image.digest)) -}}
image: {{ print $image.repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy | default "IfNotPresent" }}
{{- end -}}
