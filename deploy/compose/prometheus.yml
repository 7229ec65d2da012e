rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: demo
    # The demo's story takes two minutes.
    scrape_interval: 5s
    static_configs:
      - targets: ["demo:9742"]
        # The alerts' runbook links lead to this address, which a browser must reach.
        labels: {instance: "localhost:9742"}

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
