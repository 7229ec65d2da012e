"""When an incomplete run is noticed, how its incident ends, and what a poll costs."""

import csv
import io
import json
from datetime import timedelta

import pytest

from tests.incomplete.scenes import (
    begin,
    deadlocked,
    later,
    look,
    lose_its_version,
    moved_on_without_a_row,
    removed_while_retrying,
    unparse,
)
from tests.support.daemon import invoke
from tests.support.history import History
from tests.support.large import make_statistics_stale, rows_read_by
from tests.support.queries import queries
from ti_watchdog.errors import ReadTimeoutError, UnpermittedError
from ti_watchdog.incident import Kind
from ti_watchdog.incomplete import queries as sql
from ti_watchdog.incomplete.evidence import Cause


def never_ran(airflow):
    run = begin(airflow)
    run.finish()
    return run


def never_created(airflow):
    run = moved_on_without_a_row(airflow)
    run.finish()
    return run


def version_gone(airflow):
    lose_its_version(run := begin(airflow))
    return run


def dag_gone(airflow):
    run = begin(airflow)
    unparse(airflow)
    return run


SCENES = dict(
    zip(
        Cause,
        (removed_while_retrying, never_ran, never_created, deadlocked, version_gone, dag_gone),
        strict=True,
    )
)


def ends(watch):
    look(watch)
    return [(each.status, each.resolution) for each in watch.incidents(Kind.INCOMPLETE)]


@pytest.mark.parametrize("cause", SCENES)
def test_each_cause_has_a_page_with_a_step_that_was_run_and_ends_with_its_run(stage, cause):
    airflow, watch = stage("sqlite")
    airflow.start_run("chain")
    run = SCENES[cause](airflow)

    (incident,) = look(watch)

    assert incident.cause == cause
    page = watch.page(f"/incidents/{incident.id}")
    assert "This step has been run on Airflow" in page
    assert "#airflowrunincomplete" in page
    watch.poll("audit", "vanished")
    assert "1 run is incomplete" in watch.page()
    anonymized = watch.cli("export", "--anonymize", "--format", "json")
    assert not [
        name for name in ("etl", "publish", "added", '"load', "wait[") if name in anonymized
    ]
    run.delete()
    watch.restart()
    assert ends(watch) == [("resolved", "run_deleted")]
    assert "has been run" not in watch.page(f"/incidents/{incident.id}")


@pytest.mark.parametrize("release", ["2.7.3", "3.3.1"])
@pytest.mark.parametrize("seen", ["active", "never", "before_a_clear"])
def test_it_is_found_without_an_audit_however_briefly_it_was_active(stage, release, seen):
    airflow, watch = stage("sqlite", release, vanished={"audit_window": "0s"})
    airflow.start_run("chain")
    look(watch)
    run = begin(airflow)
    if seen == "before_a_clear":
        run.succeed()
        run.finish()
    if seen != "never":
        assert look(watch) == []
    if seen == "before_a_clear":
        run.clear("publish")
    run.finish()

    assert [each.task_id for each in look(watch)] == ["publish"]


def test_a_start_looks_back_over_the_window_and_a_restart_only_over_the_gap(stage):
    airflow, watch = stage()
    airflow.behind = timedelta(days=8)
    airflow.start_run("chain", "too_old").finish()
    recent = never_ran(airflow)
    assert [each.run_id for each in look(watch)] == [recent.run_id]

    airflow.behind = timedelta(0)
    airflow.start_run("chain", "while_down").finish()
    airflow.sql("UPDATE dag_run SET end_date = updated_at")
    watch.restart()

    assert [each.run_id for each in look(watch)] == [recent.run_id, "while_down"]


def test_a_longer_window_is_looked_at_after_a_restart(stage):
    airflow, watch = stage(vanished={"audit_window": "1h"})
    never_ran(airflow)
    assert look(watch) == []

    longer = watch.settings.vanished.model_copy(update={"audit_window": timedelta(days=1)})
    watch.settings = watch.settings.model_copy(update={"vanished": longer})
    watch.restart()

    assert len(look(watch)) == 1


def test_it_ends_when_the_run_is_cleared_and_opens_again_if_that_did_not_help(stage):
    airflow, watch = stage()
    run = removed_while_retrying(airflow)
    (first,) = look(watch)

    run.clear("extract")
    assert ends(watch) == [("resolved", "mended")]
    run.succeed("extract")
    run.finish()

    assert [(each.id, each.occurrence) for each in look(watch)] == [(first.id, 2)]


def test_it_ends_when_its_row_is_mended_without_a_trace_in_the_log(stage):
    airflow, watch = stage()
    run = never_ran(airflow)
    look(watch)

    run.mark("publish", "success")

    assert ends(watch) == [("resolved", "mended")]


def test_it_outlasts_the_evidence_that_airflow_2_overwrites(stage):
    airflow, watch = stage("sqlite", "2.11.2")
    run = deadlocked(airflow)
    look(watch)

    airflow.publish("etl", airflow.sample("chain"))
    airflow.log("api.post_clear_task_instances", **run.name)  # A dry run.
    assert ends(watch) == [("open", None)]
    watch.restart()
    assert ends(watch) == [("open", None)]


def test_a_run_without_its_dag_is_not_mended_by_a_pause_but_by_the_dag(stage):
    airflow, watch = stage()
    dag_gone(airflow)
    look(watch)

    unparse(airflow, is_paused=True)
    assert ends(watch) == [("open", None)]
    unparse(airflow, is_stale=False)
    assert ends(watch) == [("resolved", "mended")]


