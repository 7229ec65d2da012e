apiVersion: 1
providers:
  - name: ti-watchdog
    type: file
    options:
      path: /etc/grafana/dashboards
