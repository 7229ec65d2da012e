"""An Airflow DAG that is named after its file, which the tests break or take away."""

from pathlib import Path

from steps import DAG, Step

with DAG(Path(__file__).stem, schedule=None):
    Step(task_id="wait") >> Step(task_id="load")
