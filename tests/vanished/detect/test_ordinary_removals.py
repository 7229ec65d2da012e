"""Airflow's deliberate deletes raise nothing, and what only resembles one explains nothing."""

from datetime import timedelta

import pytest

from tests.support.airflow_db import with_task, without_task


def explained(watch):
    return watch.counter("explained_removals_total")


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


def test_a_delete_from_before_a_placeholder_was_seen_does_not_excuse_its_index(stage):
    airflow, watch = stage("sqlite", "2.11.2")
    airflow.behind = timedelta(hours=1)
    run = airflow.start_run("mapped")
    airflow.log("action_muldelete")
    airflow.behind = timedelta(0)
    run.produce("make", 1)
    watch.poll()
    run.delete_row("wait")
    watch.poll()

    assert watch.lost() == {(run.run_id, "wait", 0): "confirmed"}


REMOVALS = {
    "unnamed": lambda airflow, run: airflow.log("action_muldelete"),
    "named": lambda airflow, run: airflow.log("taskinstance.delete", **run.name, task_id="wait"),
    "subdag": lambda airflow, run: airflow.log("cli_dag_delete", dag_id="chain.wait"),
    "sla": lambda airflow, _: airflow.publish(
        "chain", without_task(airflow.sample("chain"), "wait")
    ),
}


@pytest.mark.parametrize("release", ["2.7.3", "2.11.2"])
@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("seen_as", [None, "queued", "running"])
def test_no_removal_of_airflow_2_excuses_a_row_in_flight(stage, release, removal, seen_as):
    """One that no poll saw in flight has started since, and only its events show that."""
    airflow, watch = stage("sqlite", release)
    run = airflow.start_run("chain", "victim")
    run.set("wait", seen_as)
    watch.poll()
    REMOVALS[removal](airflow, run)
    (run.delete_row if seen_as == "queued" else run.cascade)("wait")
    watch.poll()
    assert watch.lost() == {("victim", "wait", -1): "suspected"}

    run.finish("failed")
    watch.restart()
    watch.poll("vanished", "audit", "vanished")
    assert (watch.lost(), explained(watch)) == ({("victim", "wait", -1): "suspected"}, {})


def test_a_row_that_ended_after_it_was_seen_in_flight_may_be_deleted_in_the_ui(stage):
    airflow, watch = stage(release="2.11.2")
    run = airflow.start_run("chain")
    run.set("extract", "running")
    watch.poll()
    run.set("extract", "failed")
    airflow.log("action_muldelete")
    run.delete_row("extract")
    watch.poll()

    assert (watch.incidents(), explained(watch)) == ([], {"ui_delete": 1})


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
