"""DAGs for everyday operations."""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.triggers.file import FileDeleteTrigger
from airflow.sdk import DAG, Asset, AssetWatcher, task, task_group
from steps import HOME, Redefer, Step, knob


def day(number):
    return datetime(2024, 1, number, tzinfo=UTC)


with DAG("assorted"):

    @task(retries=1, retry_delay=timedelta(seconds=1))
    def flaky(ti=None):
        if ti.try_number == 1:
            raise RuntimeError("the first try fails")

    @task.branch
    def choose():
        return "taken"

    choose() >> [Redefer(task_id="taken"), Step(task_id="not_taken")]
    teardown = Step(task_id="teardown").as_teardown(setups=(setup := Step(task_id="setup")))
    setup >> flaky() >> teardown

with DAG("expanding"):

    @task
    def items():
        if (length := knob("length", 3)) is None:
            raise RuntimeError("no input")
        return list(range(length))

    @task
    def double(number):
        return 2 * number

    @task_group
    def group(number):
        double(double(number))

    numbers = items()
    shards = Step.partial(task_id="shard").expand(item=numbers)
    shards >> EmptyOperator(task_id="merge")
    group.expand(number=numbers)

for dag_id in ("waiting", "paused", "doomed_by_api", "doomed_by_cli"):
    with DAG(dag_id):
        after = Step.partial(task_id="after").expand(item=[0, 1])
        EmptyOperator(task_id="first") >> Step(task_id="wait") >> after

with DAG("impatient"):
    Step(task_id="wait", patience=timedelta(seconds=5)) >> Step(task_id="after")

with DAG("approval"):
    ApprovalOperator(task_id="ask", subject="Go on?") >> Step(task_id="after")

with DAG("daily", schedule="@daily", start_date=day(1), end_date=day(3), catchup=True):
    Step(task_id="always") >> Step(task_id="then")
    Step(task_id="from_day_2", start_date=day(2))
    Step(task_id="until_day_2", end_date=day(2))

watcher = AssetWatcher(name="inbox", trigger=FileDeleteTrigger(str(HOME / "inbox"), 1))
with DAG("on_asset", schedule=[Asset("inbox", watchers=[watcher])]):
    Step(task_id="consume")
