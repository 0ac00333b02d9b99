apiVersion: 1
providers:
  - name: trunkline
    type: file
    options:
      path: /etc/grafana/dashboards
