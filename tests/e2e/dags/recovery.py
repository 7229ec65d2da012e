"""Three plain DAGs in which a row can be lost, on any Airflow release."""

from steps import DAG, Step

with DAG("leaf", schedule=None):
    Step(task_id="first") >> Step(task_id="victim")

with DAG("inner", schedule=None):
    Step(task_id="first") >> Step(task_id="victim") >> Step(task_id="child") >> Step(task_id="last")

with DAG("mapped", schedule=None):
    items = Step(task_id="items", item=[0, 1, 2])
    Step.partial(task_id="victim").expand(item=items.output) >> Step(task_id="last")
