"""An Airflow DAG that is named after its file, which the tests break or take away."""

from datetime import datetime
from pathlib import Path

from steps import DAG, Step

with DAG(Path(__file__).stem, schedule=None, start_date=datetime(2024, 1, 1)):
    Step(task_id="wait") >> Step(task_id="load")
