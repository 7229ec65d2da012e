"""Leads the watchdog through every situation in which it sends a statement, on one database."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

from tests.support.airflow_db import Airflow, operators, shaped, with_task
from tests.support.assets import Assets, asset
from tests.support.processes import wait_for
from tests.support.servers import Database, execute
from tests.support.waits import MINUTE, add_triggerer, waited, waiting
from tests.support.watch import Watch
from ti_watchdog.doctor.diagnosis import diagnose
from ti_watchdog.errors import EmptyDatabaseError, NotAirflowError
from ti_watchdog.metadb.database import SESSIONS
from ti_watchdog.metadb.source import LIMIT_SLACK_SECONDS
from ti_watchdog.metadb.versions import latest_version
from ti_watchdog.recovery.survey import Survey, Wanted
from ti_watchdog.triggers import queries
from ti_watchdog.vanished.read import rows
from ti_watchdog.vanished.read.cases import CaseReader

GRACE = dict.fromkeys(("stale_trigger_id", "overdue_timeout"), "0s")
SETTINGS = {
    # A slow machine must not cut a read short, which would change what is sent.
    "database": {"transaction_timeout": "60s", "socket_timeout": "60s"},
    "triggers": {"grace": GRACE},
    "deadlocks": {"storm_interval": "0s", "long_lock_wait": "0s"},
}
LOCK_A_RUN = "UPDATE dag_run SET run_type = 'scheduled' WHERE run_id = 'first'"


def tour(database: Database, state_dir: Path) -> None:
    airflow, watch = Airflow(database), Watch(database.reader_url, state_dir, **SETTINGS)
    try:
        _lost_rows(airflow, watch)
        _runs_without_a_structure(airflow, watch)
        _large_run(airflow, watch)
        _recovery(airflow, watch)
        _without_the_versions(watch)
        _incomplete_runs(airflow, watch)
        _orphans(airflow, watch)
        _deferrals_that_do_not_move(airflow, watch)
        if not airflow.is_2:
            Assets(airflow).declare("on_file", asset("inbox", "arrivals"))
            watch.poll("triggers")
        if database.server.dialect != "sqlite":
            watch.poll("deadlocks")
            _lock_wait(airflow, watch)
        diagnose(watch.database, watch.settings)
        if database.server.dialect == "mysql":
            _beside_the_guard(watch)
        _empty_database(airflow, watch)
    finally:
        airflow.tables.close()
        watch.close()


def tour_of_another_database(database: Database, state_dir: Path) -> None:
    execute(database.engine, ["CREATE TABLE other (id INTEGER)"])
    watch = Watch(database.reader_url, state_dir, **SETTINGS)
    with watch.database.snapshot(airflow_schema=False) as snapshot:
        time.sleep(2 * LIMIT_SLACK_SECONDS)  # A transaction that lasts has its limit tightened.
        snapshot.rows(SESSIONS[snapshot.dialect].columns_query)
    failure = watch.runners["vanished"].run()
    watch.close()
    assert isinstance(failure, NotAirflowError), failure


def _lost_rows(airflow: Airflow, watch: Watch) -> None:
    airflow.add_job("SchedulerJob")
    document = airflow.sample("mapped")
    if airflow.is_2:
        operators(document)["publish"]["subdag"] = {}
    airflow.publish("mapped", document)
    first, deleted, damaged = (airflow.start_run("mapped", name) for name in ("first", "b", "c"))
    damaged.produce("make", 2)
    damaged.emit("make", first)
    damaged.expand("wait", 2)
    damaged.set("wait", "running", 0)
    watch.poll()

    damaged.defer("wait", 1)
    skipped, late = airflow.start_run("chain"), airflow.start_run("chain")
    skipped.delete()
    late.succeed()
    late.finish()
    watch.poll()

    deleted.delete()
    damaged.cascade("wait", 1)
    damaged.delete_row("publish")
    damaged.delete_row("wait", 0)
    damaged.add_rows([("wait", 0)])
    first.succeed("make")
    late.set("publish", "failed")
    late.clear("wait")
    late.succeed("wait")
    late.finish()
    late.delete_row("extract")
    airflow.db_clean(airflow.now() - timedelta(days=90))
    watch.poll("vanished", "audit")


def _runs_without_a_structure(airflow: Airflow, watch: Watch) -> None:
    run = airflow.start_run("limited", created_dag_version_id=None, triggered_by=None)
    run.delete_row("wait")
    if airflow.is_2:
        airflow.publish("limited", with_task(airflow.sample("limited"), "added"))
        airflow.start_subdag_run("chain.wait")
    else:
        airflow.sql("UPDATE task_instance SET dag_version_id = NULL WHERE dag_id = 'limited'")
    watch.poll()


def _large_run(airflow: Airflow, watch: Watch) -> None:
    airflow.start_run("chain").delete_row("wait")
    with mock.patch.object(rows, "ROWS_PER_PIECE", 1):
        watch.poll()
    watch.poll()  # A run with an incident that has not changed


def _recovery(airflow: Airflow, watch: Watch) -> None:
    fields = {
        "post": {"depends_on_past": True},
        "fixed": {"trigger_dag_id": "chain", "trigger_run_id": "child"},
        "unnamed": {"trigger_dag_id": "chain"},
    }
    airflow.publish("ledger", shaped(airflow, "read post", "read fixed", "unnamed", **fields))
    run = airflow.start_run("ledger", run_type="manual" if airflow.is_2 else "backfill")
    run.succeed("read", "unnamed")
    run.mark("fixed", "skipped")
    run.cascade("post")
    run.finish()
    airflow.start_run("ledger")
    wanted = Wanted(ids=(), since=None, dag_glob="ledger", run_id=None)
    Survey(watch.database, CaseReader(watch.settings), None, (), (), wanted).run()


def _without_the_versions(watch: Watch) -> None:
    """As if the account might not read them."""
    with watch.database.reading() as source:
        if source.schema.has_versions:
            columns = {k: v for k, v in source.schema.columns.items() if k != "dag_version"}
            source.schema = replace(source.schema, columns=columns)
            latest_version(source, "chain")


def _incomplete_runs(airflow: Airflow, watch: Watch) -> None:
    watch.poll("incomplete")
    run = airflow.start_run("chain")
    run.set("wait", "running")
    run.set("wait", "removed")
    run.finish()
    watch.poll("incomplete", "incomplete")


def _orphans(airflow: Airflow, watch: Watch) -> None:
    run = airflow.start_run("chain")
    run.defer("extract", timeout=airflow.now() - timedelta(hours=1))
    run.set("wait", "success", trigger_id=airflow.add_trigger())
    watch.poll("triggers", "triggers")


def _deferrals_that_do_not_move(airflow: Airflow, watch: Watch) -> None:
    triggerer = add_triggerer(airflow)
    waited(airflow, MINUTE)
    waiting(airflow, triggerer)
    airflow.sql("UPDATE task_instance SET operator = 'TimeDeltaSensor' WHERE task_id = 'publish'")
    if not airflow.is_2:
        waiting(airflow, triggerer, tasks=["wait"], dag_id="limited")
        airflow.sql("UPDATE task_instance SET dag_version_id = NULL WHERE dag_id = 'limited'")
        run = airflow.start_run("chain")
        run.add_rows([("unknown", -1)])
        run.defer("unknown", triggerer_id=triggerer)
        failed = add_triggerer(airflow)
        airflow.heartbeat(failed, age=3600)
        airflow.sql("UPDATE job SET state = 'failed' WHERE id = :job", job=failed)
    watch.poll("triggers", "triggers")


def _beside_the_guard(watch: Watch) -> None:
    queries.are_all_left(watch.database, queries.unused_triggers(watch.database))


def _empty_database(airflow: Airflow, watch: Watch) -> None:
    airflow.database.reset()
    assert isinstance(watch.runners["vanished"].run(), EmptyDatabaseError)
    airflow.versions.clear()
    airflow.start_run("chain")
    watch.poll()


def _lock_wait(airflow: Airflow, watch: Watch) -> None:
    def has_seen_it() -> bool:
        watch.poll("deadlocks")
        return any(event == "lock_wait" for event, _ in watch.events)

    with ThreadPoolExecutor(1) as threads:
        airflow.tables.execute(LOCK_A_RUN)
        try:
            waiter = threads.submit(execute, airflow.database.engine, [LOCK_A_RUN])
            wait_for(has_seen_it, "the lock wait to be logged", 30)
        finally:
            airflow.tables.commit()
        waiter.result()
