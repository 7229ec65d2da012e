"""Tasks that all defer at once. None is mapped, as Airflow makes a lost index again."""

from airflow.sdk import DAG
from steps import Redefer

with DAG("storm"):
    for number in range(200):
        Redefer(task_id=f"task_{number}")
