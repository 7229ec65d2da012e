# Scrapes the sidecars. Apply it in Airflow's namespace, with the labels that your Prometheus
# selects monitors by.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ti-watchdog
spec:
  selector:
    matchLabels:
      tier: airflow
      component: triggerer
  podMetricsEndpoints:
    - port: ti-watchdog
      path: /metrics
      interval: 30s
      relabelings:
        # One job for each Airflow release, so that two in a namespace are not merged.
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_release]
          separator: /
          targetLabel: job
