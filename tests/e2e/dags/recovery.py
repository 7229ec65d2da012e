"""One DAG of each shape, on any Airflow release."""

from shapes import EVERY
from steps import DAG

for add_tasks in EVERY:
    with DAG(add_tasks.__name__, schedule=None, description="first edition"):
        add_tasks()
