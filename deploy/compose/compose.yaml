# The demo, with its alerts and its dashboard. It watches no real Airflow and notifies nobody.
#
#   docker compose -f deploy/compose/compose.yaml up --build
#
# Nothing asks for a password, so every port is open only to this machine.
name: ti-watchdog-demo

services:
  demo:
    build: ../..
    image: ti-watchdog:0.2.0
    command: [demo, --listen, "0.0.0.0:9742"]
    read_only: true
    cap_drop: [ALL]
    ports: ["127.0.0.1:9742:9742"]

  prometheus:
    image: prom/prometheus:v2.42.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://localhost:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro,z
      - ../helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro,z
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.25.0
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro,z
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ti-watchdog.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/ti-watchdog.yml:ro,z
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/ti-watchdog.yml:ro,z
      - ../helm/files/dashboard.json:/etc/grafana/dashboards/ti-watchdog.json:ro,z
    ports: ["127.0.0.1:3000:3000"]
