"""A plan that clears 5,000 tasks fits a shell, and real Airflow accepts it."""

import contextlib

import pytest

from tests.e2e.recover import recover
from tests.e2e.sites import SITES
from tests.e2e.watcher import Watcher

pytestmark = pytest.mark.timeout(1200)

POLL_INTERVAL = "5s"
VICTIM = ("victim", -1)
LINKS = 5000
LAST = ("load_partition_of_the_warehouse_4999", -1)

# Airflow would take hours over them.
RUN_THE_LINKS = """
UPDATE task_instance SET state = 'success', try_number = 1, start_date = NOW(), end_date = NOW()
WHERE run_id = :run AND task_id <> 'victim'
"""


@pytest.fixture
def airflow(tmp_path):
    """One for each test, as a cleared chain keeps the scheduler busy from then on."""
    with SITES["3.3.2"].start(tmp_path, ["chain.py"]) as stack:
        yield stack


@pytest.fixture
def watchdog(airflow):
    with contextlib.closing(Watcher(airflow, POLL_INTERVAL)) as watcher:
        watcher.catch_up()
        yield watcher


@pytest.fixture
def run(airflow):
    # One look of the scheduler at so many waiting tasks takes most of a minute.
    airflow.api("PATCH", "dags/chain", is_paused=True)
    run = airflow.trigger("chain", "long", hold=[VICTIM])
    assert airflow.query(RUN_THE_LINKS, run=run.run_id) == LINKS
    airflow.api("PATCH", "dags/chain", is_paused=False)
    run.reaches("deferred", *VICTIM).let_go()
    run.lose(VICTIM)
    assert run.ended() == "success"
    return run


def assert_under_way(run):
    run.reaches("success", *VICTIM)
    rows = run.rows()
    assert (run.state(), len(rows), rows[LAST]) == ("running", LINKS + 1, None)
    assert list(rows.values()).count(None) > 0.9 * LINKS
    assert run.journal() == [VICTIM]


def test_the_incidents_commands_run_in_a_shell(watchdog, run):
    incident = watchdog.loss((run.dag_id, run.run_id, *VICTIM), outcome="silent_success")

    watchdog.follow_recovery(incident)

    assert incident["evidence"]["recovery"]["reruns_total"] == LINKS + 1
    assert_under_way(run)


def test_the_command_starts_it_and_does_not_wait(airflow, watchdog, run):
    applied = recover(airflow, watchdog, "--wait", "0s", "--rerun", "victim", "--unguarded")

    [plan] = applied.plans.values()
    assert (applied.exit_code, plan["result"]) == (1, "running"), plan["detail"]
    assert len(plan["reruns"]) == LINKS + 1
    assert_under_way(run)
