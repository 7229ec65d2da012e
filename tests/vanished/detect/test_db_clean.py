"""What `airflow db clean` explains, what it only may, and what it cannot."""

from datetime import timedelta

import pytest

from tests.support.airflow_db import shaped
from ti_watchdog.timestamps import as_utc, iso

releases = pytest.mark.parametrize("release", ["2.11.2", "3.1.7", "3.3.1"])
TABLES = pytest.mark.parametrize("tables", [("task_instance", "log"), ("task_instance",)])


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

    assert (watch.incidents(), watch.counter("explained_removals_total")) == (
        [],
        {"db_clean": rows},
    )


@releases
@pytest.mark.parametrize("task", ["wait", "publish"])
def test_a_clean_up_explains_nothing_while_an_earlier_row_survives(stage, release, task):
    airflow, watch = stage("sqlite", release)
    run, _ = finished_chain(airflow, "holed")
    run.delete_row(task)
    airflow.db_clean(airflow.now() - timedelta(days=90))
    airflow.time_passes_since_the_clean_up()

    assert watch.audit()[0] == {("holed", task, -1): "confirmed"}


@releases
def test_a_clean_up_explains_nothing_while_an_earlier_run_keeps_its_rows(stage, release):
    airflow, watch = stage("sqlite", release)
    finished_chain(airflow, days_ago=4)
    run, _ = finished_chain(airflow, "emptied")
    airflow.sql("DELETE FROM task_instance WHERE run_id = :run_id", run_id=run.run_id)
    airflow.db_clean(airflow.now() - timedelta(days=90))
    airflow.time_passes_since_the_clean_up()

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

    airflow.time_passes_since_the_clean_up()
    watch.poll()
    assert watch.lost() == {("stale", "extract", -1): "confirmed"}
    assert watch.counter("vanished_task_instances_total") == {"unknown": 1}


def first_batch(airflow, days_ago=3):
    """It has taken a row from the middle of a run, and left the older ones."""
    run, _ = finished_chain(airflow, "half", days_ago)
    airflow.log("cli_cleanup_tables")
    run.delete_row("wait")
    return run


def verdicts(watch):
    """The daemon's, once it has audited, and the command's."""
    watch.restart()
    watch.poll("audit", "vanished")
    return [list(found.values()) for found in (watch.lost(), watch.audit()[0])]


@pytest.mark.parametrize(
    ("release", "confidence"),
    [
        ("3.0.6", "confirmed"),
        ("3.1.7", "suspected"),
        ("3.3.1", "suspected"),
        ("3.4.1", "suspected"),
    ],
)
def test_between_two_batches_an_older_row_proves_nothing(stage, release, confidence):
    """Airflow 3.0 has no batches."""
    airflow, watch = stage("sqlite", release)
    run = first_batch(airflow)
    assert verdicts(watch) == [[confidence]] * 2

    run.delete()
    assert verdicts(watch) == [[], []]


def test_a_run_that_is_cleared_between_two_batches_pages_no_one(stage):
    airflow, watch = stage()
    finished_chain(airflow, days_ago=4)
    first_batch(airflow).clear("publish")

    assert verdicts(watch) == [["suspected"]] * 2


def test_a_hole_that_outlasts_the_clean_up_is_confirmed(stage):
    airflow, watch = stage()
    first_batch(airflow)
    assert verdicts(watch) == [["suspected"]] * 2
    airflow.time_passes_since_the_clean_up(timedelta(minutes=31))

    assert verdicts(watch) == [["confirmed"]] * 2


@pytest.mark.parametrize(("hours", "confidence"), [(5, "suspected"), (7, "confirmed")])
def test_the_clean_up_of_a_long_history_may_take_hours(stage, hours, confidence):
    airflow, watch = stage()
    first_batch(airflow, days_ago=100)
    airflow.time_passes_since_the_clean_up(timedelta(hours=hours))

    assert list(watch.audit()[0].values()) == [confidence]


@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql", "sqlite"])
def test_a_fresh_archive_shows_that_the_batches_go_on(airflow_on, watch_of, flavor):
    airflow = airflow_on(flavor)
    watch = watch_of(airflow.database.reader_url)
    first_batch(airflow)
    airflow.time_passes_since_the_clean_up()

    def after_archiving(table, minutes_ago, batch):
        at = airflow.now() - timedelta(minutes=minutes_ago)
        airflow.sql(f"CREATE TABLE _airflow_deleted__{table}__{at:%Y%m%d%H%M%S}{batch} (id INT)")
        return list(watch.audit()[0].values())

    assert after_archiving("task_instance", 41, "__b1") == ["confirmed"]
    assert after_archiving("log", 0, "") == ["confirmed"]
    assert after_archiving("task_instance", 29, "__b2") == ["suspected"]


