"""It has the scheduler create a run every few seconds, and runs no task."""

from datetime import datetime, timedelta

from airflow import DAG

ticking = DAG(
    "ticking", schedule=timedelta(seconds=10), start_date=datetime(2024, 1, 1), catchup=False
)
