"""Runs that end incomplete, on a clock that the tests move, and what the watchdog says of them."""

import json
from datetime import timedelta

from tests.support.airflow_db import shaped, with_task, without_task
from tests.support.daemon import INCIDENT
from ti_watchdog.incident import Kind
from ti_watchdog.incomplete.examine import IncompleteAudit


def later(airflow, seconds=60):
    airflow.behind -= timedelta(seconds=seconds)


def begin(airflow, *chains, timeout=None, mapped=(), **fields):
    """A run of the DAG `etl` that began some hours ago, whose task `extract` has succeeded."""
    airflow.behind = timedelta(hours=9)
    fields = {"publish": {"retries": 2}, **fields}
    document = shaped(airflow, *(chains or ["extract publish"]), mapped=mapped, **fields)
    document["dag"]["dagrun_timeout"] = timeout
    airflow.publish("etl", document)
    run = airflow.start_run("etl")
    later(airflow)
    if ("extract", -1) in run.rows:
        run.succeed("extract")
    later(airflow)
    return run


def take_out(run, *tasks):
    """Airflow marks all their rows removed, whatever their state."""
    airflow, document = run.airflow, run.version.document
    later(airflow)
    for task in tasks:
        document = without_task(document, task)
    airflow.publish(run.dag_id, document)
    run.adopt_latest_version()
    for task, index in run.rows:
        if task in tasks:
            run.set(task, "removed", index)
    later(airflow)


def removed_while_retrying(airflow):
    run = begin(airflow)
    run.set("publish", "running")
    later(airflow)
    run.fail_a_try("publish")
    take_out(run, "publish")
    run.finish()
    return run


def moved_on_without_a_row(airflow, **columns):
    """As a clear with `run_on_latest_version` leaves an active run."""
    run = begin(airflow)
    run.clear("publish")
    run.version = airflow.publish("etl", with_task(run.version.document, "added"))
    airflow.tables.update(
        "dag_run", {"id": run.id}, created_dag_version_id=run.version.id, **columns
    )
    later(airflow)
    run.succeed()
    return run


def deadlocked(airflow):
    run = begin(airflow, "extract wait load report", mapped=["wait"])
    run.expand("wait", 4)
    run.succeed("wait")
    run.set("wait", "removed", 3)
    later(airflow, 1)
    run.give_up()
    return run


def unparse(airflow, is_stale=True, **columns):
    flags = {"is_stale": is_stale, "is_active": not is_stale, "last_parsed_time": airflow.now()}
    airflow.together(lambda: airflow.tables.update("dag", {"dag_id": "etl"}, **flags | columns))


def lose_its_version(run):
    run.airflow.sql("UPDATE task_instance SET dag_version_id = NULL")
    run.airflow.sql("UPDATE dag_run SET created_dag_version_id = NULL, bundle_version = 'a1b2'")


def look(watch):
    watch.poll("incomplete", "vanished", "incomplete")
    return watch.incidents(Kind.INCOMPLETE, "open")


def found(watch):
    """The open incidents, on which the daemon and `audit` must agree."""
    audit = IncompleteAudit()
    audited = list(audit.incidents(watch.database, watch.settings, since=None))
    assert audit.error is None
    stored = look(watch)
    assert {i.id: i.summary for i in stored} == {i.id: i.summary for i in audited}
    for incident in stored:
        INCIDENT.validate(incident.to_json())
        assert "SECRET" not in json.dumps(incident.to_json())
    return stored


def blamed(watch):
    return sorted((each.cause, each.task_id) for each in found(watch))
