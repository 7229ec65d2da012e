"""The damage of the site that reported the fault, mended by one command that is killed once."""

import time

import pytest

from tests.e2e.recover import Recover, recover
from tests.e2e.twins import DATES, STORIES, Trial, airflow_for, damage, start_twins, twin_of
from tests.support.processes import wait_for

pytestmark = pytest.mark.timeout(2400)

POLL_INTERVAL = "5s"
RUNS, DAGS = 109, 55
NAMES = [
    *("payment", "batch", "inner", "short_circuit", "branch", "stranded", "stranded_teardown"),
    *("fan_out", "mapped_group", "resource", "torn_down"),
]
OF_DAG = {f"{name}_{copy}": STORIES[name] for name in NAMES for copy in range(DAGS // len(NAMES))}
PAUSED = "SELECT dag_id FROM dag WHERE is_paused"


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    shapes = {name: story.shape for dag, story in OF_DAG.items() for name in (dag, twin_of(story))}
    with airflow_for("3.3.2", tmp_path_factory.mktemp("airflow"), shapes) as stack:
        yield stack


def test_109_damaged_runs_in_55_dags_go_to_none(airflow, watchdog):
    twins = start_twins(airflow, OF_DAG.values())
    days = zip(("monday", "tuesday"), DATES, strict=True)
    wanted = [(*dag, run_id, [date]) for run_id, date in days for dag in OF_DAG.items()]
    trials = [Trial(airflow, *each) for each in wanted[:RUNS]]
    damage(airflow, [watchdog], trials)
    options = ("--rerun", "*")
    shown = recover(airflow, watchdog, *options, apply=False)
    assert (len(shown.plans), len({dag_id for dag_id, _ in shown.plans})) == (RUNS, DAGS)
    start = time.monotonic()

    killed = Recover(airflow, watchdog, *options)
    try:
        wait_for(lambda: airflow.query(PAUSED), "a paused DAG", 900, pause=0.02)
    finally:
        killed.process.kill()
    assert killed.process.wait() < 0
    assert airflow.query(PAUSED), (
        "the kill came after the pause, so nothing was shown: run it again"
    )
    again = recover(airflow, watchdog, *options)

    print(f"{RUNS} runs took {time.monotonic() - start:.0f} s; {len(again.plans)} after the kill.")
    assert again.exit_code == 0, [p for p in again.plans.values() if p["result"] != "recovered"]
    for each in trials:
        each.assert_is_like(twins[twin_of(each.story)], shown.plan_of(each)["reruns"])
    assert watchdog.audit() == []
    watchdog.expect("open_vanished_task_instances", None)
    assert recover(airflow, watchdog, apply=False).exit_code == 0
