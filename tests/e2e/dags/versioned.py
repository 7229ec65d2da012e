"""Airflow DAGs of a versioned bundle, whose second edition has one more task."""

from pathlib import Path

from steps import DAG, Step

for dag_id in ("gaining", "unversioned"):
    with DAG(dag_id, schedule=None):
        wait = Step(task_id="wait")
        if Path(__file__).parent.name == "second":
            wait >> Step(task_id="added")
