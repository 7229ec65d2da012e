"""Each cause names its task or its blocker, and ordinary operations that look alike raise none."""

from datetime import timedelta

import pytest

from tests.incomplete.scenes import (
    begin,
    blamed,
    deadlocked,
    found,
    later,
    look,
    lose_its_version,
    moved_on_without_a_row,
    removed_while_retrying,
    take_out,
    unparse,
)
from tests.support.airflow_db import with_task
from tests.support.airflow_release import RELEASES
from tests.support.marks import at_full_size

SERVERS = ("mysql-8.0", "postgresql")
on_every_site = pytest.mark.parametrize(
    ("flavor", "release"),
    [
        *(("sqlite", release) for release in RELEASES),
        *((flavor, "3.3.1") for flavor in SERVERS),
        *(at_full_size(flavor, r) for flavor in SERVERS for r in ("2.7.3", "2.11.2", "3.4.1")),
    ],
)
# One for each way in which Airflow logs, marks and keeps tries.
on_each_kind = pytest.mark.parametrize("release", ["2.7.3", "2.11.2", "3.1.7", "3.3.1", "3.4.1"])
REMOVED, NEVER_RAN = "task_removed_unfinished", "task_never_ran"
DEADLOCK, NEVER_CREATED = "failed_without_failed_task", "task_never_created"


@on_every_site
def test_a_task_that_was_removed_while_it_waited_to_retry(stage, flavor, release):
    airflow, watch = stage(flavor, release)
    removed_while_retrying(airflow)

    (incident,) = found(watch)

    assert incident.id.startswith("r-")
    assert (incident.cause, incident.task_id, incident.map_index) == (REMOVED, "publish", -1)
    assert incident.summary == (
        "Run run_1 of etl succeeded although task publish was marked removed "
        "while it was waiting for a retry."
    )


@on_each_kind
def test_of_the_tasks_that_leave_a_dag_only_those_that_had_begun_and_not_finished(stage, release):
    airflow, watch = stage("sqlite", release)
    names = [
        "at_work",
        "deferred",
        "done",
        "done_again",
        "marked",
        "passed_over",
        "queued",
        "waiting",
    ]
    retries = {name: {"retries": 2} for name in names}
    run = begin(airflow, *(f"extract {name}" for name in names), **retries)
    for name in ("at_work", "done", "done_again", "marked"):
        run.set(name, "running")
    run.fail_a_try("done_again")
    later(airflow)
    run.succeed("done", "done_again")
    run.defer("deferred")
    run.set("passed_over", "skipped")
    run.set("queued", "queued")
    airflow.log(
        "success" if airflow.is_2 else "patch_task_instance",
        **run.name,
        task_id="marked",
        execution_date=run.logical_date,
    )
    run.mark("marked", "success")
    take_out(run, *names)
    run.finish()

    (incident,) = found(watch)

    assert [task["task_id"] for task in incident.evidence["tasks"]] == ["at_work", "deferred"]
    assert incident.task_id is None
    assert (
        "tasks at_work, deferred were marked removed before they had finished" in incident.summary
    )


@on_each_kind
def test_a_run_that_had_failed_and_is_run_again_without_the_failed_task(stage, release):
    airflow, watch = stage("sqlite", release)
    run = begin(airflow)
    run.set("publish", "running")
    later(airflow)
    run.set("publish", "failed")
    run.finish("failed")
    later(airflow)
    run.clear("publish")
    take_out(run, "publish")
    run.finish()

    assert blamed(watch) == []


@on_each_kind
@pytest.mark.parametrize("is_cleared", [True, False])
def test_an_index_at_work_is_reported_if_an_edit_removes_it_and_not_if_a_clear_does(
    stage, release, is_cleared
):
    airflow, watch = stage("sqlite", release)
    run = begin(airflow, "extract wait", mapped=["wait"])
    run.expand("wait", 3)
    run.defer("wait", 2)
    later(airflow)
    if is_cleared:
        run.clear("wait", 2)
    run.expand("wait", 2)
    run.succeed("wait")
    run.finish()

    assert [(i.task_id, i.map_index) for i in found(watch)] == [("wait", 2)] * (not is_cleared)


