apiVersion: v2
name: ti-watchdog
description: Finds task instances that Apache Airflow lost, incomplete runs, orphaned triggers and deadlocks
type: application
version: 0.2.0
appVersion: "0.2.0"
keywords: [airflow, monitoring, prometheus]
