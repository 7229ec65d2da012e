"""Everyday work through Airflow's own API and command line raises no incident.

The tests share one Airflow and run in this order. Each shows that its operation took effect;
the fixture below then holds the watchdog to silence.
"""

import time
from datetime import UTC, datetime

import pytest

from tests.e2e.stack import Run
from tests.e2e.watcher import LOST, key_of

DAG_FILES = ["ordinary.py", "changing.py"]
POLL_INTERVAL = "500ms"
LONGEST_GRACE_SECONDS = 120
WAIT = [("wait", -1)]

VERSIONS = "SELECT id FROM dag_version WHERE dag_id = 'changing'"
RUN_IDS = "SELECT run_id FROM dag_run WHERE dag_id = :dag ORDER BY logical_date"
ACTIVE_RUNS = "SELECT id FROM dag_run WHERE state IN ('queued', 'running')"
TRIGGER_AGE = """
SELECT TIMESTAMPDIFF(SECOND, updated_at, NOW()) FROM task_instance
WHERE dag_id = 'paused' AND state IS NULL AND trigger_id IS NOT NULL
"""


@pytest.fixture(autouse=True)
def may_be_incomplete(watchdog):
    before, allowed = watchdog.incidents("incomplete_run"), []
    yield allowed
    new = watchdog.incidents("incomplete_run")[len(before) :]
    assert list(map(key_of, new)) == allowed, [each["summary"] for each in new]


@pytest.fixture(autouse=True)
def may_be_suspected(watchdog, may_be_incomplete):
    """Fails a test that raises an incident, unless the test lists the row here as suspected."""

    def logged():
        return watchdog.incidents(LOST) + watchdog.incidents("orphaned_trigger")

    before, allowed = {(each["id"], each["occurrence"]) for each in logged()}, []
    yield allowed
    watchdog.catch_up()
    new = [each for each in logged() if (each["id"], each["occurrence"]) not in before]
    assert not [
        (each["summary"], each["evidence"].get("reasons"))
        for each in new + watchdog.audit()
        if each["confidence"] == "confirmed" or key_of(each) not in allowed
    ]


def waiting(airflow, run_id, dag_id="waiting"):
    return airflow.trigger(dag_id, run_id, hold=WAIT).reaches("deferred", "wait")


def runs_of(airflow, dag_id):
    return [Run(airflow, dag_id, row.run_id) for row in airflow.query(RUN_IDS, dag=dag_id)]


def indexes(run, task_id):
    return {index: state for (task, index), state in run.rows().items() if task == task_id}


def test_clearing_a_deferred_task_of_a_paused_dag(airflow):
    run = waiting(airflow, "paused", "paused")
    airflow.api("PATCH", "dags/paused", is_paused=True)

    run.let_go()
    run.clear("wait")

    assert airflow.query(TRIGGER_AGE)


def test_a_schedule_with_tasks_that_have_dates_of_their_own(airflow):
    airflow.wait(lambda: len(runs_of(airflow, "daily")) == 3, "the catch-up")

    assert [run.ended() for run in runs_of(airflow, "daily")] == ["success"] * 3
    assert [len(run.rows()) for run in runs_of(airflow, "daily")] == [3, 4, 3]


def test_a_manual_run_outside_every_tasks_dates(airflow):
    run = airflow.trigger("daily", "too_early", logical_date="2023-06-01T00:00:00Z")

    assert run.ended() == "success"
    assert run.rows() == {}


def test_retries_branches_deferrals_and_teardowns(airflow):
    run = airflow.trigger("assorted", "first")

    assert run.ended() == "success"
    assert run.rows()["not_taken", -1] == "skipped"
    assert airflow.api("GET", f"{run.path}/taskInstances/flaky")["try_number"] == 2


