"""Small DAGs of every shape that decides which task instances a run must have.

The one file loads on Airflow 2.7 to 3.4. The strings that begin `SECRET-` stand for task
arguments, which the watchdog must never repeat.
"""

from datetime import UTC, datetime, timedelta

try:
    from airflow.sdk import DAG, task, task_group
except ImportError:
    from airflow import DAG
    from airflow.decorators import task, task_group


def sample(dag_id, **options):
    return DAG(dag_id, start_date=datetime(2020, 1, 1, tzinfo=UTC), schedule=None, **options)


@task
def step(value=None, other=None):
    return value


def named(task_id, **options):
    return step.override(task_id=task_id, **options)


def double(value):
    return value * 2


with sample("chain", params={"token": "SECRET-param"}):
    named("extract")("SECRET-argument") >> named("wait")() >> named("publish")()

with sample("limited"):
    named("extract")() >> named("wait")() >> named("publish", max_active_tis_per_dag=1)()

with sample("timed", dagrun_timeout=timedelta(hours=1)):
    named("extract")() >> named("wait")() >> named("publish", max_active_tis_per_dag=1)()

with sample("mapped"):
    named("wait").expand(value=named("make")([1, 2, 3])) >> named("publish")()

with sample("literal"):
    [
        named("wait").expand(value=["SECRET-literal", "b", "c"]),
        named("product").expand(value=[1, 2], other={"a": 1, "b": 2, "c": 3}),
        named("pairs").expand_kwargs([{"value": 1}, {"value": 2}]),
    ] >> named("publish")()

with sample("grouped"):

    @task_group
    def group(value):
        named("first")(value) >> named("second")()

    @task_group
    def fixed(value):
        named("only")(value)

    group.expand(value=named("make")([1, 2, 3])) >> named("publish")()
    fixed.expand(value=[1, 2])

with sample("derived"):
    left, right = named("left")([1, 2]), named("right")([1, 2, 3])
    named("zipped").expand(value=left.zip(right))
    named("filled").expand(value=left.zip(right, fillvalue=0))
    named("second").expand(value=named("first").expand(value=left.map(double)))
    named("crossed").expand(value=left, other=[1, 2, 3])
    named("keyworded").expand_kwargs(named("dicts")([{"value": 1}, {"value": 2}]))
    if hasattr(left, "concat"):
        named("joined").expand(value=left.concat(right))

with sample("dated"):
    later, earlier = datetime(2030, 1, 1, tzinfo=UTC), datetime(2021, 1, 1, tzinfo=UTC)
    named("always")()
    named("late", start_date=later)()
    named("early", end_date=earlier)()
    named("window", start_date=earlier, end_date=later).expand(value=[1, 2])

with sample("rules"):
    wait = named("wait")()
    named("setup")().as_setup() >> wait
    wait >> [
        named("all_done", trigger_rule="all_done")(),
        named("none_failed", trigger_rule="none_failed")(),
        named("past", depends_on_past=True)(),
        named("teardown")().as_teardown(setups=wait.operator.upstream_list),
    ]
    [wait, named("other")()] >> named("one_success", trigger_rule="one_success")()


@task_group
def body():
    named("first")() >> named("second").expand(value=[1, 2])


if hasattr(body, "loop"):
    with sample("looped"):
        named("extract")() >> body.loop(max_iterations=3) >> named("publish")()
