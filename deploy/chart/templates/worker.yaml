{{- $config := include "rita.config" . | fromJson }}
{{- $replicas := .Values.worker.replicas }}
{{- if kindIs "invalid" $replicas }}
{{- $replicas = dig "project" "shards" 1 $config | add1 }}
{{- end }}
{{ include "rita.workload" (dict "root" . "component" "worker" "command" "worker" "port" 9464 "replicas" $replicas) }}
