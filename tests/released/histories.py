"""What happens in four Airflows while a release watches them, to fill its state directory.

Each history returns the SQL of what happens next, after the daemon has stopped.
"""

from datetime import timedelta

from tests.support.airflow_db import with_task, without_task
from tests.support.waits import MINUTE, add_triggerer, waited, waiting

DELETE_TRIGGER_OF = """
DELETE FROM "trigger" WHERE id IN (
    SELECT trigger_id FROM task_instance WHERE run_id = '{}' AND task_id = '{}')
"""
DELETE_ROW = "DELETE FROM task_instance WHERE run_id = '{}' AND task_id = '{}'"


def with_every_kind_of_incident(airflow, watchdog):
    airflow.behind = timedelta(days=3)
    airflow.log("cli_scheduler")
    _cleaned_run(airflow)
    airflow.behind = timedelta(0)
    airflow.add_job("SchedulerJob")
    triggerer = airflow.add_job("TriggererJob")
    active, stranded, mapped, back, deleted, twice, in_flight, quiet, late = (
        airflow.start_run(dag_id, run_id)
        for dag_id, run_id in (
            ("chain", "active"),
            ("limited", "stranded"),
            ("mapped", "silent"),
            ("chain", "back"),
            ("chain", "deleted"),
            ("chain", "lost_twice"),
            ("chain", "in_flight"),
            ("chain", "quiet"),
            ("chain", "late"),
        )
    )
    for run in (active, stranded, back, deleted, twice, in_flight, late):
        run.succeed("extract")
        run.defer("wait", triggerer_id=triggerer)
    quiet.succeed("extract")
    quiet.set("wait", "running")
    mapped.produce("make", 4)
    watchdog.start()

    mapped.expand("wait", 4)
    for index in range(4):
        mapped.defer("wait", index, triggerer_id=triggerer)
    watchdog.catch_up()
    for run in (active, stranded, back, deleted, twice):
        run.cascade("wait")
    mapped.cascade("wait", 1)
    mapped.cascade("wait", 3)
    watchdog.catch_up()  # SQLite is about to give a deleted trigger's id to a new one.
    cleared = _orphans(airflow, triggerer)
    _suspected_loss(airflow)
    watchdog.catch_up()

    airflow.together(lambda: _fire(mapped, 0, 2))
    mapped.succeed()
    mapped.finish()
    back.succeed("publish")
    watchdog.catch_up()
    for run in (back, twice):
        run.add_rows([("wait", -1)])
    deleted.delete()
    airflow.sql('DELETE FROM "trigger" WHERE id = :id', id=cleared)
    watchdog.catch_up()
    twice.cascade("wait")
    watchdog.catch_up()
    watchdog.acknowledge("--run", "stranded", "--note", "reloaded by hand")
    watchdog.acknowledge("--group", "stale_trigger_id")

    _work_in_every_state(airflow, watchdog)
    _unstartable_rows(airflow, triggerer)
    watchdog.lose_the_webhook()
    late.cascade("wait")
    watchdog.stop()
    watchdog.acknowledge("--group", "overdue_timeout")
    return [
        DELETE_TRIGGER_OF.format("in_flight", "wait"),
        DELETE_ROW.format("quiet", "publish"),
        "UPDATE task_instance SET state = 'failed' WHERE run_id = 'back_at_work'"
        " AND task_id = 'wait'",
        "UPDATE dag_run SET state = 'failed', end_date = updated_at WHERE run_id = 'active'",
        "DELETE FROM dag_run WHERE run_id = 'stranded'",
        "DELETE FROM \"trigger\" WHERE classpath = 'acme.triggers.Forgotten'",
        "UPDATE \"trigger\" SET triggerer_id = NULL WHERE classpath = 'acme.triggers.Rates'",
    ]


def with_a_delete_in_the_ui(airflow, watchdog):
    """Only the state ties such a delete to its row: without that, the row is suspected."""
    airflow.add_job("SchedulerJob")
    triggerer = airflow.add_job("TriggererJob")
    tidied, holed, in_flight = (
        airflow.start_run("chain", run_id) for run_id in ("tidied", "holed", "in_flight")
    )
    for run in (holed, in_flight):
        run.succeed("extract")
        run.defer("wait", triggerer_id=triggerer)
    watchdog.start()

    holed.cascade("wait")
    watchdog.catch_up()
    airflow.log("taskinstance.delete", **tidied.name)
    tidied.delete_row("publish")
    watchdog.stop()
    watchdog.acknowledge("--run", "holed")
    return [DELETE_TRIGGER_OF.format("in_flight", "wait")]


def with_a_loop(airflow, watchdog):
    """An iteration is part of a row's key, and so of its incident's id."""
    airflow.add_job("SchedulerJob")
    airflow.start_loop("looping", passes=2)
    watchdog.start()

    airflow.sql(DELETE_ROW.format("looping", "body.second") + " AND region_index = 1")
    watchdog.stop()
    watchdog.acknowledge("--run", "looping")
    return [DELETE_ROW.format("looping", "body.first") + " AND region_index = 2"]


