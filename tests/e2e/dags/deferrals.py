"""Airflow DAGs of deferring sensors. A test rewrites the tasks of the last one."""

from datetime import datetime, timedelta

from gates import Gate
from steps import DAG

USUAL = {"schedule": None, "start_date": datetime(2024, 1, 1)}

for name, seconds in (("quick", 6), ("slow", 45), ("novel", 6)):
    with DAG(name, **USUAL) as globals()[name]:
        for task_id in "abc":
            Gate(task_id=task_id, seconds=seconds)

with DAG("single", **USUAL) as single:
    Gate(task_id="a")

with DAG("impatient", **USUAL) as impatient:
    Gate(task_id="a", patience=timedelta(seconds=20))

with DAG("edited", description="Edited:", **USUAL) as edited:
    for task_id in "abc":
        Gate(task_id=task_id)
