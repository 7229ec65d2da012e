"""The DAGs that `trials.json` in Airflow's home lists, each with the name of its shape."""

import json

from shapes import build
from steps import HOME

try:
    from airflow.sdk import get_parsing_context
except ImportError:
    from airflow.utils.dag_parsing_context import get_parsing_context

# A task's process builds only its own DAG.
wanted = get_parsing_context().dag_id
for dag_id, shape in json.loads((HOME / "trials.json").read_text()).items():
    if wanted in (None, dag_id):
        globals()[dag_id] = build(dag_id, shape, description="first edition")
