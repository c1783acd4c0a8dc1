apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
  labels: {{- include "rita.labels" . | nindent 4 }}
data:
  rita.toml: {{ quote .Values.config }}
