"""Needs no file beside it, so that it can be built into an image."""

from datetime import timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG, BaseOperator


class RemoteJob(BaseOperator):
    def execute(self, context):
        trigger = TimeDeltaTrigger(timedelta(seconds=20))
        self.defer(trigger=trigger, method_name="wake", kwargs={"password": "CANARY-next-kwargs"})

    def wake(self, context, event, password):
        pass


with DAG("shipping", schedule=None):
    pack, bill = (BashOperator(task_id=name, bash_command="true") for name in ("pack", "bill"))
    pack >> RemoteJob(task_id="ship") >> bill
