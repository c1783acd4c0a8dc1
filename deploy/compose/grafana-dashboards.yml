apiVersion: 1
providers:
  - name: stream-rita
    type: file
    options: {path: /etc/grafana/dashboards}