@on_every_site
def test_a_green_run_with_rows_that_never_ran(stage, flavor, release):
    airflow, watch = stage(flavor, release)
    run = begin(airflow, "extract wait", "extract skipped", mapped=["wait"])
    run.expand("wait", 3)
    run.set("wait", "success", 0)
    run.set("wait", "scheduled", 2)
    run.set("skipped", "skipped")
    run.finish()

    (incident,) = found(watch)

    assert (incident.cause, incident.task_id, incident.map_index) == (NEVER_RAN, "wait", None)
    assert incident.summary.endswith("succeeded although task wait never ran and was not skipped.")
    assert incident.evidence["tasks"][0]["rows"] == 2


@on_each_kind
def test_a_task_that_is_cleared_without_its_run_is_given_a_minute_for_that(stage, release):
    airflow, watch = stage("sqlite", release)
    run = begin(airflow)
    run.succeed()
    run.finish()
    airflow.behind = timedelta(0)
    run.clear("publish", requeue=False)
    assert blamed(watch) == []

    airflow.sql(
        "UPDATE task_instance SET updated_at = :at", at=airflow.now() - timedelta(minutes=2)
    )

    (incident,) = found(watch)
    assert incident.summary.endswith(
        "is green although task publish was left waiting to run again."
    )


def test_the_row_that_airflow_2_adds_to_an_old_run_when_a_task_is_marked(stage):
    airflow, watch = stage("sqlite", "2.11.2")
    run = begin(airflow)
    run.succeed()
    run.finish()
    later(airflow)
    airflow.publish("etl", with_task(run.version.document, "added"))
    run.add_rows([("added", -1)])

    assert blamed(watch) == []


@pytest.mark.parametrize(
    ("event", "names_the_run"), [("dagrun.edit", False), ("ui.update_dag_run_state", True)]
)
def test_a_run_whose_state_alone_was_set_by_hand(stage, event, names_the_run):
    airflow, watch = stage("sqlite", "2.11.2")
    run = begin(airflow)
    airflow.log(event, **run.name if names_the_run else {})
    run.finish()

    assert blamed(watch) == []


def test_neither_a_note_nor_a_mark_of_another_run_hides_one(stage):
    airflow, watch = stage()
    run = begin(airflow)
    airflow.log("patch_dag_run", dag_id="etl", run_id="another")
    run.finish()
    later(airflow)
    airflow.log("patch_dag_run", **run.name)

    assert blamed(watch) == [(NEVER_RAN, "publish")]


@pytest.mark.parametrize(
    ("release", "columns"),
    [
        ("2.11.2", {"run_type": "backfill"}),
        ("2.11.2", {"dag_hash": None, "queued_at": None}),
        ("3.3.1", {"triggered_by": "TEST"}),
    ],
)
def test_a_run_that_a_command_ran_with_only_some_of_its_tasks(stage, release, columns):
    airflow, watch = stage("sqlite", release)
    active, ended = begin(airflow), airflow.start_run("etl", **columns)
    airflow.together(lambda: airflow.tables.update("dag_run", {"id": active.id}, **columns))
    ended.finish()
    unparse(airflow)

    assert blamed(watch) == []


@pytest.mark.parametrize(
    ("flavor", "release"),
    [("sqlite", "3.1.7"), ("sqlite", "3.4.1"), *((f, "3.3.1") for f in SERVERS)],
)
@pytest.mark.parametrize("bundle_version", [None, "a1b2"])
def test_a_task_of_the_runs_version_that_never_got_a_row(stage, flavor, release, bundle_version):
    airflow, watch = stage(flavor, release)
    moved_on_without_a_row(airflow, bundle_version=bundle_version).finish()

    (incident,) = found(watch)

    assert (incident.cause, incident.task_id) == (NEVER_CREATED, "added")
    assert watch.audit() == ({}, {})


def test_also_when_only_the_history_of_tries_names_the_earlier_version(stage):
    airflow, watch = stage()
    run = moved_on_without_a_row(airflow)
    airflow.sql("UPDATE task_instance SET dag_version_id = :id", id=run.version.id)
    run.finish()

    assert blamed(watch) == [(NEVER_CREATED, "added")]


def test_a_pinned_run_does_not_need_the_tasks_of_a_version_that_only_a_row_names(stage):
    airflow, watch = stage()
    run = moved_on_without_a_row(airflow, bundle_version="a1b2")
    airflow.sql(
        "UPDATE task_instance SET dag_version_id = :id WHERE task_id = 'publish'", id=run.version.id
    )
    airflow.sql(
        "UPDATE dag_run SET created_dag_version_id ="
        " (SELECT id FROM dag_version WHERE version_number = 1)"
    )
    run.finish()

    assert blamed(watch) == []


