apiVersion: v2
name: airflow-stand-in
description: >-
  Treats triggerer.extraContainers and extraVolumes as the official Airflow chart does, which
  the tests cannot fetch.
version: 1.0.0
