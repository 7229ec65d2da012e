"""Airflow's deliberate deletes raise nothing, and what only resembles one explains nothing."""

from datetime import timedelta

import pytest

from tests.support.airflow_db import with_task, without_task

releases = pytest.mark.parametrize("release", ["2.11.2", "3.1.7", "3.3.1"])
TABLES = pytest.mark.parametrize("tables", [("task_instance", "log"), ("task_instance",)])


def explained(watch):
    return watch.counter("explained_removals_total")


def finished_chain(airflow, run_id=None, days_ago=3):
    """Its three tasks start an hour apart. Returns the run and when the first one started."""
    airflow.behind = timedelta(days=days_ago)
    run = airflow.start_run("chain", run_id)
    started = airflow.now()
    for task in ("extract", "wait", "publish"):
        run.succeed(task)
        airflow.behind -= timedelta(hours=1)
    run.finish()
    airflow.behind = timedelta(0)
    return run, started


def test_deleted_runs_and_dags_are_counted(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    airflow.start_run("rules")
    watch.poll()
    run.delete()
    airflow.delete_dag("rules")
    watch.poll("vanished", "vanished")

    assert (watch.incidents(), explained(watch)) == ([], {"run_deleted": 3, "dag_deleted": 8})


@pytest.mark.parametrize("flavor", ["mysql-8.0", "sqlite"])
def test_a_run_that_is_replaced_by_a_namesake_is_a_deleted_run(stage, flavor):
    airflow, watch = stage(flavor)
    run = airflow.start_run("mapped", "test")
    run.produce("make", 2)
    run.expand("wait", 2)
    run.defer("wait", 1)
    watch.poll()
    run.delete()
    airflow.start_run("mapped", "test")
    watch.poll()

    assert (watch.incidents(), explained(watch), watch.events) == ([], {"run_deleted": 4}, [])


def test_deleting_another_dags_run_of_the_same_name_explains_nothing(stage):
    airflow, watch = stage()
    victim, other = airflow.start_run("chain", "daily"), airflow.start_run("limited", "daily")
    watch.poll()
    other.delete()
    victim.delete_row("publish")
    watch.poll()

    assert [(each.dag_id, each.confidence) for each in watch.incidents()] == [
        ("chain", "confirmed")
    ]


def test_a_delete_request_that_failed_explains_nothing(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain", "kept")
    watch.poll()
    airflow.log("delete_dag_run", **run.name)
    run.delete_row("publish")
    watch.poll()

    assert watch.lost() == {("kept", "publish", -1): "confirmed"}


@releases
@TABLES
@pytest.mark.parametrize(("cut_off_hours", "rows"), [(0.5, 1), (1.5, 2), (5, 3)])
def test_db_clean_may_leave_a_run_partly_or_wholly_empty(
    stage, release, tables, cut_off_hours, rows
):
    airflow, watch = stage("sqlite", release)
    airflow.behind = timedelta(days=9)
    airflow.log("cli_scheduler")
    _, started = finished_chain(airflow)
    airflow.db_clean(started + timedelta(hours=cut_off_hours), tables)
    watch.poll("audit", "vanished")
    watch.restart()
    watch.poll("audit", "vanished")

    assert (watch.incidents(), explained(watch)) == ([], {"db_clean": rows})


@releases
@pytest.mark.parametrize("task", ["wait", "publish"])
def test_a_clean_up_explains_nothing_while_an_earlier_row_survives(stage, release, task):
    airflow, watch = stage("sqlite", release)
    run, _ = finished_chain(airflow, "holed")
    run.delete_row(task)
    airflow.db_clean(airflow.now() - timedelta(days=90))

    assert watch.audit()[0] == {("holed", task, -1): "confirmed"}


@releases
def test_a_clean_up_explains_nothing_while_an_earlier_run_keeps_its_rows(stage, release):
    airflow, watch = stage("sqlite", release)
    finished_chain(airflow, days_ago=4)
    run, _ = finished_chain(airflow, "emptied")
    airflow.sql("DELETE FROM task_instance WHERE run_id = :run_id", run_id=run.run_id)
    airflow.db_clean(airflow.now() - timedelta(days=90))

    assert list(watch.audit()[0].values()) == ["confirmed"] * 3


def test_a_clean_up_before_the_run_ended_explains_nothing(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain", "later")
    run.succeed()
    airflow.db_clean(airflow.now() - timedelta(days=90))
    run.delete_row("extract")
    run.finish()

    assert watch.audit()[0] == {("later", "extract", -1): "confirmed"}


def test_a_clean_up_does_not_hide_a_first_task_that_the_cascade_took(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain", "first")
    run.cascade("extract")
    run.finish("failed")
    airflow.db_clean(airflow.now() - timedelta(days=90))

    assert watch.audit()[0] == {("first", "extract", -1): "confirmed"}


@pytest.mark.parametrize(("is_marked", "expected"), [(True, []), (False, ["suspected"])])
def test_a_cleaned_row_that_ended_deferred_is_explained_if_it_was_marked(
    stage, is_marked, expected
):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    run.defer("extract")
    if is_marked:
        airflow.log("patch_task_instance", **run.name, task_id="extract")
    cut_off = airflow.now()
    run.succeed("wait", "publish")
    run.finish()
    airflow.db_clean(cut_off, ["task_instance"])

    assert list(watch.audit()[0].values()) == expected


def test_an_empty_run_is_a_loss_unless_it_is_older_than_the_log(stage):
    airflow, watch = stage()
    finished_chain(airflow, "old", days_ago=200)
    airflow.sql("DELETE FROM log")
    finished_chain(airflow, "young")
    airflow.sql("DELETE FROM task_instance")
    airflow.sql("UPDATE log SET id = id + 1000")

    lost, unjudged = watch.audit()
    assert lost == {("young", task, -1): "confirmed" for task in ("extract", "wait", "publish")}
    assert list(unjudged) == ["old"]


def test_a_stale_active_run_is_only_suspected_while_db_clean_is_at_work(stage):
    airflow, watch = stage()
    airflow.behind = timedelta(days=200)
    airflow.start_run("chain", "stale").succeed("extract")
    airflow.behind = timedelta(0)
    watch.poll()
    airflow.db_clean(airflow.now() - timedelta(days=90), ["task_instance"])
    watch.poll()
    assert watch.lost() == {("stale", "extract", -1): "suspected"}

    earlier = airflow.now() - timedelta(hours=1)
    airflow.sql("UPDATE log SET dttm = :at WHERE event = 'cli_cleanup_tables'", at=earlier)
    watch.poll()
    assert watch.lost() == {("stale", "extract", -1): "confirmed"}
    assert watch.counter("vanished_task_instances_total") == {"unknown": 1}


@pytest.mark.parametrize("release", ["2.7.3", "2.11.2"])
@pytest.mark.parametrize("event", ["taskinstance.delete", "action_muldelete"])
def test_a_delete_in_the_ui_of_airflow_2_stays_explained(stage, release, event):
    airflow, watch = stage(release=release)
    run = airflow.start_run("chain")
    watch.poll()
    airflow.log(event)
    run.delete_row("publish")
    watch.poll()
    run.succeed()
    run.finish()
    watch.poll("vanished", "audit", "vanished")

    assert (watch.incidents(), explained(watch)) == ([], {"ui_delete": 1})
    assert watch.audit()[0] == {(run.run_id, "publish", -1): "suspected"}


@pytest.mark.parametrize(
    "entries",
    [
        [("dagrun.delete", {}), ("action_muldelete", {})],
        [("taskinstance.delete", {"dag_id": "other"})],
    ],
)
def test_a_delete_of_something_else_in_the_ui_explains_nothing(stage, entries):
    airflow, watch = stage(release="2.11.2")
    run = airflow.start_run("chain", "victim")
    watch.poll()
    for event, columns in entries:
        airflow.log(event, **columns)
    run.delete_row("publish")
    watch.poll()

    assert watch.lost() == {("victim", "publish", -1): "confirmed"}


def test_the_sla_check_may_delete_rows_of_a_task_that_left_the_dag(stage):
    airflow, watch = stage(release="2.11.2")
    run = airflow.start_run("chain")
    watch.poll()
    airflow.publish("chain", without_task(airflow.sample("chain"), "publish"))
    run.delete_row("publish")
    watch.poll()

    assert (watch.incidents(), explained(watch)) == ([], {"task_removed": 1})


def test_deleting_a_subdag_takes_its_parents_rows(stage):
    airflow, watch = stage(release="2.11.2")
    run = airflow.start_run("chain")
    watch.poll()
    airflow.log("cli_dag_delete", dag_id="chain.wait")
    run.delete_row("wait")
    watch.poll()

    assert (watch.incidents(), explained(watch)) == ([], {"subdag_deleted": 1})


def test_a_superseded_row_needs_no_successor_but_a_successor_can_be_lost(stage):
    airflow, watch = stage(release="3.4.1")
    run = airflow.start_run("mapped", "forked")
    run.produce("make", 3)
    run.expand("wait", 3)
    run.succeed("wait")
    watch.poll()
    run.supersede("wait", 2)
    watch.poll("vanished", "audit", "vanished")
    assert (watch.incidents(), explained(watch)) == ([], {"superseded": 1})

    run.add_rows([("wait", 2)])
    watch.poll()
    run.cascade("wait", 2)
    watch.poll()
    assert watch.lost() == watch.audit()[0] == {("forked", "wait", 2): "confirmed"}


def test_a_task_that_is_no_longer_mapped_takes_index_0_as_its_row(stage):
    airflow, watch = stage(release="3.4.1")
    run = airflow.start_run("literal")
    run.expand("wait", 3)
    watch.poll()
    airflow.publish("literal", with_task(without_task(airflow.sample("literal"), "wait"), "wait"))
    run.adopt_latest_version()
    airflow.sql(
        "UPDATE task_instance SET region_index = -1, region_id = :zero WHERE region_index = 0",
        zero=bytes(16),
    )
    for index in (1, 2):
        run.set("wait", "removed", index)
    run.finish()
    watch.poll()

    assert (watch.incidents(), watch.audit()) == ([], ({}, {}))
