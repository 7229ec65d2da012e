"""Airflow DAGs whose runs end without their work once a knob has edited them."""

import time
from datetime import datetime, timedelta, timezone

from airflow.exceptions import AirflowSkipException
from steps import DAG, Step, knob

# Python 3.10 has no `datetime.UTC`.
JANUARY, FEBRUARY = (datetime(2024, month, 1, tzinfo=timezone.utc) for month in (1, 2))  # noqa: UP017
OPTIONS = {"schedule": None, "start_date": JANUARY}


class Slow(Step):
    def execute(self, context):
        while not knob(f"{self.dag_id}-may-end", False):
            time.sleep(0.5)
        return super().execute(context)


class Items(Step):
    def execute(self, context):
        super().execute(context)
        return list(range(knob("length", 3)))


class Skips(Step):
    def execute(self, context):
        raise AirflowSkipException


class Total(Step):
    template_fields = ("item",)

    def execute(self, context):
        self.item = len(list(self.item))
        return super().execute(context)


def is_edited(dag_id):
    return knob(f"{dag_id}-edited", False)


def dag(dag_id, **options):
    return DAG(dag_id, description=f"edited: {is_edited(dag_id)}", **OPTIONS, **options)


with dag("retrying"):
    extract = Step(task_id="extract")
    if not is_edited("retrying"):
        publish = Step(task_id="publish", retries=2, retry_delay=timedelta(hours=1))
        extract >> Step(task_id="finished", retries=2) >> publish >> Step(task_id="not_begun")

with dag("working"):
    extract = Step(task_id="extract")
    if not is_edited("working"):
        extract >> Slow(task_id="publish")

with dag("reshaped"):
    if is_edited("reshaped"):
        Slow(task_id="wait") >> Step.partial(task_id="load").expand(item=[0, 1])
    else:
        Slow(task_id="wait") >> Step(task_id="load")

with dag("dated"):
    Step(task_id="rates", end_date=None if is_edited("dated") else FEBRUARY) >> Step(task_id="load")

with dag("shrunk"):
    shards = Step.partial(task_id="shard").expand(item=Items(task_id="items").output)
    Total(task_id="load", item=shards.output)

with dag("starved"):
    rule = "all_success" if is_edited("starved") else "none_failed"
    Step.partial(task_id="load", trigger_rule=rule).expand(item=Skips(task_id="items").output)

with dag("trimmed"):
    wait = Slow(task_id="wait")
    if is_edited("trimmed"):
        Step(task_id="added")
    else:
        Step(task_id="finished", retries=2) >> wait >> Step(task_id="not_begun")

with dag("grown"):
    Step(task_id="wait")
    if is_edited("grown"):
        Step(task_id="added")

for dag_id in ("cleared", "forced", "marked", "paused"):
    with dag(dag_id):
        Step(task_id="wait") >> Step(task_id="load")

with dag("timed", dagrun_timeout=timedelta(seconds=30)):
    Step(task_id="wait") >> Step(task_id="load")
