"""What the advice says becomes of a deadlock's victim is what a real Airflow does."""

import shutil
from collections import Counter
from typing import NamedTuple

import pytest

from tests.e2e.sites import BRISK, SITES
from tests.e2e.stack import DAGS, Stack
from tests.support.servers import start_server
from ti_watchdog.deadlocks.sql import operations as op
from ti_watchdog.deadlocks.sql import senders as by
from ti_watchdog.deadlocks.sql.attribution import read_statement

NEW, OLD = "3.3.1", "2.11.2"
ENGINES = {NEW: "innodb", OLD: "postgresql"}
DAG_FILES = ["mishaps.py", "ticking.py"]
SETTINGS = {"scheduler__trigger_timeout_check_interval": 2}
PATIENCE_SECONDS = 90
_BUSY = """
SELECT dag_id FROM dag_run WHERE end_date IS NULL AND dag_id != 'ticking'
UNION SELECT target_dag_id FROM {}_dag_run_queue
"""
BUSY = {NEW: _BUSY.format("asset"), OLD: _BUSY.format("dataset")}
EVENTS = "SELECT id FROM asset_event WHERE source_run_id = :run"


class Trial(NamedTuple):
    release: str
    operation: op.Operation
    sender: by.Sender
    pattern: str
    state: str = "success"
    times_done: int = 1
    exits: bool = False
    dag_id: str = "producer"


TI = "^UPDATE task_instance SET "
FANOUT = r"^INSERT INTO \w+_dag_run_queue"
ENDING = f"{TI}end_date=.*duration=.*state="
SWEEP, CLEANUP = f"{TI}.*trigger_timeout <", f"{TI}.*trigger_id IS NOT NULL"
QUEUEING, SCHEDULING = f"{TI}.*queued_by_job_id=", f"{TI}state=.*try_number="
DECISION = "^UPDATE dag_run SET .*last_scheduling_decision="
WAKING = f"{TI}state=.*trigger_id=.*next_kwargs=(?!.*trigger_timeout <)"
NEXT_RUN, NEW_RUN = "^UPDATE dag SET next_dagrun", "^INSERT INTO dag_run "
UNASKED = (SWEEP, CLEANUP, NEXT_RUN, NEW_RUN)

TRIALS = (
    Trial(NEW, op.ASSET_FANOUT, by.TASK_OUTLET, FANOUT, "failed"),
    Trial(NEW, op.ASSET_EVENT, by.TASK_OUTLET, "^INSERT INTO asset_event", "failed"),
    Trial(NEW, op.TRIGGER_INSERT, by.TASK_REQUEST, "^INSERT INTO .trigger", dag_id="napping"),
    Trial(
        NEW, op.TASK_RELOAD, by.TASK_OUTCOME, "pool_slots.*FOR UPDATE OF task_instance$", "failed"
    ),
    Trial(NEW, op.DEFERRAL, by.TASK_REQUEST, f"{TI}.*trigger_timeout=", dag_id="napping"),
    Trial(NEW, op.TASK_STATE, by.TASK_REQUEST, ENDING),
    Trial(NEW, op.TASK_START, by.TASK_REQUEST, f"{TI}.*unixname="),
    Trial(NEW, op.SCHEDULING, by.SCHEDULER_RETRIES, SCHEDULING),
    Trial(NEW, op.RUN_UPDATE, by.SCHEDULER_RETRIES, DECISION),
    Trial(NEW, op.TIMEOUT_SWEEP, by.SCHEDULER_SWEEPS, SWEEP),
    Trial(NEW, op.TRIGGER_CLEANUP, by.TRIGGERER_CLEANS, CLEANUP),
    Trial(NEW, op.TRIGGER_DELETE, by.TRIGGERER_DELETES, "^DELETE FROM .trigger", exits=True),
    Trial(NEW, op.TRIGGER_EVENT, by.TRIGGERER_EXITS, WAKING, exits=True, dag_id="napping"),
    Trial(NEW, op.NEXT_RUN, by.SCHEDULER_PLANS, NEXT_RUN),
    Trial(NEW, op.RUN_INSERT, by.SCHEDULER_PLANS, NEW_RUN, exits=True),
    Trial(NEW, op.QUEUEING, by.SCHEDULER_EXITS, QUEUEING, exits=True),
    Trial(OLD, op.DATASET_FANOUT, by.WORKER_FAILS, FANOUT, times_done=2),
    Trial(OLD, op.TASK_STATE, by.WORKER_FAILS, ENDING, times_done=2),
    Trial(OLD, op.SCHEDULING, by.SCHEDULER_RETRIES, SCHEDULING),
    Trial(OLD, op.RUN_UPDATE, by.SCHEDULER_RETRIES, DECISION),
    Trial(OLD, op.TRIGGER_CLEANUP, by.TRIGGERER_CLEANS, CLEANUP, exits=True),
    Trial(OLD, op.TRIGGER_EVENT, by.TRIGGERER_EXITS, WAKING, exits=True, dag_id="napping"),
    Trial(OLD, op.NEXT_RUN, by.SCHEDULER_PLANS, NEXT_RUN),
    Trial(OLD, op.RUN_INSERT, by.SCHEDULER_PLANS, NEW_RUN, exits=True),
    Trial(OLD, op.QUEUEING, by.SCHEDULER_EXITS, QUEUEING, exits=True),
    Trial(OLD, op.TIMEOUT_SWEEP, by.SCHEDULER_SWEEPS, SWEEP, exits=True),
)


