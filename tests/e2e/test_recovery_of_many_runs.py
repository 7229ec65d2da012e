"""The damage of the site that reported the fault, mended by one command that is killed once."""

import time

import pytest

from tests.e2e.damage import SHAPES, damage
from tests.e2e.recover import Recover, recover
from tests.e2e.sites import SITES
from tests.support.cleanups import with_guard
from tests.support.processes import wait_for

pytestmark = pytest.mark.timeout(1800)

POLL_INTERVAL = "5s"
RUNS, DAGS = 109, 55
OF_MANY = [
    *("leaf", "inner", "stranded", "stranded_teardown", "middle_index", "mapped_group"),
    *("index_torn_down", "task_torn_down", "task_before_teardown", "only_row", "two_holes"),
]

# Only the marking of a stranded run skips a task here.
HALF_MENDED = "SELECT id FROM task_instance WHERE state = 'skipped'"


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    # With so many deferrals, Airflow would now and then lose a row before the test does.
    with_guard(home)
    with SITES["3.3.1"].start(home, ["many.py"]) as stack:
        stack.wait(lambda: len(stack.query("SELECT id FROM serialized_dag")) == DAGS, "every DAG")
        yield stack


def shapes_of_the_runs():
    shapes = [
        (SHAPES[name]._replace(dag_id=f"{SHAPES[name].dag_id}_{copy}"), run_id)
        for run_id in ("monday", "tuesday")
        for copy in range(DAGS // len(OF_MANY))
        for name in OF_MANY
    ]
    return dict(enumerate(shapes[:RUNS]))


def test_109_damaged_runs_in_55_dags_go_to_none(airflow, watchdog):
    runs = damage(airflow, [watchdog], shapes_of_the_runs()).values()
    shown = recover(airflow, watchdog, apply=False)
    assert (len(shown.plans), len({dag_id for dag_id, _ in shown.plans})) == (RUNS, DAGS)
    start = time.monotonic()

    killed = Recover(airflow, watchdog)
    try:
        wait_for(lambda: airflow.query(HALF_MENDED), "a half-mended run", 900, pause=0.1)
    finally:
        killed.process.kill()
    assert killed.process.wait() < 0
    left = len(airflow.query(HALF_MENDED))
    assert left, "the kill came after the clear, so nothing was shown: run it again"
    again = recover(airflow, watchdog)

    print(f"{RUNS} runs took {time.monotonic() - start:.0f} s; {len(again.plans)} after the kill.")
    assert again.exit_code == 0, [p for p in again.plans.values() if p["result"] != "recovered"]
    for each in runs:
        each.assert_recovered(shown.plan_of(each)["reruns"])
    assert watchdog.audit() == []
    watchdog.expect("open_vanished_task_instances", None)
    assert recover(airflow, watchdog, apply=False).exit_code == 0
