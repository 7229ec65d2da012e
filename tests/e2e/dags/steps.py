"""Operators that the tests steer, and observe, through files in Airflow's home."""

import json
import os
from datetime import timedelta
from pathlib import Path

from airflow import __version__

# The DAG files that Airflow 2 loads too take these names from here.
try:
    from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
    from airflow.sdk import DAG, BaseOperator, task_group
except ImportError:
    from airflow.decorators import task_group
    from airflow.models import DAG, BaseOperator
    from airflow.triggers.temporal import TimeDeltaTrigger

if __version__.startswith("3.0."):  # There a branch skips only operators of this class.
    from airflow.models.baseoperator import BaseOperator

__all__ = ["DAG", "task_group"]

HOME = Path(os.environ["AIRFLOW_HOME"])
SECRET = {"password": "CANARY-next-kwargs"}


def knob(name, default):
    path = HOME / "knobs" / name
    return json.loads(path.read_text()) if path.exists() else default


class Step(BaseOperator):
    """Writes a line to the journal. Defers instead, for an hour, if it is listed as held."""

    def __init__(self, item=None, patience=None, **options):
        super().__init__(**options)
        self.item = item
        self.patience = patience

    def execute(self, context):
        ti = context["ti"]
        key = [ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index]
        if key in knob("held", []):
            trigger = TimeDeltaTrigger(timedelta(hours=1))
            self.defer(trigger=trigger, method_name="wake", kwargs=SECRET, timeout=self.patience)
        with (HOME / "journal").open("a") as journal:
            journal.write(json.dumps(key) + "\n")
        if key in knob("failing", []):
            raise RuntimeError("listed as failing")
        return self.item

    def wake(self, context, event, password):
        pass


class Redefer(Step):
    """Defers several times before it does its work."""

    def execute(self, context):
        return self.again(context, left=knob("deferrals", 1), **SECRET)

    def again(self, context, left, password, event=None):
        if left:
            # Shorter deferrals fail on a state mismatch that has nothing to do with lost rows.
            trigger = TimeDeltaTrigger(timedelta(seconds=6))
            self.defer(trigger=trigger, method_name="again", kwargs={"left": left - 1, **SECRET})
        return super().execute(context)
