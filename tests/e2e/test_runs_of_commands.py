"""Runs that Airflow 2's commands and SubDAGs create, which the scheduler does not.

The tests share one Airflow. Each shows that its command took effect; the fixture below then holds
the watchdog to silence about every row but those that a test has deleted.
"""

import contextlib

import pytest

from tests.e2e.sites import SITES
from tests.e2e.stack import Run
from tests.e2e.watcher import LOST, Watcher, key_of
from tests.support import airflow_release

RELEASE = "2.11.2"
SUBDAG_EXAMPLE = "lib/*/site-packages/airflow/example_dags/example_subdag_operator.py"
PARENT = "example_subdag_operator"
EVERY_ROW = {("first", -1), ("second", -1), ("shard", 0), ("shard", 1), ("apart", -1)}

RUN_OF_DAY = "SELECT run_id FROM dag_run WHERE dag_id = :dag AND execution_date = :day"
PARSED_SINCE_ITS_RUN = """
SELECT 1 FROM dag JOIN dag_run USING (dag_id) WHERE dag_id = :dag AND last_parsed_time > end_date
"""
DELETE_ROW = """
DELETE FROM task_instance
WHERE dag_id = :dag AND run_id = :run AND task_id = :task AND map_index = -1
"""


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    [example] = airflow_release.install(RELEASE).glob(SUBDAG_EXAMPLE)
    home, files = tmp_path_factory.mktemp("airflow"), ["by_hand.py", "resized.py", example]
    with SITES[RELEASE].start(home, files, core__dags_are_paused_at_creation=True) as stack:
        yield stack


@pytest.fixture(scope="module")
def watchdog(airflow):
    with contextlib.closing(Watcher(airflow, "500ms")) as watcher:
        watcher.catch_up()
        # It takes two minutes, which the other tests fill.
        airflow.cli("dags", "unpause", PARENT)
        yield watcher


@pytest.fixture(autouse=True)
def deleted(watchdog):
    """Fails a test that raises an incident for a row that it does not list here."""

    def named():
        watchdog.catch_up()
        return {key_of(each) for each in watchdog.incidents(LOST) + watchdog.audit()}

    before, keys = named(), set()
    yield keys
    assert named() - before - keys == set()


def run_of(airflow, day, dag_id="by_hand"):
    [(run_id,)] = airflow.query(RUN_OF_DAY, dag=dag_id, day=day)
    return Run(airflow, dag_id, run_id)


def backfill(airflow, day, *options):
    airflow.cli("dags", "backfill", "by_hand", "--start-date", day, "--end-date", day, *options)
    return run_of(airflow, day)


@pytest.fixture
def found_once_deleted(airflow, watchdog, deleted):
    """Deletes a row of a healthy run, and gives what `audit` then names in that run."""

    def named(run):
        return {
            (each["task_id"], each["map_index"]): each["confidence"]
            for each in watchdog.audit()
            if key_of(each)[:2] == (run.dag_id, run.run_id)
        }

    def delete(run, task_id):
        watchdog.catch_up()
        assert named(run) == {}
        assert (run.dag_id, run.run_id) not in {key_of(i)[:2] for i in watchdog.incidents(LOST)}
        assert airflow.query(DELETE_ROW, dag=run.dag_id, run=run.run_id, task=task_id) == 1
        deleted.add((run.dag_id, run.run_id, task_id, -1))
        return named(run)

    return delete


def test_a_row_of_a_backfill_is_found(airflow, found_once_deleted):
    run = backfill(airflow, "2024-01-01")

    assert run.rows() == dict.fromkeys(EVERY_ROW, "success")
    assert found_once_deleted(run, "second") == {("second", -1): "confirmed"}


def test_a_backfill_of_some_tasks(airflow):
    run = backfill(airflow, "2024-01-02", "--task-regex", "second")

    assert run.rows() == {("first", -1): "success", ("second", -1): "success"}


def test_a_backfill_that_only_marks_success(airflow):
    run = backfill(airflow, "2024-01-03", "--mark-success")

    assert run.rows() == dict.fromkeys(EVERY_ROW, "success")
    assert run.journal() == []


def test_backfills_that_reset_a_run(airflow):
    backfill(airflow, "2024-01-04")
    backfill(airflow, "2024-01-04", "--reset-dagruns", "--yes")
    run = backfill(airflow, "2024-01-04", "--reset-dagruns", "--yes", "--task-regex", "apart")

    assert run.work_done() == dict.fromkeys(EVERY_ROW, 2) | {("apart", -1): 3}


def test_a_row_of_dags_test_is_found(airflow, found_once_deleted):
    airflow.cli("dags", "test", "by_hand", "2024-01-05")
    run = run_of(airflow, "2024-01-05")

    assert run.rows() == dict.fromkeys(EVERY_ROW, "success")
    assert found_once_deleted(run, "second") == {("second", -1): "confirmed"}


def test_dags_test_again_with_a_shorter_expansion(airflow):
    for length in (3, 2):
        airflow.set_knob("length", length)
        airflow.cli("dags", "test", "resized", "2024-01-07")
    run = run_of(airflow, "2024-01-07", "resized")

    assert run.work_done()["shard", 2] == 1
    assert run.rows().keys() == {("items", -1), ("shard", 0), ("shard", 1)}


def test_tasks_test(airflow):
    airflow.cli("tasks", "test", "by_hand", "first", "2024-01-06")

    assert "__airflow_temporary_run_" in (airflow.home / "journal").read_text()
    assert not airflow.query(RUN_OF_DAY, dag="by_hand", day="2024-01-06")


def test_a_row_of_a_subdags_run_is_found(airflow, found_once_deleted):
    airflow.wait(lambda: airflow.query(RUN_OF_DAY, dag=PARENT, day="2022-01-01"), "its run")

    assert run_of(airflow, "2022-01-01", PARENT).ended() == "success"
    # Until Airflow has read the file again, a loss in so young a run is only suspected.
    (airflow.home / "dags" / f"{PARENT}.py").touch()
    airflow.wait(lambda: airflow.query(PARSED_SINCE_ITS_RUN, dag=PARENT), "the file to be read")
    run = run_of(airflow, "2022-01-01", f"{PARENT}.section-1")
    assert found_once_deleted(run, "section-1-task-3") == {("section-1-task-3", -1): "confirmed"}
