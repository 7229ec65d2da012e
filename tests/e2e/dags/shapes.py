"""DAGs shaped as teams shape them. tests/e2e/twins.py says which row of each is lost."""

from datetime import datetime, timedelta, timezone

from effects import Branch, Durable, Sensor, SetUp, TearDown, UseResource, Work, record
from steps import DAG, task_group

try:
    from airflow.providers.standard.operators.python import ShortCircuitOperator
    from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.sdk import Asset, TaskGroup
except ImportError:
    from airflow import Dataset as Asset
    from airflow.operators.python import ShortCircuitOperator
    from airflow.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.utils.task_group import TaskGroup

try:
    from airflow.task.trigger_rule import TriggerRule
except ImportError:
    from airflow.utils.trigger_rule import TriggerRule

# Airflow never gives up on a run in which a task with such a limit waits.
LIMITED = {"max_active_tis_per_dag": 9}
# By default Airflow 2 lets a task pass that has no earlier row, as after a first run's loss.
ORDERED = {"depends_on_past": True, "ignore_first_depends_on_past": False}
RULES = sorted({rule.value for rule in TriggerRule} - {"dummy", "none_failed_or_skipped"})
UTC = timezone.utc  # noqa: UP017 (Airflow also runs on Python 3.9)
SHAPES = {}


def shape(**options):
    return lambda add_tasks: SHAPES.setdefault(add_tasks.__name__, (add_tasks, options))[0]


def build(dag_id, name, **more):
    """With `catchup`, which is its default, Airflow 2 ignores manual runs for depends_on_past."""
    add_tasks, options = SHAPES[name]
    with DAG(dag_id, **{"schedule": None, "catchup": False, **options, **more}) as dag:
        add_tasks(dag_id)
    return dag


def work(task_id, *reads, kind=Work, **options):
    return kind(task_id=task_id, reads=reads, **options)


def mapped(task_id, length=2, kind=Work):
    return kind.partial(task_id=task_id).expand(item=list(range(length)))


def with_resource(*tasks):
    setup = work("setup", kind=SetUp)
    setup >> tasks[0]
    tasks[-1] >> work("teardown", kind=TearDown).as_teardown(setups=setup)


@shape()
def payment(_):
    work("charge_cards") >> work("job", "charge_cards")


@shape()
def batch(_):
    work("open_batch") >> [work("headers", "open_batch"), work("job", "open_batch")]


@shape()
def inner(_):
    work("first") >> work("job", "first") >> work("last", "first")


@shape()
def sensor(_):
    Sensor(task_id="job") >> work("last")


@shape()
def only_task(_):
    work("job")


@shape()
def busy(_):
    work("first", do_xcom_push=False) >> [work("job"), work("slow")]


@shape()
def short_circuit(_):
    def is_month_end(**context):
        return not record(context)

    publish = work("publish", trigger_rule="none_failed")
    gate = ShortCircuitOperator(task_id="is_month_end", python_callable=is_month_end)
    gate >> work("close_books") >> publish
    work("job") >> publish


@shape()
def branch(_):
    choose = Branch(task_id="choose", source="job")
    work("job") >> choose >> [work("load"), work("nothing_to_load")]


@shape()
def wrong_branch(_):
    """The branch runs without the lost index, and takes the other path."""
    paths = [work("load"), work("nothing_to_load")]
    mapped("job") >> Branch(task_id="choose", source="job", results=2) >> paths
    paths >> work("join", trigger_rule="one_success")


@shape()
def behind_a_branch(_):
    Branch(task_id="choose", yes="job") >> [work("job"), work("other_path")]


@shape()
def skipped_by_hand(_):
    work("job") >> [work("publish"), work("archive")]


def _children_by_rule(*parents):
    for rule in RULES:
        list(parents) >> work(rule, trigger_rule=rule)


@shape()
def rules(_):
    _children_by_rule(work("job"), work("other"))


@shape()
def rules_below_an_index(_):
    _children_by_rule(mapped("job"))


@shape()
def failed_parent(_):
    [work("job"), work("broken", fails=9)] >> work("join")


@shape()
def failed_elsewhere(_):
    work("job") >> work("last")
    work("broken", fails=9)


@shape(max_active_runs=1)
def ledger(_):
    """The second run waits for the lost row for ever, and holds the only slot."""
    work("read", do_xcom_push=False) >> work("job", **ORDERED)


@shape()
def stranded_in_order(_):
    """The second run waits for `post` of the first, which must not look skipped to it."""
    work("job") >> work("post", **ORDERED)


@shape(max_active_runs=1)
def stranded_in_line(_):
    work("job") >> work("post", **ORDERED)


@shape()
def stranded(_):
    work("job") >> work("child", **LIMITED) >> work("last")


@shape()
def fan_out(_):
    mapped("job", 3) >> work("report")


@shape()
def failed_sibling(_):
    mapped("job", 3)


@shape()
def two_holes(_):
    [work("job"), mapped("shard", 1)] >> work("last")
    work("other")


@shape()
def mapped_group(_):
    @task_group(prefix_group_id=False)
    def group(item):
        # Airflow 3 cannot store an XCom of a run whose id has a "?".
        work("job", item=item, do_xcom_push=False) >> work("child", do_xcom_push=False)

    group.expand(item=[0, 1]) >> work("last", do_xcom_push=False)


@shape()
def task_groups(_):
    with TaskGroup("outer") as outer, TaskGroup("inner"):
        work("job") >> work("check", "outer.inner.job")
    outer >> work("last")


@shape()
def assets(dag_id):
    def emitting(name):
        return work(name, outlets=[Asset(f"s3://{dag_id}/{name}")], do_xcom_push=False)

    emitting("first") >> emitting("job")


@shape(schedule=[Asset("s3://never/updated")], start_date=datetime(2026, 1, 1, tzinfo=UTC))
def on_assets(_):
    """A pause would make it miss asset events."""
    work("charge_cards", do_xcom_push=False) >> work("job")


@shape(default_args={"retries": 1, "retry_delay": timedelta(seconds=1), "pool": "narrow"})
def retries_in_a_pool(_):
    work("flaky", fails=1) >> work("job", "flaky") >> work("flaky_too", fails=1)


@shape()
def resource(_):
    with_resource(work("job", "setup", kind=UseResource))


@shape()
def torn_down(_):
    with_resource(mapped("job", kind=UseResource))


@shape()
def stranded_teardown(_):
    job, child = work("job", kind=UseResource), work("child", kind=UseResource, **LIMITED)
    job >> child
    with_resource(job, child)


@shape()
def durable(_):
    """`merge` has run without the lost task, and would take its work for done."""
    [work("job", kind=Durable), mapped("shard", 1)] >> work("merge", "job", kind=Durable)


@shape(schedule="@daily", start_date=datetime(2026, 1, 1, tzinfo=UTC), catchup=False)
def nightly(_):
    work("job") >> work("last")


@shape()
def triggering(dag_id):
    wait = {"wait_for_completion": True, "deferrable": True, "poke_interval": 2}
    child = {"trigger_dag_id": "triggered", "trigger_run_id": dag_id + "_{{ run_id }}"}
    TriggerDagRunOperator(task_id="job", **child, **wait) >> work("last")
