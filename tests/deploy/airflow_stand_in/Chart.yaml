apiVersion: v2
name: airflow-stand-in
description: >-
  Treats the values that the sidecar and the guard set as the official Airflow chart does,
  which the tests cannot fetch.
version: 1.0.0
