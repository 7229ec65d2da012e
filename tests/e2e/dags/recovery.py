"""One DAG for each way in which a lost row damages a run. Every release can load them."""

from steps import DAG, Job, Picky, SetUp, Step, TearDown, task_group


def dag(dag_id):
    return DAG(dag_id, schedule=None)


def with_resource(work):
    setup = SetUp(task_id="setup")
    setup >> work >> TearDown(task_id="teardown").as_teardown(setups=setup)


with dag("leaf"):
    Step(task_id="first") >> Step(task_id="second") >> Step(task_id="victim")

with dag("inner"):
    Step(task_id="first") >> Step(task_id="victim") >> Step(task_id="child") >> Step(task_id="last")

with dag("stranded"):
    # Airflow never gives up on a run in which a task with such a limit waits.
    child = Step(task_id="child", max_active_tis_per_dag=9)
    Step(task_id="first") >> Step(task_id="victim") >> child >> Step(task_id="last")

with dag("stranded_teardown"):
    setup, child = SetUp(task_id="setup"), Job(task_id="child", max_active_tis_per_dag=9)
    teardown = TearDown(task_id="teardown").as_teardown(setups=setup)
    setup >> Job(task_id="victim") >> child >> teardown

with dag("mapped"):
    items = Step(task_id="items", item=[0, 1, 2])
    Step.partial(task_id="victim").expand(item=items.output) >> Step(task_id="last")

with dag("grouped"):

    @task_group(prefix_group_id=False)
    def group(item):
        Step(task_id="victim", item=item) >> Step(task_id="child")

    group.expand(item=[0, 1]) >> Step(task_id="last")

with dag("mapped_resource"):
    with_resource(Job.partial(task_id="victim").expand(item=[0, 1]))

with dag("plain_resource"):
    with_resource(Job(task_id="victim"))

with dag("torn_down"):
    # With a mapped parent, a task does not notice that another parent has no row.
    with_resource([Job(task_id="victim"), Job.partial(task_id="shard").expand(item=[0])])

with dag("only_task"):
    Step(task_id="victim")

with dag("two_holes"):
    [Step(task_id="victim"), Step.partial(task_id="shard").expand(item=[0])] >> Step(task_id="last")
    Step(task_id="first") >> Step(task_id="other")

with dag("failed_sibling"):
    Picky.partial(task_id="victim").expand(item=["good", "good", "bad"])

with dag("busy"):
    Step(task_id="first") >> [Step(task_id="victim"), Step(task_id="slow")]
