"""A sensor whose trigger the tests steer through files in Airflow's home."""

import asyncio
import time

from airflow.triggers.base import BaseTrigger, TriggerEvent
from steps import SECRET, Step, knob

LONGEST_BLOCK_SECONDS = 900


class GateTrigger(BaseTrigger):
    """Fires after `seconds`, once its gate is not listed as closed."""

    def __init__(self, gate, seconds):
        super().__init__()
        self.gate = gate
        self.seconds = seconds

    def serialize(self):
        return "gates.GateTrigger", {"gate": self.gate, "seconds": self.seconds}

    async def run(self):
        if self.gate in knob("blocking", []):
            time.sleep(LONGEST_BLOCK_SECONDS)  # The fault: a call that does not yield.
        await asyncio.sleep(self.seconds)
        while self.gate in knob("closed", []):
            await asyncio.sleep(1)
        yield TriggerEvent("open")


class Gate(Step):
    """Its gate is `run_id/task_id`. It defers again while that is listed as revolving."""

    def __init__(self, seconds=6, **options):
        super().__init__(**options)
        self.seconds = seconds

    def execute(self, context):
        trigger = GateTrigger(self._gate(context), self.seconds)
        self.defer(trigger=trigger, method_name="wake", kwargs=SECRET, timeout=self.patience)

    def wake(self, context, event, password):
        if self._gate(context) in knob("revolving", []):
            self.execute(context)
        super().execute(context)

    def _gate(self, context):
        return f"{context['ti'].run_id}/{self.task_id}"