def with_a_name_and_a_stall(airflow, watchdog):
    """Also a run that is too large to judge, and a message that the webhook never takes."""
    watchdog.settings = {"airflow.name": "prod-eu", "vanished.max_run_rows": 8}
    airflow.add_job("SchedulerJob")
    triggerer = add_triggerer(airflow)
    waited(airflow, MINUTE)
    waiting(airflow, triggerer)
    refused, taken, in_flight = (
        airflow.start_run("chain", run_id) for run_id in ("refused", "taken", "in_flight")
    )
    for run in (refused, taken, in_flight):
        run.succeed("extract")
        run.set("wait", "running")
    large = airflow.start_run("mapped", "large")
    large.produce("make", 12)
    large.expand("wait", 12)
    watchdog.start()

    large.cascade("wait", 5)
    watchdog.give_up_a_message(lambda: refused.cascade("wait"), lambda: taken.cascade("wait"))
    watchdog.stop()
    watchdog.acknowledge("--run", "taken")
    return [DELETE_ROW.format("in_flight", "wait")]


HISTORIES = {
    "2.11.2": with_a_delete_in_the_ui,
    "3.2.0": with_a_name_and_a_stall,
    "3.3.1": with_every_kind_of_incident,
    "3.4.1": with_a_loop,
}


def _cleaned_run(airflow):
    run = airflow.start_run("chain", "cleaned")
    run.succeed("extract")
    cut_off = airflow.now()
    run.succeed()
    run.finish()
    airflow.behind -= timedelta(hours=1)
    airflow.db_clean(cut_off, ["task_instance"])


def _fire(run, *indexes):
    for index in indexes:
        trigger = run.rows["wait", index].trigger_id
        run.set("wait", "success", index)
        run.tables.delete("trigger", id=trigger)


def _orphans(airflow, triggerer):
    """One of each cause. Returns a trigger whose deletion clears one more."""
    run = airflow.start_run("mapped", "orphans")
    run.produce("make", 7)
    run.expand("wait", 7)
    airflow.together(lambda: airflow.tables.insert("team", name="pricing"))
    run.defer("wait", 0, queue="gpu", team_name="pricing")
    run.defer("wait", 1, triggerer_id=airflow.add_job("TriggererJob", age=3 * 86_400))
    run.defer("wait", 2, airflow.now() - timedelta(hours=1), triggerer_id=triggerer)
    run.set("wait", "skipped", 3, trigger_id=airflow.add_trigger(triggerer_id=triggerer))
    run.set("wait", "deferred", 4)
    dangling = run.defer("wait", 5, triggerer_id=triggerer)
    run.defer("wait", 6, triggerer_id=triggerer, classpath="acme.triggers.Rates")
    airflow.add_trigger(classpath="acme.triggers.Forgotten")
    airflow.database.execute_unchecked([f'DELETE FROM "trigger" WHERE id = {dangling}'])
    return airflow.add_trigger()


def _unstartable_rows(airflow, triggerer):
    def pin_to_wrong_versions():
        lacking = airflow.publish("unstartable", without_task(airflow.sample("chain"), "wait"))
        airflow.publish("unstartable", airflow.sample("chain"))
        run = waiting(airflow, triggerer, 10 * MINUTE, ("extract", "wait"), "unstartable")
        for task, version in (("extract", None), ("wait", lacking.id)):
            run.tables.update(
                "task_instance", {"id": run.rows[task, -1].id}, dag_version_id=version
            )

    airflow.together(pin_to_wrong_versions)


def _work_in_every_state(airflow, watchdog):
    """Rows that come back, and one that had finished before it was deleted."""
    stories = ("at_work", "and_done", "too_late", "and_failed", "and_acknowledged")
    returning = [airflow.start_run("chain", f"back_{story}") for story in stories]
    at_work, done, too_late, *failing = returning
    finished = airflow.start_run("chain", "record_only")
    for run in (*returning, finished):
        run.succeed("extract")
    finished.succeed()
    watchdog.catch_up()
    for run in returning:
        run.cascade("wait")
    too_late.succeed("publish")
    finished.delete_row("wait")
    watchdog.catch_up()
    for run in returning:
        run.add_rows([("wait", -1)])
    watchdog.catch_up()
    at_work.set("wait", "running")
    done.succeed("wait", "publish")
    done.finish()
    too_late.succeed("wait")
    too_late.finish()
    for run in failing:
        run.set("wait", "failed")
        run.set("publish", "upstream_failed")
        run.finish("failed")
    watchdog.catch_up()
    watchdog.acknowledge("--run", "back_and_acknowledged")


def _suspected_loss(airflow):
    def leave_no_trace():
        run = airflow.start_run("timed", "suspected")
        edited = with_task(without_task(airflow.sample("timed"), "publish"), "added")
        airflow.publish("timed", edited)
        run.adopt_latest_version()
        run.delete_row("publish")

    airflow.together(leave_no_trace)
