"""55 DAGs: five of each common shape."""

from airflow.sdk import DAG
from shapes import COMMON

for add_tasks in COMMON:
    for copy in range(5):
        with DAG(f"{add_tasks.__name__}_{copy}"):
            add_tasks()
