# The text of the project's TOML file, without secrets: --set-file config=rita.toml
config: ""

image:
  repository: stream-rita # Build deploy/Dockerfile, and push it where your cluster can pull it.
  tag: "" # The chart's appVersion by default.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# Secrets that you create. The chart holds none.
secrets:
  env: "" # Its keys become variables, such as STREAM_RITA_REDIS__URL.
  files: "" # Its keys become files in /etc/stream-rita-secrets, such as certificates.

worker:
  replicas: null # One for each shard, and a standby, by default.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}

lookup:
  enabled: true
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

# Turns your app's own topic into outcomes. It needs a [source] table in the config.
relay:
  enabled: false
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

# The web app. It needs STREAM_RITA_CONSOLE__PASSWORD in secrets.env, and an image that can make reports.
console:
  enabled: false
  imageTag: "" # The image's tag and "-console" by default.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 3Gi}

monitoring:
  # These two need the Prometheus Operator. `labels` are those by which your Prometheus selects them.
  podMonitor: {enabled: false, interval: 15s, labels: {}}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar. It shows every project, so enable it in one release.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# For every pod.
pods:
  labels: {}
  annotations: {}
  serviceAccountName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