@pytest.mark.parametrize("release", ["3.1.7", "3.3.1"])
def test_an_added_task_whose_row_was_lost_is_a_loss_and_nothing_else(stage, release):
    airflow, watch = stage("sqlite", release)
    run = moved_on_without_a_row(airflow)
    run.add_rows([("added", -1)])
    run.defer("added")
    look(watch)
    run.cascade("added")
    run.finish()

    assert look(watch) == []
    assert watch.lost() == {("run_1", "added", -1): "confirmed"}
    if release == "3.3.1":  # On 3.1 only the daemon's memory knows of the row.
        assert blamed(watch) == []


@pytest.mark.parametrize(("hours", "expected"), [(1, []), (-24, [(NEVER_CREATED, "added")])])
def test_db_clean_accounts_for_an_added_task_unless_an_older_row_survives(stage, hours, expected):
    airflow, watch = stage()
    run = moved_on_without_a_row(airflow)
    cut_off = airflow.now() + timedelta(hours=hours)
    later(airflow, 7200)
    run.clear("publish")
    run.succeed()
    run.finish()
    later(airflow)

    airflow.db_clean(cut_off, ("task_instance", "log"))

    assert blamed(watch) == expected


@on_every_site
def test_a_run_that_failed_because_a_task_waited_for_a_removed_index(stage, flavor, release):
    airflow, watch = stage(flavor, release)
    deadlocked(airflow)

    (incident,) = found(watch)

    assert (incident.cause, incident.task_id) == (DEADLOCK, "load")
    assert incident.summary == (
        "Run run_1 of etl failed with no failed task, because task load could never start: "
        "it waited for wait[3], which was marked removed."
    )
    assert incident.evidence["obstruction"]["upstream_states"] == {"removed": 1, "success": 3}


@on_each_kind
def test_a_run_that_failed_because_a_task_waited_for_one_outside_its_dates(stage, release):
    airflow, watch = stage("sqlite", release)
    run = begin(airflow, "extract load", "rates load", "extract alone", rates={"end_date": 1.7e9})
    run.delete_row("rates")
    later(airflow, 1)
    run.give_up()

    (incident,) = found(watch)

    assert [task["task_id"] for task in incident.evidence["tasks"]] == ["load", "alone"]
    assert "load waited for rates, which got no row, as the run is outside" in incident.summary


@on_each_kind
@pytest.mark.parametrize("state", ["skipped", "success"])
def test_a_task_that_cannot_expand_after_a_skip_but_not_after_a_mark(stage, release, state):
    airflow, watch = stage("sqlite", release)
    airflow.behind = timedelta(hours=1)
    run = airflow.start_run("mapped")
    run.mark("make", state)
    run.set("wait", "upstream_failed")
    run.set("publish", "upstream_failed")
    run.give_up()

    summary = (
        "Run run_1 of mapped failed with no failed task, because task wait could never start: "
        "it waited for make, which was skipped, and so gave no result to expand over."
    )
    assert [each.summary for each in found(watch)] == [summary] * (state == "skipped")


@pytest.mark.parametrize("is_run_again", [False, True])
def test_a_failed_task_and_one_that_is_cleared_without_its_children(stage, is_run_again):
    airflow, watch = stage()
    run = begin(airflow, "extract wait publish")
    run.set("wait", "failed")
    run.set("publish", "upstream_failed")
    run.give_up()
    if is_run_again:
        later(airflow)
        run.clear("wait")
        run.succeed("wait")
        run.give_up()

    assert blamed(watch) == []


@pytest.mark.parametrize("lost", [("extract", -1), ("wait", 1)])
def test_a_run_that_failed_for_a_lost_row_is_a_loss_and_nothing_else(stage, lost):
    airflow, watch = stage()
    run = begin(airflow, "extract wait load", mapped=["wait"])
    run.expand("wait", 3)
    run.succeed("wait")
    run.delete_row(*lost)
    run.give_up()

    assert blamed(watch) == []
    assert list(watch.audit()[0]) == [("run_1", *lost)]


