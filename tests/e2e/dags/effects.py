"""Operators that are not safe to repeat. Each start is a line in the file `effects`."""

import json
import uuid
from datetime import timedelta

from steps import HOME, SECRET, BaseOperator, TimeDeltaTrigger, knob

try:
    from airflow.providers.standard.operators.branch import BaseBranchOperator
    from airflow.sdk import BaseSensorOperator
except ImportError:
    from airflow.operators.branch import BaseBranchOperator
    from airflow.sensors.base import BaseSensorOperator


def key_of(ti):
    return [ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index]


def record(context, reads=()):
    """Returns a new id, as a task that opens a batch or submits a job does."""
    ti, made = context["ti"], uuid.uuid4().hex
    read = {name: ti.xcom_pull(task_ids=name) for name in reads}
    with (HOME / "effects").open("a") as effects:
        effects.write(json.dumps([*key_of(ti), made, read]) + "\n")
    return made


def wait_if_held(operator, context):
    if key_of(context["ti"]) in knob("held", []):
        trigger = TimeDeltaTrigger(timedelta(hours=1))
        operator.defer(trigger=trigger, method_name="execute_complete", kwargs=SECRET)


class Work(BaseOperator):
    """Does its work, and then defers for an hour if it is listed as held, as on a job."""

    def __init__(self, item=None, reads=(), fails=0, **options):
        super().__init__(**options)
        self.item, self.reads, self.fails = item, reads, fails

    def execute(self, context):
        self.check(context["ti"])
        made = record(context, self.reads)
        if context["ti"].try_number <= self.fails or key_of(context["ti"]) in knob("failing", []):
            raise RuntimeError("meant to fail")
        wait_if_held(self, context)
        return made

    def check(self, ti):
        pass

    def execute_complete(self, context, **_):
        pass


class Sensor(BaseSensorOperator):
    execute_complete = Work.execute_complete

    def execute(self, context):
        wait_if_held(self, context)


class Durable(Work):
    """Keeps its job's id in the task's stored state, and submits nothing if it finds one."""

    def execute(self, context):
        store = context["task_state_store"]
        if not (made := store.get("job")):
            store.set("job", made := record(context, self.reads))
        wait_if_held(self, context)
        return made


class Branch(BaseBranchOperator):
    """Takes `yes` only if it finds that many results of `source`."""

    def __init__(self, source=None, results=1, yes="load", no="nothing_to_load", **options):
        super().__init__(**options)
        self.source, self.results, self.yes, self.no = source, results, yes, no

    def choose_branch(self, context):
        record(context)
        if not self.source:
            return self.yes
        indexes = range(self.results) if self.results > 1 else [-1]
        found = [context["ti"].xcom_pull(task_ids=self.source, map_indexes=n) for n in indexes]
        return self.yes if all(found) else self.no


def resource_of(ti):
    return HOME / f"resource-{ti.dag_id}-{ti.run_id}"


class SetUp(Work):
    def check(self, ti):
        resource_of(ti).touch(exist_ok=False)


class UseResource(Work):
    def check(self, ti):
        resource_of(ti).stat()


class TearDown(Work):
    def check(self, ti):
        resource_of(ti).unlink()
