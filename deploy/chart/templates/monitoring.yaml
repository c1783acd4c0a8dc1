{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- merge (dict) $monitoring.podMonitor.labels (include "rita.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rita.selector" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [worker, relay]}
  podMetricsEndpoints:
    - {port: http, interval: {{ quote $monitoring.podMonitor.interval }}}
{{- end }}
{{- if $monitoring.alerts.enabled }}
{{- $name := (include "rita.config" . | fromJson).project.name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- merge (dict) $monitoring.alerts.labels (include "rita.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- /* The rules are narrowed to this release. Otherwise each release would also raise the alerts of all the others. */}}
  {{- $ours := printf "namespace=%q, project=%q" .Release.Namespace $name }}
  {{- .Files.Get "files/alerts.yml" | replace `project!=""` $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- merge (dict) $monitoring.dashboard.labels (include "rita.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  stream-rita.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
