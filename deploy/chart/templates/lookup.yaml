{{- if .Values.lookup.enabled }}
{{- $lookup := dict "root" . "component" "lookup" "command" "serve" "port" 8016 "replicas" .Values.lookup.replicas }}
{{ include "rita.workload" $lookup }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-lookup
  labels: {{- include "rita.labels" . | nindent 4 }}
spec:
  selector: {{- include "rita.podSelector" $lookup | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- end }}
