{{- if .Values.console.enabled }}
{{- if not .Values.secrets.env }}
{{- fail "The console needs a password. Put STREAM_RITA_CONSOLE__PASSWORD in a Secret, and name that in secrets.env." }}
{{- end }}
{{- $tag := .Values.console.imageTag | default (printf "%s-console" (.Values.image.tag | default .Chart.AppVersion)) }}
{{- $console := dict "root" . "component" "console" "command" "console" "port" 8017 "replicas" 1 "tag" $tag }}
{{ include "rita.workload" $console }}
---
{{ include "rita.service" $console }}
{{- end }}
