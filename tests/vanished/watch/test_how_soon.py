"""How long a loss may wait with the default interval, at which runs take turns. A poll is 5 s."""

from datetime import timedelta
from unittest import mock

import pytest

from tests.support.airflow_db import with_task
from tests.support.queries import queries
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.read import in_flight
from ti_watchdog.vanished.watch import choose

HALF_A_MINUTE, FIVE_MINUTES = 6, 60
# More than there are turns in half a minute, so that a loss comes just after each run's turn.
RUNS = 7


@pytest.fixture
def stage(stage):
    return lambda *site, **settings: stage(*site, poll={"interval": "5s"}, **settings)


@pytest.fixture
def clock(monkeypatch):
    """`clock.ahead` is added to the server's time."""
    clock, read = mock.Mock(ahead=timedelta(0)), Source.read_clock

    def read_clock(source, *arguments, **options):
        revision = read(source, *arguments, **options)
        source.now += clock.ahead
        return revision

    monkeypatch.setattr(Source, "read_clock", read_clock)
    return clock


def poll(watch, times, restarts=False):
    for _ in range(times):
        if restarts:
            watch.restart()
        watch.poll()


def about_to_expand(airflow):
    runs = [airflow.start_run("mapped") for _ in range(RUNS)]
    for run in runs:
        run.produce("make", 2)
    return runs


def ended_runs(airflow, count=RUNS):
    runs = [airflow.start_run("chain") for _ in range(count)]
    for run in runs:
        run.succeed()
        run.finish()
    return runs


def lost(runs, task, index=-1):
    return {(run.run_id, task, index): "confirmed" for run in runs}


@pytest.mark.parametrize("release", ["2.11.2", "3.1.7", "3.4.1"])
def test_an_idle_row_that_lowers_the_count_is_found_at_the_next_poll(stage, release):
    airflow, watch = stage("sqlite", release)
    runs = about_to_expand(airflow)
    poll(watch, 2)
    for run in runs:
        run.delete_row("publish")
    watch.poll()

    assert watch.lost() == lost(runs, "publish")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("release", ["2.11.2", "3.1.7", "3.4.1"])
def test_a_row_in_flight_is_found_at_the_next_poll_though_another_hides_it(
    stage, release, restarts
):
    airflow, watch = stage("sqlite", release)
    runs = about_to_expand(airflow)
    for run in runs:
        run.defer("publish")
    poll(watch, 2)
    for run in runs:
        run.expand("wait", 2)
        run.cascade("publish")
    poll(watch, 1, restarts)

    assert watch.lost() == lost(runs, "publish")


@pytest.mark.parametrize("release", ["2.7.3", "2.11.2", "3.3.1"])
def test_so_is_one_that_only_the_log_has_seen_in_flight(stage, release):
    airflow, watch = stage("sqlite", release)
    runs = about_to_expand(airflow)
    poll(watch, 2)
    for run in runs:
        run.expand("wait", 2)
        run.cascade("publish")
    watch.poll()

    assert watch.lost() == lost(runs, "publish")


def test_so_is_one_of_more_scheduled_rows_than_a_poll_reads(stage, monkeypatch):
    monkeypatch.setattr(in_flight, "MOST_SCHEDULED", 1)
    airflow, watch = stage("sqlite", "3.1.7")
    runs = about_to_expand(airflow)
    for run in runs:
        run.set("publish", "scheduled")
    poll(watch, 3)
    for run in runs[1:]:
        run.expand("wait", 2)
        run.delete_row("publish")
    watch.poll()

    assert watch.lost() == lost(runs[1:], "publish")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql", "sqlite"])
def test_a_hidden_idle_row_is_found_within_half_a_minute(stage, flavor, restarts):
    airflow, watch = stage(flavor)
    runs = about_to_expand(airflow)
    poll(watch, 2)
    for run in runs:
        run.expand("wait", 2)
        run.delete_row("publish")
    lost_by = airflow.now()
    watch.poll()
    assert len(watch.lost()) < RUNS
    poll(watch, HALF_A_MINUTE - 2, restarts)

    assert watch.lost() == lost(runs, "publish")
    assert max(as_utc(each.evidence["last_seen"]["at"]) for each in watch.incidents()) < lost_by