def test_clearing_tasks_and_runs(airflow):
    run = airflow.trigger("waiting", "cleared")
    run.ended()

    run.clear("wait", include_downstream=True)
    run.ended()
    airflow.api("POST", f"{run.path}/clear", dry_run=False)
    run.ended()
    run.clear(["after", 1], run_on_latest_version=True)
    run.ended()

    assert run.work_done() == {("wait", -1): 3, ("after", 0): 3, ("after", 1): 4}


@pytest.mark.parametrize(("length", "state"), [(0, "skipped"), (None, "upstream_failed")])
def test_expansion_with_no_input(airflow, length, state):
    airflow.set_knob("length", length)
    run = airflow.trigger("expanding", state)
    run.ended()

    assert indexes(run, "shard") == {-1: state}


def test_expansion_that_grows_and_shrinks(airflow):
    airflow.set_knob("length", 2)
    run = airflow.trigger("expanding", "resized")
    run.ended()
    for length, rows in [(3, 3), (1, 3)]:
        airflow.set_knob("length", length)
        run.clear("items", include_downstream=True)
        run.ended()

        assert list(indexes(run, "shard").values()).count("success") == length
        assert len(indexes(run, "shard")) == rows


def test_clearing_only_the_producer_of_an_expansion(airflow):
    airflow.set_knob("length", 1)
    run = airflow.trigger("expanding", "producer_only")
    run.ended()

    airflow.set_knob("length", 3)
    run.clear("items")

    assert run.ended() == "success"
    assert indexes(run, "shard") == {0: "success"}


def test_clearing_an_expansion_that_was_empty(airflow):
    airflow.set_knob("length", 2)
    run = Run(airflow, "expanding", "skipped")

    run.clear()

    assert run.ended() == "success"
    assert indexes(run, "shard") == {0: "success", 1: "success"}


@pytest.mark.parametrize("state", ["success", "failed"])
def test_marking_a_deferred_task(airflow, state):
    run = waiting(airflow, f"task_marked_{state}")

    run.mark_task("wait", state)

    assert run.ended() == state


@pytest.mark.parametrize("state", ["success", "failed"])
def test_marking_runs(airflow, state):
    deferred = waiting(airflow, f"run_marked_{state}")
    unexpanded = airflow.trigger("expanding", f"run_marked_{state}")

    unexpanded.mark(state)
    deferred.mark(state)

    assert deferred.rows()["wait", -1] == state
    assert list(indexes(unexpanded, "shard")) == [-1]


def test_a_deferral_that_times_out(airflow):
    run = airflow.trigger("impatient", "impatient", hold=WAIT)

    assert run.ended() == "failed"
    assert run.rows() == {("wait", -1): "failed", ("after", -1): "upstream_failed"}


def test_a_task_that_awaits_a_person(airflow, watchdog):
    run = airflow.trigger("approval", "approval").reaches("awaiting_input", "ask")
    watchdog.catch_up()

    airflow.api("PATCH", f"{run.path}/taskInstances/ask/-1/hitlDetails", chosen_options=["Approve"])

    assert run.ended() == "success"


def test_a_run_that_an_asset_watcher_starts(airflow):
    (airflow.home / "inbox").touch()

    [run] = airflow.wait(lambda: runs_of(airflow, "on_asset"), "the asset's run")

    assert run.ended() == "success"


def test_deleting_runs_and_using_an_id_again(airflow, watchdog):
    run = waiting(airflow, "deleted")
    run.mark("failed")
    airflow.api("DELETE", run.path)
    again = waiting(airflow, "deleted")
    again.mark("success")
    watchdog.catch_up()

    action = {"action": "delete", "entities": ["deleted", "cleared"]}
    airflow.api("PATCH", "dags/waiting/dagRuns", actions=[action])

    assert again.state() is None
    assert watchdog.metric("explained_removals_total", reason="run_deleted") > 0


