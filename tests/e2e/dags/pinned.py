"""DAGs whose cleared tasks run on the latest code, unless the request says otherwise."""

import json
from pathlib import Path

from shapes import build
from steps import HOME

EDITION = Path(__file__).parent.name


def record_the_edition(context):
    with (HOME / f"editions-of-{context['dag'].dag_id}").open("a") as editions:
        editions.write(f"{EDITION}\n")


# Airflow looks only into a file that names a DAG.
for dag_id, shape in json.loads((HOME / "trials.json").read_text()).items():
    globals()[dag_id] = build(
        dag_id,
        shape,
        description=EDITION,
        rerun_with_latest_version=True,
        default_args={"on_execute_callback": record_the_edition},
    )
