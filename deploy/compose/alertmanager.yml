# Shows the demo's alerts, and sends them nowhere. For real use, see ../prometheus/alertmanager.yml.
route:
  receiver: nobody
  group_by: [alertname]

receivers:
  - name: nobody
