"""A run that is past a limit is named, and keeps no other from its verdict."""

import pytest

from tests.support import large
from tests.support.daemon import invoke
from tests.support.queries import queries
from tests.support.scene import commit, loss
from ti_watchdog.errors import ReadTimeoutError
from ti_watchdog.metadb import versions
from ti_watchdog.metadb.versions import TOO_MANY_VERSIONS
from ti_watchdog.vanished.read.rows import KEEPS_CHANGING, TOO_LARGE, TOO_MANY_ROWS

SMALL_LOSS = {("small", "wait", -1): "confirmed"}


def damaged_runs(airflow):
    run = large.mapped_run(airflow, 1100, "large")
    run.cascade("wait", 550)
    airflow.start_run("chain", "small").cascade("wait")
    return run


def named(watch):
    return [
        (each["run_id"], each["reason"]) for name, each in watch.events if name == "run_not_judged"
    ]


def test_a_run_with_too_many_rows_is_named_everywhere_until_it_goes(stage):
    airflow, watch = stage(vanished={"max_run_rows": 1000})
    run = damaged_runs(airflow)
    watch.poll("vanished", "audit", "vanished", "vanished")

    assert (watch.lost(), named(watch)) == (SMALL_LOSS, [("large", TOO_MANY_ROWS)])
    assert watch.readings["longest_verdict_wait_seconds"][()] > 0
    assert f"large</code> of <code>mapped</code> is not judged: {TOO_MANY_ROWS}" in watch.page()
    assert watch.audit() == (SMALL_LOSS, {"large": TOO_MANY_ROWS})
    commit(watch.store, [earlier := loss(1, "large", dag_id="mapped")])
    assert "may be stale. The run is not judged." in watch.page(f"/incidents/{earlier.id}")

    run.delete()
    watch.poll(*["vanished"] * 10)
    assert watch.readings["longest_verdict_wait_seconds"] == {(): 0}
    assert "is not judged" not in watch.page()


def test_a_restart_with_a_higher_limit_reports_what_the_run_lost_meanwhile(stage):
    airflow, watch = stage(vanished={"max_run_rows": 1000})
    damaged_runs(airflow)
    watch.poll("vanished", "vanished")
    assert watch.lost() == SMALL_LOSS

    raised = watch.settings.vanished.model_copy(update={"max_run_rows": 2000})
    watch.settings = watch.settings.model_copy(update={"vanished": raised})
    watch.restart()
    watch.poll()
    assert watch.lost() == SMALL_LOSS | {("large", "wait", 550): "confirmed"}
    assert watch.readings["longest_verdict_wait_seconds"] == {(): 0}


def test_an_audit_that_left_a_run_out_does_not_end_as_if_nothing_were_lost(airflow):
    large.mapped_run(airflow, 1100, "large")
    settings = {"vanished.max_run_rows": "1000"}
    result = invoke("audit", airflow.database.reader_url, settings=settings)

    assert result.exit_code == 2
    assert "large" in result.output
    assert "raise vanished.max_run_rows" in result.output


def test_a_run_with_too_many_different_versions_is_named(stage, monkeypatch):
    monkeypatch.setattr(versions, "MOST_TASKS_HELD", 50)
    airflow, watch = stage()
    airflow.publish("restless", large.layered(airflow, layers=3, width=10))
    large.spread_over_versions(airflow.start_run("restless", "large"), 20)
    airflow.start_run("chain", "small").cascade("wait")
    watch.poll()

    assert (watch.lost(), named(watch)) == (SMALL_LOSS, [("large", TOO_MANY_VERSIONS)])


def test_a_run_that_is_never_at_rest_is_named_and_judged_once_it_is(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain", "restless")
    run.cascade("wait")

    def start_again(sent, sql):
        airflow.tables.update("dag_run", {"id": run.id}, start_date=airflow.now())
        airflow.tables.commit()

    with queries(start_again):
        watch.poll()
    assert (watch.lost(), named(watch)) == ({}, [("restless", KEEPS_CHANGING)])
    watch.poll()
    assert watch.lost() == {("restless", "wait", -1): "confirmed"}


def test_a_server_on_which_every_run_times_out_is_blindness(stage):
    airflow, watch = stage()
    for _ in range(5):
        airflow.start_run("chain").cascade("wait")

    def time_out(sent, sql):
        if "task_instance ti" in sql and "dr.id" in sql:
            raise ReadTimeoutError("too slow")

    with queries(time_out), pytest.raises(ReadTimeoutError):
        watch.poll()
    watch.poll()
    assert len(watch.lost()) == 5
    assert {reason for _, reason in named(watch)} <= {TOO_LARGE}
