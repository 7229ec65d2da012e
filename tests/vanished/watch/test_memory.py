"""Rows that go while the daemon watches."""

from datetime import timedelta

import pytest

from tests.support.airflow_db import with_task
from ti_watchdog.checks import INCIDENTS_PER_BATCH
from ti_watchdog.metadb import mysql
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.read.rows import TOO_LARGE
from ti_watchdog.vanished.watch.run import SHELVES


def test_a_lost_row_is_reported_with_its_whole_snapshot(stage):
    airflow, watch = stage()
    scheduler = airflow.add_job("SchedulerJob")
    airflow.add_job("TriggererJob", age=300)
    run = airflow.start_run("chain", "nightly")
    run.succeed("extract")
    trigger = run.defer("wait")
    watch.poll()
    before_the_loss = airflow.now()
    run.cascade("wait")
    watch.poll()

    incident = watch.only().to_json()
    evidence = incident.pop("evidence")
    assert incident | {"id": None, "group": None, "updated_at": None} == {
        "schema_version": 1,
        "damage": "lost_work",
        "deployment": None,
        "id": None,
        "kind": "vanished_task_instance",
        "status": "open",
        "confidence": "confirmed",
        "detected_at": incident["opened_at"],
        "summary": "Task wait vanished from run nightly of chain, and the run is still active.",
        "dag_id": "chain",
        "run_id": "nightly",
        "task_id": "wait",
        "map_index": -1,
        "cause": "trigger_cascade",
        "outcome": "run_active",
        "group": None,
        "resolution": None,
        "occurrence": 1,
        "opened_at": incident["opened_at"],
        "updated_at": None,
        "resolved_at": None,
        "acknowledgement": None,
    }
    assert evidence["witnesses"] == ["memory", "structure", "residue"]
    assert evidence["last_seen"]["state"] == "deferred"
    assert run.logical_date < as_utc(evidence["last_seen"]["at"]) < before_the_loss
    assert evidence["trigger"] == {"id": trigger, "gone": True}
    assert evidence["task_counts"] == {
        "before": {"deferred": 1, "not_in_flight": 2},
        "before_total": 3,
        "after": {"none": 1, "success": 1},
        "after_total": 2,
    }
    assert [each["event"] for each in evidence["log_events"]] == ["running", "deferred"]
    assert [(job["id"], job["component"]) for job in evidence["jobs"]] == [(scheduler, "scheduler")]
    assert (evidence["run"]["id"], evidence["run"]["state"]) == (run.id, "running")
    assert watch.counter("vanished_task_instances_total") == {"trigger_cascade": 1}


@pytest.mark.parametrize("release", ["2.11.2", "3.3.1", "3.4.1"])
def test_a_loss_is_found_while_the_count_stays_level(stage, release):
    airflow, watch = stage(release=release)
    run = airflow.start_run("mapped", "level")
    run.produce("make", 2)
    watch.poll()
    run.expand("wait", 2)
    run.delete_row("publish")
    watch.poll()

    assert watch.lost() == {("level", "publish", -1): "confirmed"}
    assert watch.only().cause == "unknown"


def test_a_loss_is_found_when_it_undoes_an_expansion_and_no_id_changes(stage):
    airflow, watch = stage()
    run = airflow.start_run("mapped", "level")
    run.produce("make", 2)
    watch.poll()
    run.expand("wait", 2)
    run.set("wait", "running", 0)
    run.cascade("wait", 1)
    watch.poll()

    assert watch.lost() == {("level", "wait", 1): "confirmed"}


