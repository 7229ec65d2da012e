# The Datadog Agent's conf.d/openmetrics.d/conf.yaml, with one instance for each watchdog.
instances:
  - openmetrics_endpoint: http://127.0.0.1:9742/metrics
    namespace: airflow_watchdog
    raw_metric_prefix: airflow_watchdog_
    # Datadog bills these as custom metrics. A counter is named without its _total.
    metrics:
      - damaged_dags
      - damaged_runs
      - open_vanished_task_instances
      - unsettled_task_instances
      - vanished_task_instances
      - orphaned_triggers
      - incomplete_runs
      - check_state
      - undelivered_changes
      - dropped_messages
    # Tags every metric with the setting airflow.name, and with what tells unnamed Airflows apart.
    share_labels:
      deployment_info:
        labels: [deployment]
      database_info:
        labels: [database]
    cache_shared_labels: false
