"""DAGs whose cleared tasks run on the latest code, unless the request says otherwise."""

from pathlib import Path

import shapes
from airflow.sdk import DAG
from steps import HOME

EDITION = Path(__file__).parent.name


def record_the_edition(context):
    with (HOME / f"editions-of-{context['dag'].dag_id}").open("a") as editions:
        editions.write(f"{EDITION}\n")


for add_tasks in (shapes.mapped, shapes.inner, shapes.only_task):
    with DAG(
        add_tasks.__name__,
        description=EDITION,
        rerun_with_latest_version=True,
        default_args={"on_execute_callback": record_the_edition},
    ):
        add_tasks()
