"""Many deferrals, for Airflow's trigger clean-up to collide with."""

from airflow.sdk import DAG
from steps import Redefer, Step

with DAG("race"):
    Step(task_id="start") >> [Redefer(task_id=f"leaf_{n}") for n in range(4)]
    Redefer(task_id="inner") >> Step(task_id="child")
    Redefer.partial(task_id="shard").expand(item=[0, 1, 2]) >> Step(task_id="merge")
