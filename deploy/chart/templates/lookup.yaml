{{- if .Values.lookup.enabled }}
{{- $lookup := dict "root" . "component" "lookup" "command" "serve" "port" 8016 "replicas" .Values.lookup.replicas }}
{{ include "rita.workload" $lookup }}
---
{{ include "rita.service" $lookup }}
{{- end }}
