{{- define "rita.selector" -}}
app.kubernetes.io/name: stream-rita
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rita.labels" -}}
{{ include "rita.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The Deployment and disruption budget of one component. Takes root, component, command, port, replicas, and optionally tag. */}}
{{- define "rita.workload" -}}
{{- $values := .root.Values -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .root.Release.Name }}-{{ .component }}
  labels: {{- include "rita.labels" .root | nindent 4 }}
spec:
  replicas: {{ .replicas }}
  # A new pod must stay ready for this long before an old one is stopped.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "rita.podSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rita.podSelector" . | nindent 8 }}
        {{- with $values.pods.labels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/config: {{ sha256sum $values.config | quote }}
        {{- with $values.pods.annotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- range $key, $value := omit $values.pods "labels" "annotations" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with $values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rita.podSelector" . | nindent 14 }}
      containers:
        - name: {{ .component }}
          image: "{{ $values.image.repository }}:{{ .tag | default $values.image.tag | default .root.Chart.AppVersion }}"
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args: [{{ .command }}, --host, 0.0.0.0, --port, {{ quote .port }}]
          ports:
            - {name: http, containerPort: {{ .port }}}
          {{- with $values.secrets.env }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 2
          {{- if eq .component "lookup" }}
          lifecycle:
            preStop:
              sleep: {seconds: 5} # It keeps answering until the Service stops sending it requests.
          {{- end }}
          resources: {{ toJson (get $values .component).resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/stream-rita, readOnly: true}
            {{- if has .component (list "console" "worker") }}
            - {name: scratch, mountPath: /tmp}
            {{- end }}
            {{- if $values.secrets.files }}
            - {name: secrets, mountPath: /etc/stream-rita-secrets, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ .root.Release.Name }}-config}
        {{- if has .component (list "console" "worker") }}
        - {name: scratch, emptyDir: {}}
        {{- end }}
        {{- with $values.secrets.files }}
        - name: secrets
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .root.Release.Name }}-{{ .component }}
  labels: {{- include "rita.labels" .root | nindent 4 }}
spec:
  maxUnavailable: 1
  # Otherwise an outage of Kafka or Redis, which makes every pod unready, would block node drains.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rita.podSelector" . | nindent 6 }}
{{- end }}

{{/* The Service of one component. Takes root and component. */}}
{{- define "rita.service" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .root.Release.Name }}-{{ .component }}
  labels: {{- include "rita.labels" .root | nindent 4 }}
spec:
  selector: {{- include "rita.podSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- end }}

{{- define "rita.podSelector" -}}
{{ include "rita.selector" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* The config as JSON. It fails if the config is not valid, or holds a secret. */}}
{{- define "rita.config" -}}
{{- $config := fromToml .Values.config -}}
{{- if $config.Error -}}
{{- fail "config is not valid TOML. `stream-rita status --config FILE` says where." -}}
{{- end -}}
{{- /* The short form's [experiment] holds the name and the shards that the long form has in [project]. */ -}}
{{- $_ := set $config "project" ($config.project | default $config.experiment | default dict) -}}
{{- if not $config.project.name -}}
{{- fail "config names no project. Pass the file that `stream-rita init` wrote: --set-file config=rita.toml" -}}
{{- end -}}
{{- $connections := toJson (list $config.kafka $config.redis $config.serve $config.console (dig "source" "schema_registry" "" $config)) -}}
{{- if regexMatch `(?i)(password|secret|token|passphrase|key[._]pem|user[._]info)":"|"(key":\{"pem|user":\{"info)":|://[^"@/]*:[^"@]+@|password=` $connections -}}
{{- fail "config holds a password, key or token, and a ConfigMap is not secret. Move it to a Secret, as a variable such as STREAM_RITA_REDIS__URL, and name that in secrets.env." -}}
{{- end -}}
{{- toJson $config -}}
{{- end }}