def test_a_run_that_is_cleared_while_it_is_read_is_not_taken_for_a_green_one(stage):
    airflow, watch = stage()
    run = removed_while_retrying(airflow)
    watch.poll("incomplete")

    def clear_it(sent, statement):
        if "GROUP BY 1, 2, 9" in statement and run.state == "success":
            run.clear("extract")

    with queries(clear_it):
        watch.poll("incomplete")

    assert run.state == "running"
    assert ends(watch) == []


def test_no_run_is_forgotten_when_a_read_fails(stage):
    airflow, watch = stage(vanished={"audit_window": "0s"})
    run = begin(airflow)
    look(watch)
    run.finish()

    def fail(sent, statement):
        if "task_instance" in statement:
            raise UnpermittedError("no")

    for _ in range(2):
        with queries(fail), pytest.raises(UnpermittedError):
            watch.poll("incomplete")
        watch.poll("incomplete")

    assert len(watch.incidents(Kind.INCOMPLETE)) == 1


def test_a_run_that_is_too_large_to_read_is_named_and_holds_up_no_other(stage, monkeypatch):
    airflow, watch = stage("sqlite")
    large, small = never_ran(airflow), airflow.start_run("etl")
    small.finish()
    read = sql.read_tallies

    def too_slow(source, run):
        if run.id == large.id:
            raise ReadTimeoutError("a read took too long")
        return read(source, run)

    monkeypatch.setattr(sql, "read_tallies", too_slow)

    assert [each.run_id for each in look(watch)] == [small.run_id]
    fields = {**large.name, "error": "a read took too long"}
    assert [(e, {k: f[k] for k in fields}) for e, f in watch.events] == [
        ("run_not_examined", fields)
    ]
    said = invoke("audit", airflow.database.reader_url).stdout
    assert f"too large to be looked at for undone work:\n  etl  {large.run_id}" in said


def test_audit_lists_it_in_every_format_and_exits_with_0(stage):
    airflow, _ = stage("sqlite")
    removed_while_retrying(airflow)

    def audit(*arguments):
        result = invoke("audit", airflow.database.reader_url, *arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    table = audit()
    assert "task_removed_unfinished     Run run_1 of etl succeeded although task publish" in table
    assert table.endswith("0 lost rows, 0 orphans, 1 incomplete run.\n")
    assert [each["kind"] for each in json.loads(audit("--format=json"))] == ["incomplete_run"]
    assert [row["task_id"] for row in csv.DictReader(io.StringIO(audit("--format=csv")))] == [
        "publish"
    ]
    assert "This step has been run on Airflow" in audit("--format=html")
    assert "incomplete" not in audit("--dag=other") + audit("--since=1h")


def test_the_daemon_counts_it_by_cause_until_it_is_acknowledged(airflow, start):
    daemon = start(airflow)
    daemon.expect("incomplete_runs", 0)
    daemon.settle("incomplete")

    removed_while_retrying(airflow)

    daemon.expect("incomplete_runs", 1, cause="task_removed_unfinished")
    assert daemon.metric("damaged_runs") == 0
    (stored,) = daemon.stored()
    daemon.kill()
    daemon = start(airflow, {"incidents.acknowledged": f"{stored['id']}:confirmed"})
    daemon.expect("incomplete_runs", 0)


@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql"])
def test_a_poll_reads_a_tenth_of_what_the_check_for_lost_rows_does(airflow_on, watch_of, flavor):
    airflow = airflow_on(flavor, options=[])
    history = History(airflow)
    history.add_runs(10_000, "success", days_old=3)
    history.add_runs(10_000, "running")
    make_statistics_stale(airflow) if flavor == "mysql-8.0" else history.analyse()
    watch = watch_of(airflow.database.reader_url)
    watch.poll("vanished", "incomplete", "incomplete")
    costs = {"vanished": 0, "incomplete": 0}

    for _ in range(4):
        history.step()
        for check in costs:
            costs[check] += rows_read_by(airflow, watch, lambda check=check: watch.poll(check))

    assert watch.incidents(Kind.INCOMPLETE) == []
    assert costs["incomplete"] < costs["vanished"] / 10


def test_most_polls_rest_but_not_while_a_run_waits_or_after_a_failure(stage):
    airflow, watch = stage("sqlite", poll={"interval": "5s"})
    run = begin(airflow)
    watch.poll("incomplete", "incomplete")
    run.finish()

    def fail(sent, statement):
        if "task_instance" in statement:
            raise UnpermittedError("no")

    with queries(fail):
        failures = [bool(watch.runners["incomplete"].run()) for _ in range(7)]

    assert failures == [False] * 5 + [True] * 2
    assert len(look(watch)) == 1


def test_many_open_incidents_take_turns(stage):
    airflow, watch = stage("sqlite")
    runs = [never_ran(airflow), *(airflow.start_run("etl") for _ in range(119))]
    airflow.together(lambda: [run.finish() for run in runs])
    later(airflow)
    assert len(look(watch)) == 120

    with queries() as sent:
        watch.poll("incomplete")
    airflow.sql("UPDATE task_instance SET state = 'success'")
    watch.poll("incomplete")

    assert len([each for each in sent if "task_instance" in each]) == 1
    assert 0 < len(watch.incidents(Kind.INCOMPLETE, "open")) < 120
    watch.poll(*["incomplete"] * 3)
    assert watch.incidents(Kind.INCOMPLETE, "open") == []