def test_deleting_dags_with_a_run_under_way(airflow, watchdog):
    runs = [waiting(airflow, "doomed", f"doomed_by_{way}") for way in ("api", "cli")]
    watchdog.catch_up()

    airflow.api("DELETE", "dags/doomed_by_api")
    airflow.cli("dags", "delete", "--yes", "doomed_by_cli")

    assert [run.rows() for run in runs] == [{}, {}]


def test_a_new_version_that_adds_removes_and_reshapes_tasks(airflow, may_be_incomplete):
    # Airflow removes this task's one row and makes no others, so its work really is not done.
    may_be_incomplete.append(("changing", "under_way", "becomes_mapped", -1))
    old, cleared, upgraded = (airflow.trigger("changing", name) for name in ("old", "cl", "up"))
    under_way = waiting(airflow, "under_way", "changing")
    for run in (old, cleared, upgraded):
        run.ended()
    source = airflow.home / "dags" / "changing.py"

    source.write_text(source.read_text().replace("EDITION = 1", "EDITION = 2"))
    airflow.wait(lambda: len(airflow.query(VERSIONS)) == 2, "the new version")
    under_way.let_go()
    under_way.clear("wait")
    cleared.clear("wait")
    upgraded.clear(run_on_latest_version=True)
    new = airflow.trigger("changing", "new")
    for run in (under_way, cleared, upgraded, new):
        run.ended()

    assert ("added", -1) not in old.rows()
    assert ("dropped", -1) not in new.rows()
    assert under_way.rows()["dropped", -1] == upgraded.rows()["dropped", -1] == "removed"
    assert under_way.rows()["added", -1] == upgraded.rows()["added", -1] == "success"


def test_a_backfill_over_existing_runs(airflow):
    dates = ["--from-date", "2024-01-01", "--to-date", "2024-01-03"]

    airflow.cli("backfill", "create", "--dag-id", "daily", *dates, "--reprocess-behavior=completed")

    for run in runs_of(airflow, "daily")[1:]:
        assert run.ended() == "success"
        assert run.work_done()["always", -1] == 2


def test_dags_test_and_tasks_test(airflow):
    airflow.set_knob("length", 2)
    # Or the scheduler would compete with the command for the test run's tasks.
    airflow.api("PATCH", "dags/expanding", is_paused=True)
    run_ids = []
    for _ in range(2):
        airflow.cli("dags", "test", "expanding", "2024-02-01")
        run_ids.append(runs_of(airflow, "expanding")[-1].run_id)
    airflow.cli("tasks", "test", "waiting", "wait", "2024-02-02")

    first, second = (Run(airflow, "expanding", run_id) for run_id in run_ids)
    assert second.state() == "success"
    assert first.state() is None or first.run_id == second.run_id


def test_unpausing_after_every_grace_period(airflow):
    [(age,)] = airflow.query(TRIGGER_AGE)
    time.sleep(max(LONGEST_GRACE_SECONDS + 5 - age, 0))

    airflow.cli("dags", "unpause", "paused")

    assert Run(airflow, "paused", "paused").ended() == "success"


def clean(airflow, before, *options):
    airflow.wait(lambda: not airflow.query(ACTIVE_RUNS), "all runs to end")
    airflow.cli("db", "clean", "--yes", "--clean-before-timestamp", before.isoformat(), *options)


def test_db_clean_that_cuts_through_a_run(airflow, may_be_suspected):
    # Marking a run logs no end for its deferred task, which once cleaned looks like a lost one.
    may_be_suspected += [("waiting", f"run_marked_{s}", "wait", -1) for s in ("success", "failed")]
    run = airflow.trigger("waiting", "cut")
    run.ended()
    cut_off = datetime.now(UTC)
    run.clear("after")
    run.ended()

    clean(airflow, cut_off, "--tables", "task_instance")

    assert run.rows().keys() == {("after", 0), ("after", 1)}


def test_db_clean_of_everything(airflow):
    clean(airflow, datetime.now(UTC), "--skip-archive")

    [spared] = runs_of(airflow, "daily")
    assert spared.rows() == {}
