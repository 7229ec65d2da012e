"""A DAG for Airflow 2's commands to run, while it is paused."""

from datetime import datetime

from steps import DAG, Step

with DAG("by_hand", schedule="@daily", start_date=datetime(2024, 1, 1)):
    shards = Step.partial(task_id="shard").expand(item=[0, 1])
    Step(task_id="first") >> Step(task_id="second") >> shards
    Step(task_id="apart")
