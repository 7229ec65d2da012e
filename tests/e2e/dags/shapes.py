"""The tasks of one DAG for each way in which a lost row damages a run."""

from steps import Job, SetUp, Step, TearDown, task_group

# Airflow never gives up on a run in which a task with such a limit waits.
LIMITED = {"max_active_tis_per_dag": 9}


def leaf():
    Step(task_id="first") >> Step(task_id="victim")


def inner():
    Step(task_id="first") >> Step(task_id="victim") >> Step(task_id="child") >> Step(task_id="last")


def stranded():
    child = Step(task_id="child", **LIMITED)
    Step(task_id="first") >> Step(task_id="victim") >> child >> Step(task_id="last")


def stranded_teardown():
    setup = SetUp(task_id="setup")
    teardown = TearDown(task_id="teardown").as_teardown(setups=setup)
    setup >> Job(task_id="victim") >> Job(task_id="child", **LIMITED) >> teardown


def mapped():
    items = Step(task_id="items", item=[0, 1, 2])
    Step.partial(task_id="victim").expand(item=items.output) >> Step(task_id="last")


def grouped():
    @task_group(prefix_group_id=False)
    def group(item):
        # Airflow 3 cannot store an XCom of a run whose id has a "?".
        Step(task_id="victim", item=item, do_xcom_push=False) >> Step(task_id="child")

    group.expand(item=[0, 1]) >> Step(task_id="last")


def _with_resource(work):
    setup = SetUp(task_id="setup")
    setup >> work >> TearDown(task_id="teardown").as_teardown(setups=setup)


def mapped_resource():
    _with_resource(Job.partial(task_id="victim").expand(item=[0, 1]))


def plain_resource():
    _with_resource(Job(task_id="victim"))


def torn_down():
    # With a mapped parent, a task does not notice that another parent has no row.
    _with_resource([Job(task_id="victim"), Job.partial(task_id="shard").expand(item=[0])])


def only_task():
    Step(task_id="victim")


def two_holes():
    [Step(task_id="victim"), Step.partial(task_id="shard").expand(item=[0])] >> Step(task_id="last")
    Step(task_id="first") >> Step(task_id="other")


def among_mapped():
    Step.partial(task_id="shard").expand(item=[0, 1]) >> Step(task_id="victim")


def failed_sibling():
    Step.partial(task_id="victim").expand(item=[0, 1, 2])


def busy():
    Step(task_id="first") >> [Step(task_id="victim"), Step(task_id="slow")]


COMMON = [
    *(leaf, inner, stranded, stranded_teardown, mapped, grouped),
    *(mapped_resource, plain_resource, torn_down, only_task, two_holes),
]
EVERY = [*COMMON, among_mapped, failed_sibling, busy]
