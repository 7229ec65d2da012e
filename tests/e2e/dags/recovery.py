"""One DAG for each way in which a lost row damages a run."""

from airflow.sdk import DAG, task, task_group
from steps import Step

with DAG("leaf"):
    Step(task_id="first") >> Step(task_id="second") >> Step(task_id="victim")

with DAG("inner"):
    Step(task_id="first") >> Step(task_id="victim") >> Step(task_id="child") >> Step(task_id="last")

with DAG("stranded"):
    child = Step(task_id="child", max_active_tis_per_dag=1)
    Step(task_id="first") >> Step(task_id="victim") >> child >> Step(task_id="last")

with DAG("mapped"):

    @task
    def items():
        return [0, 1, 2]

    victim = Step.partial(task_id="victim").expand(item=items())
    victim >> Step(task_id="merge") >> Step(task_id="last")

with DAG("grouped"):

    @task_group(prefix_group_id=False)
    def group(item):
        Step(task_id="victim", item=item) >> Step(task_id="child")

    group.expand(item=[0, 1, 2]) >> Step(task_id="last")

with DAG("two_holes"):
    # With a mapped parent, a task does not notice that another parent has no row.
    [Step(task_id="victim"), Step.partial(task_id="shard").expand(item=[0])] >> Step(task_id="last")
    Step(task_id="first") >> Step(task_id="other")

with DAG("only_task"):
    Step(task_id="victim")

with DAG("busy"):
    Step(task_id="first") >> [Step(task_id="victim"), Step(task_id="slow")]