@pytest.mark.parametrize("is_logging_again", [False, True])
def test_batches_that_have_taken_the_whole_log_confirm_nothing(stage, is_logging_again):
    airflow, watch = stage()
    first_batch(airflow)
    airflow.sql("DELETE FROM log")
    if is_logging_again:
        airflow.log("cli_dag_list", id=1000)

    assert verdicts(watch) == [["suspected"]] * 2


@pytest.mark.parametrize("release", ["3.1.7", "3.3.1"])
def test_a_clean_up_at_work_delays_no_page_for_a_row_that_it_cannot_have_taken(stage, release):
    airflow, watch = stage("sqlite", release)
    airflow.behind = timedelta(days=2)
    ended, old = airflow.start_run("chain", "ended"), airflow.start_run("chain", "old")
    ended.succeed("extract")
    ended.cascade("wait")
    ended.finish("failed")
    old.defer("extract")
    airflow.behind = timedelta(0)
    young = airflow.start_run("chain", "young")
    young.succeed("extract")
    watch.poll()
    airflow.log("cli_cleanup_tables")
    old.cascade("extract")
    young.delete_row("wait")
    watch.poll("audit", "vanished")

    assert list(watch.lost().values()) == ["confirmed"] * 3


def test_batches_delay_no_page_for_a_row_that_goes_as_its_run_ends(airflow_on, watch_of):
    airflow = airflow_on()
    watch = watch_of(airflow.database.reader_url)
    run = airflow.start_run("chain")
    run.succeed("extract", "wait")
    watch.poll()
    airflow.sql(f"CREATE TABLE _airflow_deleted__log__{airflow.now():%Y%m%d%H%M%S}__b9 (id INT)")
    run.cascade("publish")
    run.finish()
    watch.poll()

    assert list(watch.lost().values()) == ["confirmed"]


def test_a_clean_up_does_not_explain_a_row_that_was_last_seen_in_flight(stage):
    airflow, watch = stage(release="3.1.7")
    run = airflow.start_run("chain")
    run.set("extract", "running")
    watch.poll()
    run.cascade("extract")
    run.succeed()
    run.finish()
    airflow.db_clean(airflow.now() - timedelta(days=90))
    watch.poll()

    assert list(watch.lost().values()) == ["suspected"]


def older_run_of_another_dag(airflow):
    airflow.behind = timedelta(days=5)
    run = airflow.start_run("limited")
    run.succeed()
    run.finish()


def empty(run):
    for key in list(run.rows):
        run.delete_row(*key)


@pytest.mark.parametrize(
    ("release", "confidence"),
    [("2.11.2", "confirmed"), ("3.1.7", "confirmed"), ("3.3.1", "suspected")],
)
def test_a_clean_up_that_left_older_rows_of_another_dag_did_not_take_these(
    stage, release, confidence
):
    """From 3.2 it can be limited to some DAGs, and nothing readable says whether it was."""
    airflow, watch = stage("sqlite", release)
    older_run_of_another_dag(airflow)
    empty(finished_chain(airflow)[0])
    airflow.db_clean(airflow.now() - timedelta(days=90))
    airflow.time_passes_since_the_clean_up()

    assert list(watch.audit()[0].values()) == [confidence] * 3


def test_a_clean_up_of_one_dag_leaves_older_rows_of_the_others(stage):
    airflow, watch = stage()
    older_run_of_another_dag(airflow)
    finished_chain(airflow)
    airflow.db_clean(airflow.now(), ("task_instance", "log"), dag_id="chain")

    assert airflow.sql("SELECT DISTINCT dag_id FROM task_instance") == [("limited",)]
    assert watch.audit() == ({}, {})


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_later_clean_up_leaves_the_loss_of_a_runs_only_row_confirmed(stage, has_ended):
    airflow, watch = stage()
    older_run_of_another_dag(airflow)
    airflow.behind = timedelta(days=2)
    airflow.publish("single", shaped(airflow, "only"))
    run = airflow.start_run("single")
    run.cascade("only")
    if has_ended:
        run.finish()
    airflow.behind = timedelta(0)
    before = watch.audit()
    airflow.db_clean(airflow.now() - timedelta(days=90))
    airflow.time_passes_since_the_clean_up()

    assert watch.audit() == before == ({(run.run_id, "only", -1): "confirmed"}, {})


