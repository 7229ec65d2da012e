# Prometheus without Kubernetes. Give each Airflow a job of its own, with all its copies in it.
rule_files:
  - ../helm/files/alerts.yaml

scrape_configs:
  - job_name: ti-watchdog
    scrape_interval: 30s
    static_configs:
      - targets: ["127.0.0.1:9742"]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
