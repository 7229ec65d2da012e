"""What happens to DAGs in production, and to none of Airflow's examples."""

import os
import signal
from datetime import datetime, timedelta

from airflow import __version__
from airflow.triggers.base import BaseTrigger
from steps import DAG, BaseOperator, Redefer, Step, knob

IS_AIRFLOW_2 = __version__.startswith("2.")
if IS_AIRFLOW_2:
    from airflow.datasets import Dataset as Asset
    from airflow.decorators import task
    from airflow.models import Variable
else:
    from airflow.providers.standard.triggers.file import FileDeleteTrigger
    from airflow.sdk import Asset, AssetWatcher, Variable, task
    from airflow.sdk.definitions.deadline import AsyncCallback, DeadlineAlert, DeadlineReference

EDITION = 1
SOON = timedelta(seconds=5)


def notify(_context):
    pass


class Broken(BaseTrigger):
    def serialize(self):
        return "no_such_module.Broken", {}

    async def run(self):
        yield


class DefersInVain(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Broken(), method_name="execute")


with DAG("mishaps", schedule=None, on_failure_callback=notify, tags=[f"edition{EDITION}"]):

    @task(retries=1, retry_delay=SOON, multiple_outputs=False)
    def flaky(ti=None):
        Variable.set("tries", str(ti.try_number))
        ti.xcom_push("so_far", 1)
        if ti.try_number == 1:
            raise RuntimeError("the first try fails")
        Variable.delete("tries")

    @task(retries=1, retry_delay=SOON, on_failure_callback=notify)
    def killed():
        os.kill(os.getpid(), signal.SIGKILL)

    flaky()
    killed() >> Step(task_id="after")
    DefersInVain(task_id="broken")
    Step(task_id="impatient", patience=SOON)

late = {}
if not IS_AIRFLOW_2:
    alert = AsyncCallback("asyncio.sleep", kwargs={"delay": 0})
    late = {"deadline": DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, SOON, alert)}
with DAG("overdue", schedule=None, dagrun_timeout=3 * SOON, on_failure_callback=notify, **late):
    Step(task_id="wait") >> Step(task_id="after")

with DAG("resizing", schedule=None, max_active_runs=1, owner_links={"airflow": "mailto:a@b.c"}):

    @task
    def items():
        return list(range(knob("length", 3)))

    Step.partial(task_id="shard").expand(item=items())

for dag_id in ("waiting", "doomed"):
    with DAG(dag_id, schedule=None, max_active_runs=32):
        Step(task_id="wait") >> [Step(task_id="after"), Step(task_id=f"edition_{EDITION}")]

with DAG("dormant", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=False):
    Step(task_id="only")

with DAG("sleeper", schedule=None):

    @task
    def sleep():
        signal.pause()

    sleep()

with DAG("producer", schedule=None):
    Step(task_id="produce", outlets=[Asset("report")], retries=1, retry_delay=SOON)

with DAG("napping", schedule=None):
    Redefer(task_id="nap", retries=1, retry_delay=SOON)

with DAG("consumer", schedule=[Asset("report")], start_date=datetime(2024, 1, 1)):
    Step(task_id="consume")

if not IS_AIRFLOW_2:
    # Relative to Airflow's home, or the examples' policy would move it.
    watcher = AssetWatcher(name="inbox", trigger=FileDeleteTrigger("inbox", 1))
    with DAG("watching", schedule=[Asset("inbox", watchers=[watcher])]):
        Step(task_id="consume")
