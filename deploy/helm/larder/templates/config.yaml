apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "larder.metadata" (list . "") | nindent 2 }}
data:
  {{- merge (dict "larder.yaml" (print (include "larder.config" .) "\n")) (.Values.files | default dict) | toYaml | nindent 2 }}