def test_or_as_its_run_ends(stage):
    airflow, watch = stage("sqlite", "3.1.7")
    runs = about_to_expand(airflow)
    poll(watch, 2)
    for run in runs:
        run.expand("wait", 2)
        run.delete_row("publish")
        run.finish("failed")
    watch.poll()

    assert watch.lost() == lost(runs, "publish")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("release", ["2.7.3", "2.11.2", "3.3.1", "3.4.1"])
@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql"])
def test_a_row_that_is_made_and_lost_between_two_polls_is_found_by_its_events(
    stage, flavor, release, restarts
):
    airflow, watch = stage(flavor, release)
    runs = about_to_expand(airflow)
    poll(watch, 2)
    for run in runs:
        run.expand("wait", 2)
        run.cascade("wait", 1)
    poll(watch, 2, restarts)

    assert watch.lost() == lost(runs, "wait", 1)


@pytest.mark.parametrize("release", ["2.11.2", "3.3.1"])
def test_so_is_that_of_a_task_which_an_edit_has_just_added(stage, release):
    airflow, watch = stage("sqlite", release)
    runs = [airflow.start_run("chain") for _ in range(RUNS)]
    poll(watch, 2)
    airflow.publish("chain", with_task(airflow.sample("chain"), "quick"))
    for run in runs:
        run.adopt_latest_version()
        run.cascade("quick")
    poll(watch, 2)

    assert watch.lost() == lost(runs, "quick")


def test_the_events_of_known_rows_cost_no_read_of_the_keys(stage):
    airflow, watch = stage()
    (run, *_) = about_to_expand(airflow)
    run.expand("wait", 2)
    poll(watch, 2)
    run.set("wait", "running", 0)
    run.set("wait", "running", 1)
    run.set("wait", "success", 1)
    with queries() as sent:
        watch.poll()

    assert any("FROM log l" in sql for sql in sent)
    assert not any("dag_version_id" in sql for sql in sent)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("is_seen_ending", [False, True])
def test_a_row_of_an_ended_run_is_found_within_five_minutes(
    stage, monkeypatch, is_seen_ending, restarts
):
    monkeypatch.setattr(choose, "IDS_LISTED_PER_POLL", 10**9 if is_seen_ending else 25)
    airflow, watch = stage("sqlite")
    poll(watch, is_seen_ending)
    runs = ended_runs(airflow, FIVE_MINUTES + 1)
    poll(watch, 3, restarts)
    for run in runs:
        run.delete_row("wait")
    poll(watch, FIVE_MINUTES, restarts)

    assert watch.lost() == lost(runs, "wait")


def test_a_poll_after_an_outage_takes_the_turns_that_were_missed(stage, clock):
    airflow, watch = stage("sqlite")
    watch.poll()
    ended, active = ended_runs(airflow), about_to_expand(airflow)
    poll(watch, 2)
    for run in active:
        run.expand("wait", 2)
    for run in (*ended, *active):
        run.delete_row("publish")
    clock.ahead = timedelta(minutes=5)
    poll(watch, 1, restarts=True)

    assert watch.lost() == lost((*ended, *active), "publish")


def test_ended_runs_are_not_read_again_and_are_forgotten_after_a_day(stage, clock):
    airflow, watch = stage("sqlite")
    watch.poll()
    deleted, *kept = ended_runs(airflow)
    watch.poll()
    deleted.delete()
    clock.ahead = timedelta(hours=23)
    with queries() as sent:
        watch.poll()

    def remembered():
        return len(list(watch.store.saved_under("vanished", "ended/")))

    assert not any("dag_version_id" in sql for sql in sent)
    assert remembered() == len(kept)
    clock.ahead = timedelta(hours=25)
    watch.poll()
    assert (remembered(), watch.incidents()) == (0, [])


def test_a_short_audit_window_also_limits_how_far_a_first_poll_looks_back(stage):
    airflow, watch = stage("sqlite", vanished={"audit_window": "1h"})
    airflow.behind = timedelta(hours=2)
    (old,) = ended_runs(airflow, 1)
    airflow.behind = timedelta(0)
    (recent,) = ended_runs(airflow, 1)
    for run in (old, recent):
        run.delete_row("wait")
    poll(watch, FIVE_MINUTES)

    assert watch.lost() == lost([recent], "wait")
