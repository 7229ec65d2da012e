"""A mapped task whose input's length the tests choose, on any Airflow release."""

from steps import DAG, Step, knob


class Items(Step):
    def execute(self, context):
        super().execute(context)
        return list(range(knob("length", 2)))


for dag_id, pool in [("resized", "default_pool"), ("gated", "gate")]:
    with DAG(dag_id, schedule=None):
        items = Items(task_id="items")
        Step.partial(task_id="shard", pool=pool).expand(item=items.output)