def test_a_row_that_was_never_seen_deferred_is_put_down_to_the_cascade(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    run.set("extract", "running")
    watch.poll()
    run.cascade("extract")
    watch.poll()

    incident = watch.only()
    assert incident.cause == "trigger_cascade"
    assert incident.evidence["last_seen"]["state"] == "running"
    assert incident.evidence["trigger"] is None


def test_a_deferred_row_deleted_by_hand_is_no_cascade_while_its_trigger_lives(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    trigger = run.defer("extract")
    watch.poll()
    run.delete_row("extract")
    watch.poll()

    assert watch.only().cause == "unknown"
    assert watch.only().evidence["trigger"] == {"id": trigger, "gone": False}


def test_a_clean_up_that_takes_a_trigger_is_named_as_the_cause(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    run.defer("extract")
    watch.poll()
    airflow.db_clean(airflow.now(), tables=["trigger"])
    watch.poll()

    assert (watch.only().cause, watch.only().confidence) == ("db_clean_cascade", "confirmed")


def test_a_clean_up_that_left_an_older_trigger_is_not_the_cause(stage):
    airflow, watch = stage()
    airflow.add_trigger()
    run = airflow.start_run("chain")
    run.defer("extract")
    watch.poll()
    airflow.db_clean(airflow.now() - timedelta(days=90))
    run.cascade("extract")
    watch.poll()

    assert watch.only().cause == "trigger_cascade"


@pytest.mark.parametrize("release", ["2.7.3", "3.1.7", "3.3.1"])
def test_a_run_that_starts_and_ends_between_two_polls_is_checked(stage, release):
    airflow, watch = stage(release=release)
    watch.poll()
    run = airflow.start_run("chain", "brief")
    run.succeed("extract", "wait")
    run.cascade("publish")
    run.finish()
    watch.poll()

    assert watch.lost() == {("brief", "publish", -1): "confirmed"}
    assert watch.only().outcome == "silent_success"


def test_a_run_that_commits_after_one_with_a_higher_id_is_checked(stage):
    airflow, watch = stage(release="3.1.7")
    first = airflow.start_run("chain")
    watch.poll()
    airflow.start_run("chain", id=first.id + 2)
    watch.poll()
    late = airflow.start_run("chain", "late", id=first.id + 1)
    late.delete_row("publish")
    late.finish()
    watch.poll()

    assert watch.lost() == {("late", "publish", -1): "confirmed"}


@pytest.mark.parametrize("release", ["2.7.3", "3.3.1"])
def test_an_old_run_that_is_cleared_and_ends_between_two_polls_is_checked(stage, release):
    airflow, watch = stage(release=release)
    airflow.behind = timedelta(days=30)
    run = airflow.start_run("chain", "old")
    run.succeed()
    run.finish()
    airflow.behind = timedelta(0)
    watch.poll()
    run.clear("publish")
    run.cascade("publish")
    run.finish()
    watch.poll()

    assert watch.lost() == {("old", "publish", -1): "confirmed"}


def test_an_ended_run_is_let_go(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    watch.poll()
    assert (watch.readings["watched_runs"], watch.readings["watched_task_instances"]) == (
        {(): 1},
        {(): 3},
    )
    run.succeed()
    run.finish()
    watch.poll()

    assert watch.readings["watched_runs"] == {(): 0}
    kept = [key for key, _ in watch.store.saved_under("vanished", "")]
    assert kept == ["bookmarks", f"ended/{run.id % SHELVES}/{run.id}", "landmark"]


def test_a_restart_repeats_nothing_and_finds_what_went_meanwhile(stage):
    airflow, watch = stage()
    first, second = airflow.start_run("chain", "first"), airflow.start_run("chain", "second")
    first.cascade("extract")
    second.defer("extract")
    watch.poll()
    reported = watch.only()
    second.cascade("extract")
    second.finish("failed")
    watch.restart()
    watch.poll("audit", "vanished", "vanished")

    assert watch.incidents()[0] == reported
    assert watch.incidents()[1].evidence["last_seen"]["state"] == "deferred"
    assert watch.counter("vanished_task_instances_total") == {"trigger_cascade": 2}


@pytest.mark.slow
def test_copies_agree_on_the_id_and_a_reused_run_id_gets_another(stage):
    airflow, watch = stage()
    _, late_copy = stage()
    run = airflow.start_run("chain", "reused")
    watch.poll()
    run.cascade("extract")
    watch.poll()
    late_copy.poll()
    assert late_copy.only().id == watch.only().id

    run.delete()
    airflow.start_run("chain", "reused").cascade("extract")
    watch.poll()
    old, new = watch.incidents()
    assert (old.status, old.resolution, new.status) == ("resolved", "run_deleted", "open")


@pytest.mark.parametrize("release", ["3.0.6", "3.3.1", "3.4.1"])
def test_an_index_that_is_lost_and_made_anew_between_polls_is_recorded(stage, release):
    airflow, watch = stage(release=release)
    run = airflow.start_run("mapped", "healed")
    run.produce("make", 2)
    run.expand("wait", 2)
    run.defer("wait", 1)
    watch.poll()
    run.cascade("wait", 1)
    run.add_rows([("wait", 1)])
    run.set("wait", "running", 1)
    watch.poll("vanished", "vanished")

    assert watch.lost("resolved") == {("healed", "wait", 1): "confirmed"}
    assert (watch.only().outcome, watch.only().cause) == ("recreated", "trigger_cascade")
    assert watch.counter("vanished_task_instances_total") == {"trigger_cascade": 1}


@pytest.mark.parametrize("release", ["3.1.7", "3.3.1"])
def test_the_only_index_of_an_expansion_is_named_although_it_kept_its_id(stage, release):
    airflow, watch = stage(release=release)
    run = airflow.start_run("mapped", "single")
    watch.poll()
    run.produce("make", 1)
    run.expand("wait", 1)
    watch.poll()
    run.cascade("wait", 0)
    watch.poll()

    assert watch.lost() == {("single", "wait", 0): "confirmed"}


def test_a_lost_placeholder_stays_one_incident_when_its_length_becomes_known(stage):
    airflow, watch = stage()
    run = airflow.start_run("mapped", "early")
    watch.poll()
    run.delete_row("wait")
    watch.poll()
    run.produce("make", 3)
    run.finish()
    watch.poll("vanished", "audit", "vanished")

    assert watch.lost() == {("early", "wait", -1): "confirmed"}


def test_a_task_that_only_memory_knows_is_still_a_loss(stage):
    airflow, watch = stage(release="2.11.2")
    run = airflow.start_run("chain", "changed")
    airflow.publish("chain", with_task(airflow.sample("chain"), "added"))
    watch.poll()
    run.delete_row("publish")
    watch.poll()

    assert watch.lost() == {("changed", "publish", -1): "confirmed"}
    assert watch.only().evidence["witnesses"] == ["memory"]


@pytest.mark.parametrize("batches_stored", [1, 2])
def test_a_crash_amid_a_mass_loss_loses_and_doubles_nothing(stage, monkeypatch, batches_stored):
    airflow, watch = stage()
    run = airflow.start_run("mapped")
    run.produce("make", 600)
    run.expand("wait", 600)
    watch.poll()
    airflow.sql("DELETE FROM task_instance WHERE map_index > 0")
    commit = watch.store.commit

    def crash_midway(check, findings):
        if len(watch.incidents()) >= batches_stored * INCIDENTS_PER_BATCH:
            raise SystemExit
        commit(check, findings)

    with monkeypatch.context() as patch:
        patch.setattr(watch.store, "commit", crash_midway)
        with pytest.raises(SystemExit):
            watch.poll()
    assert 0 < len(watch.incidents()) < 599
    watch.restart()
    watch.poll()

    assert sorted(each.map_index for each in watch.incidents(status="open")) == [*range(1, 600)]
    assert watch.counter("vanished_task_instances_total") == {"unknown": 599}


@pytest.mark.slow
def test_a_read_that_is_cut_short_accuses_nobody_and_hides_no_other_run(stage, monkeypatch):
    airflow, watch = stage()
    large, small = airflow.start_run("mapped", "large"), airflow.start_run("chain", "small")
    large.expand("wait", 200)
    watch.poll()
    large.delete_row("wait", 199)
    small.delete_row("publish")
    with monkeypatch.context() as patch:
        patch.setattr(mysql, "NEEDED", (*mysql.NEEDED, "group_concat_max_len = 1000"))
        watch.database.close()
        watch.poll()
        named = {"dag_id": "mapped", "run_id": "large", "reason": TOO_LARGE}
        assert watch.events == [("run_not_judged", named)]
        assert watch.lost() == {("small", "publish", -1): "confirmed"}
        assert list(watch.audit()[1]) == ["large"]
    watch.database.close()
    watch.poll()

    assert watch.lost().keys() == {("small", "publish", -1), ("large", "wait", 199)}


def test_a_retry_in_the_same_poll_does_not_hide_a_loss(stage):
    airflow, watch = stage()
    run = airflow.start_run("rules", "busy")
    run.set("setup", "running")
    watch.poll()
    run.retry("setup")
    watch.poll()
    run.set("setup", "running")
    watch.poll()
    run.retry("setup")
    run.delete_row("past")
    watch.poll()

    assert watch.lost(status=None) == {("busy", "past", -1): "confirmed"}


def test_the_last_trigger_is_known_after_a_task_defers_again_between_polls(stage):
    airflow, watch = stage()
    run = airflow.start_run("chain")
    run.defer("extract")
    watch.poll()
    second = run.defer("extract")
    watch.poll()
    run.cascade("extract")
    watch.poll()

    assert watch.only().evidence["trigger"] == {"id": second, "gone": True}