@on_each_kind
@pytest.mark.parametrize("state", [None, "queued", "running"])
@pytest.mark.parametrize("how", ["time_out", "time_out_since_lifted", "failed", "success"])
def test_a_run_that_times_out_or_is_marked(stage, release, state, how):
    airflow, watch = stage("sqlite", release)
    run = begin(airflow, "extract wait publish report", timeout=100 if "time" in how else None)
    run.succeed("wait")
    if state:
        run.set("publish", state)
    later(airflow, 0.6)
    run.time_out() if "time" in how else run.mark_run(how)
    if "lifted" in how:
        airflow.publish(
            "etl",
            run.version.document | {"dag": {**run.version.document["dag"], "dagrun_timeout": None}},
        )

    assert blamed(watch) == []


@pytest.mark.parametrize("why", ["paused", "waits_for_its_past"])
def test_a_run_at_a_standstill_that_is_marked_failed_without_a_trace(stage, why):
    airflow, watch = stage("sqlite", "2.7.3")
    run = begin(airflow, publish={"depends_on_past": why != "paused"})
    run.give_up()
    if why == "paused":
        airflow.sql("UPDATE dag_run SET end_date = :at", at=airflow.now() + timedelta(seconds=20))

    assert blamed(watch) == []


@on_each_kind
def test_a_failed_task_that_is_cleared_without_its_run_or_taken_by_db_clean(stage, release):
    airflow, watch = stage("sqlite", release)
    cleaned, cleared = begin(airflow, "extract load", "alone"), airflow.start_run("etl")
    cleaned.set("alone", "failed")
    cleaned.give_up()
    later(airflow)
    airflow.db_clean(airflow.now(), ("task_instance", "log"))
    cleared.succeed("extract", "alone")
    cleared.set("load", "failed")
    cleared.give_up()
    later(airflow)
    cleared.clear("load", requeue=False)

    assert blamed(watch) == []


@on_every_site
def test_the_active_runs_of_a_dag_that_is_no_longer_parsed(stage, flavor, release):
    airflow, watch = stage(flavor, release)
    begin(airflow)
    airflow.start_run("etl", state="queued", dag_hash=None)  # Airflow 2 drops it with the DAG.
    airflow.start_run("etl").mark_run("failed")
    airflow.start_run("chain")
    unparse(airflow, has_import_errors=True)

    assert sorted(each.summary for each in found(watch)) == [
        f"Run run_{number} of etl could never {verb}, because its DAG was no longer parsed: "
        "its file had an import error."
        for number, verb in ((1, "end"), (2, "start"))
    ]


@pytest.mark.parametrize("why", ["paused", "parsed_lately", "scheduled_lately"])
def test_a_dag_that_is_paused_or_only_just_gone(stage, why):
    airflow, watch = stage()
    begin(airflow)
    lately = airflow.now() + airflow.behind - timedelta(minutes=9)
    columns = {"paused": {"is_paused": True}, "parsed_lately": {"last_parsed_time": lately}}
    unparse(airflow, **columns.get(why, {}))
    if why == "scheduled_lately":
        airflow.sql("UPDATE dag_run SET last_scheduling_decision = :at", at=lately)

    assert blamed(watch) == []


@pytest.mark.parametrize(
    ("flavor", "release", "setting", "is_reported"),
    [
        *((flavor, "3.3.1", None, True) for flavor in SERVERS),
        ("sqlite", "3.1.7", None, True),
        ("sqlite", "3.3.1", "3.3.2", False),
        ("sqlite", "3.4.1", None, False),
    ],
)
def test_a_pinned_run_whose_version_is_gone(stage, flavor, release, setting, is_reported):
    airflow, watch = stage(flavor, release, airflow={"release": setting})
    airflow.behind = timedelta(hours=9)
    lose_its_version(airflow.start_run("chain", state="queued", start_date=None))

    summary = (
        "Run run_1 of chain could never start, because it was pinned to a DAG version that is gone."
    )
    assert [each.summary for each in found(watch)] == [summary] * is_reported


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, []), ("3.3.1", [("dag_version_gone", None)])]
)
def test_where_it_may_be_3_3_2_a_run_that_waits_for_its_turn_proves_nothing(
    stage, setting, expected
):
    airflow, watch = stage(airflow={"release": setting})
    airflow.behind = timedelta(hours=9)
    lose_its_version(airflow.start_run("chain", state="queued"))
    airflow.start_run("chain")
    airflow.sql("UPDATE dag SET max_active_runs = 1")

    assert blamed(watch) == expected