@pytest.fixture(scope="module", params=[NEW, OLD])
def airflow(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "config").mkdir()
    shutil.copy(DAGS / "statement_log.py", home / "config")
    shutil.copy(DAGS / "victim.py", home / "config" / "airflow_local_settings.py")
    with start_server(SITES[request.param].flavor) as server:
        database = server.create_database(release=None)
        with Stack(request.param, home, database, DAG_FILES, **BRISK | SETTINGS) as stack:
            stack.wait(lambda: stack.query("SELECT 1 FROM dag WHERE dag_id = 'napping'"), "the DAG")
            yield stack


def strike(airflow, trial, run_id):
    """The run, once it has ended and the statement has failed."""
    airflow.wait(lambda: not airflow.query(BUSY[airflow.release]), "quiet", PATIENCE_SECONDS)
    airflow.set_knob("struck", None)
    airflow.set_knob("victim", [trial.sender.component, trial.pattern])
    if trial.pattern in UNASKED:  # First, as a scheduler that exits takes its tasks with it.
        airflow.wait(lambda: airflow.knob("struck"), "the statement", PATIENCE_SECONDS)
    run = airflow.trigger(trial.dag_id, run_id)
    airflow.wait(lambda: airflow.knob("struck"), "the statement", PATIENCE_SECONDS)
    run.ended(PATIENCE_SECONDS)
    return run


@pytest.mark.applies(where=lambda airflow, trial: airflow == trial.release)
@pytest.mark.parametrize("trial", TRIALS, ids=lambda each: each.operation.description)
def test_what_becomes_of_the_victim(airflow, trial):
    before = airflow.restarts.copy()

    run = strike(airflow, trial, f"trial_{TRIALS.index(trial)}")
    if trial.exits:
        airflow.wait(lambda: airflow.restarts - before, "the exit", PATIENCE_SECONDS)

    struck = read_statement(airflow.knob("struck"), airflow.is_airflow_2, ENGINES[trial.release])
    assert struck.operation is trial.operation
    assert (list(run.rows().values()), len(run.journal())) == ([trial.state], trial.times_done)
    assert airflow.restarts - before == Counter([trial.sender.component] * trial.exits)


@pytest.mark.applies(where=lambda airflow: airflow == NEW)
def test_the_event_of_a_failed_fan_out_is_lost_until_the_task_is_cleared(airflow):
    run = strike(airflow, TRIALS[0], "mended")
    run.mark_task("produce", "success")
    assert airflow.query(EVENTS, run=run.run_id) == []

    run.clear("produce")

    assert (run.ended(), len(run.journal())) == ("success", 2)
    assert len(airflow.query(EVENTS, run=run.run_id)) == 1


@pytest.mark.applies(where=lambda airflow: airflow == NEW)
def test_a_watchers_fan_out_ends_the_triggerer_and_its_event_is_lost(airflow):
    before = airflow.restarts.copy()
    airflow.set_knob("victim", ["triggerer", FANOUT])

    (airflow.home / "inbox").touch()

    airflow.wait(
        lambda: airflow.restarts - before == {"triggerer": 1}, "the exit", PATIENCE_SECONDS
    )
    assert airflow.trigger("napping", "after_the_watcher").ended(PATIENCE_SECONDS) == "success"
    assert airflow.query("SELECT id FROM dag_run WHERE dag_id = 'watching'") == []


def test_the_advice_calls_run_just_what_is_run_here():
    tried = {(each.release, each.operation, each.sender) for each in TRIALS}

    assert tried | {(NEW, op.ASSET_FANOUT, by.WATCHER)} == {
        (site.split()[0], operation, sender)
        for site, pairs in op.SEEN.items()
        for operation, sender in pairs
    }