@pytest.mark.parametrize("release", ["2.7.3", "2.11.2", "3.1.7", "3.3.1"])
def test_a_run_that_is_cleared_after_a_clean_up_pages_only_for_later_losses(stage, release):
    airflow, watch = stage("sqlite", release)
    run, started = finished_chain(airflow, "again")
    airflow.behind = timedelta(hours=1)
    airflow.db_clean(started + timedelta(minutes=30), ("task_instance", "log"))
    airflow.behind = timedelta(0)
    run.clear("publish")
    watch.poll("audit", "vanished")
    assert watch.lost() == {("again", "extract", -1): "suspected"}

    run.delete_row("publish")
    watch.poll()
    assert watch.lost()["again", "publish", -1] == "confirmed"


@pytest.mark.parametrize("release", ["3.1.7", "3.3.1"])
def test_a_clean_up_cannot_have_taken_the_index_of_a_placeholder_seen_since(stage, release):
    airflow, watch = stage("sqlite", release)
    run = airflow.start_run("mapped")
    run.produce("make", 1)
    run.finish("failed")
    airflow.db_clean(airflow.now() - timedelta(days=1), ["task_instance"])
    run.clear("publish")
    watch.poll()
    run.delete_row("wait")
    watch.poll()

    assert watch.lost() == {(run.run_id, "wait", 0): "confirmed"}


def test_a_row_that_is_cleaned_and_made_anew_between_two_polls_is_only_suspected(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    run.succeed("extract")
    cut_off = airflow.now()
    run.succeed()
    watch.poll()
    run.finish()
    airflow.db_clean(cut_off, ["task_instance"])
    run.clear("wait")
    run.add_rows([("extract", -1)])
    watch.poll()

    assert (watch.only().task_id, watch.only().confidence) == ("extract", "suspected")


@releases
def test_a_child_that_was_skipped_before_its_parent_is_cleaned_before_it(stage, release):
    airflow, watch = stage("sqlite", release)
    airflow.publish("joined", shaped(airflow, "branch join", "slow join"))
    run = airflow.start_run("joined")
    run.mark("branch", "skipped")
    run.mark("join", "skipped")
    cut_off = airflow.now()
    run.succeed("slow")
    run.finish()
    airflow.db_clean(cut_off, ["task_instance"])

    assert "confirmed" not in watch.audit()[0].values()


def trigger_taken_by_a_clean_up(airflow, watch):
    run = airflow.start_run("chain")
    run.defer("extract")
    watch.poll()
    airflow.db_clean(airflow.now(), tables=["trigger"])
    watch.poll()
    assert watch.only().cause == "db_clean_cascade"
    return run


def test_audit_names_a_clean_up_as_a_possible_cause_while_nothing_dates_the_loss(stage):
    airflow, watch = stage()
    trigger_taken_by_a_clean_up(airflow, watch)

    [found] = watch.audited()
    [(began,)] = airflow.sql("SELECT dttm FROM log WHERE event = 'cli_cleanup_tables'")
    assert (found.cause, found.evidence["possible_db_clean"]) == (
        "trigger_cascade",
        iso(as_utc(began)),
    )
    assert "perhaps through db clean" in found.summary


def test_audit_gives_the_daemons_cause_if_the_run_ended_soon_after_the_clean_up(stage):
    airflow, watch = stage()
    trigger_taken_by_a_clean_up(airflow, watch).finish("failed")

    [found] = watch.audited()
    assert found.cause == "db_clean_cascade"
    assert "possible_db_clean" not in found.evidence


def test_a_clean_up_that_left_an_older_trigger_is_no_possible_cause(stage):
    airflow, watch = stage()
    airflow.behind = timedelta(hours=1)
    airflow.add_trigger()
    airflow.behind = timedelta(0)
    airflow.start_run("chain").cascade("extract")
    airflow.db_clean(airflow.now() - timedelta(days=90))

    [found] = watch.audited()
    assert found.cause == "trigger_cascade"
    assert "possible_db_clean" not in found.evidence
