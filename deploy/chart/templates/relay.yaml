{{- if .Values.relay.enabled }}
{{- if not (include "rita.config" . | fromJson).source }}
{{- fail "relay.enabled needs a [source] table in config. Add one, or turn the relay off." }}
{{- end }}
{{ include "rita.workload" (dict "root" . "component" "relay" "command" "relay" "port" 9465 "replicas" .Values.relay.replicas) }}
{{- end }}
