"""The damaged runs of a DAG are read together, and each gets the verdict that it would alone."""

import gc
from datetime import timedelta

import pytest

from tests.model.operations import Operations
from tests.support.marks import at_full_size
from tests.support.queries import queries
from ti_watchdog.recovery import side_effects
from ti_watchdog.recovery.survey import Survey, Wanted
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.read import cases, events
from ti_watchdog.vanished.watch import poll

SITES = [
    *(("sqlite", release) for release in ("2.7.3", "3.1.7", "3.4.1")),
    ("mysql-8.0", "3.3.1"),
    ("postgresql", "2.11.2"),
    *(
        at_full_size(flavor, release)
        for flavor in ("mysql-8.0", "postgresql")
        for release in ("2.7.3", "3.4.1")
    ),
]


def storm(airflow, count):
    runs = [airflow.start_run("chain") for _ in range(count)]
    for run in runs:
        run.succeed("extract")
        run.defer("wait")
    return runs


def strike(runs):
    for run in runs:
        run.cascade("wait")
    return {(run.run_id, "wait", -1): "confirmed" for run in runs}


def survey_of(watch):
    wanted = Wanted(ids=(), since=None, dag_glob="*", run_id=None)
    return Survey(watch.database, cases.CaseReader(watch.settings), None, (), (), wanted)


def plans(watch):
    return survey_of(watch).run()


def findings(watch):
    """Without the times at which they were found."""
    incidents = {
        each.id: (each.confidence, each.cause, each.outcome, each.summary, each.evidence)
        for each in watch.audited()
    }
    return incidents, [(each.plan, each.later_runs, each.waited_for) for each in plans(watch)]


@pytest.mark.slow
@pytest.mark.parametrize(("flavor", "release"), SITES)
def test_random_damage_gives_the_same_incidents_and_plans(stage, monkeypatch, flavor, release):
    airflow, watch = stage(flavor, release)
    operations, groups = Operations(airflow, seed=3), 0
    for _ in range(4):
        for _ in range(25):
            for _ in range(6):
                operations.at_random()
            operations.cascade() or operations.delete_row()
        with queries() as sent:
            together = findings(watch)
        with monkeypatch.context() as patch, queries() as sent_alone:
            patch.setattr(cases, "ROWS_READ_TOGETHER", -1)
            assert findings(watch) == together
        groups += len(sent) < len(sent_alone)
    assert groups


@pytest.mark.parametrize("read", [plans, lambda w: w.audit(), lambda w: w.poll()])
def test_more_runs_take_no_more_queries(stage, read):
    airflow, watch = stage()

    def queries_for(count):
        runs = storm(airflow, count)
        watch.poll()
        strike(runs)
        with queries() as sent:
            read(watch)
        for run in runs:
            run.delete()
        watch.poll()
        return len(sent)

    assert queries_for(30) <= queries_for(2) + 2  # Such as for a gap in the ids.


@pytest.mark.parametrize("release", ["2.7.3", "3.3.1"])
def test_the_events_of_a_deleted_namesake_are_not_a_runs_own(stage, release):
    airflow, watch = stage(release=release)
    airflow.behind = timedelta(hours=1)
    (older,) = storm(airflow, 1)
    deleted = airflow.start_run("chain", "reused")
    deleted.succeed()
    deleted.delete()
    airflow.behind = timedelta(0)
    again = airflow.start_run("chain", "reused", logical_date=deleted.logical_date)
    again.succeed("extract")
    again.delete_row("wait")
    strike([older])

    by_run = {each.run_id: each for each in watch.audited()}
    assert by_run["reused"].evidence["log_events"] == []
    assert by_run[older.run_id].evidence["log_events"][0]["event"] == "running"
    choices = {each.plan.run.run_id: each.plan.choices for each in plans(watch)}
    assert [each.started_at for each in choices["reused"] if each.started_at] == []


def test_runs_with_too_many_events_for_one_page_are_read_one_by_one(stage, monkeypatch):
    monkeypatch.setattr(events, "EVENTS_PER_PAGE", 3)
    airflow, watch = stage()
    lost = strike(storm(airflow, 4))
    watch.poll()

    assert watch.lost() == watch.audit()[0] == lost
    assert {each.cause for each in (*watch.incidents(), *watch.audited())} == {"trigger_cascade"}


def test_a_bug_over_one_run_hides_no_other_of_its_dag(stage, monkeypatch):
    airflow, watch = stage()
    first, awkward, last = runs = storm(airflow, 3)
    watch.poll()
    strike(runs)
    check_rows = poll.check_rows
    monkeypatch.setattr(
        poll, "check_rows", lambda case: check_rows(case) or 1 / (case.run.ref.id - awkward.id)
    )
    with pytest.raises(ZeroDivisionError):
        watch.poll()

    assert {run_id for run_id, *_ in watch.lost()} == {first.run_id, last.run_id}
    assert watch.counter("vanished_task_instances_total") == {"trigger_cascade": 2}


@pytest.mark.parametrize("runs_read", [2, 1000])
def test_each_plan_names_its_own_later_runs(stage, monkeypatch, runs_read):
    monkeypatch.setattr(side_effects, "LATER_RUNS_READ", runs_read)
    monkeypatch.setattr(side_effects, "MOST_LATER_RUNS", 2)
    airflow, watch = stage()
    # A backfill makes runs for earlier dates, and a run of Airflow 3 may have none.
    days = {"a": 1, "b": 2, "c": 3, "d": 0, "e": None, "f": 4, "g": 5, "h": None, "i": 6}
    for name, day in days.items():
        date = None if day is None else airflow.now() + timedelta(days=day - 10)
        run = airflow.start_run("chain", name, logical_date=date)
        run.succeed("extract")
        run.cascade("wait") if name in "acdef" else run.succeed("wait")

    later = {each.plan.run.run_id: "".join(each.later_runs) for each in plans(watch)}
    assert later == {"a": "bg", "c": "gh", "d": "bg", "e": "gh", "f": "gh"}


def test_a_plan_that_is_made_again_names_the_runs_that_have_run_meanwhile(stage):
    airflow, watch = stage()
    damaged, later = storm(airflow, 1), airflow.start_run("chain")
    strike(damaged)
    survey = survey_of(watch)
    (found,) = survey.run()
    later.succeed()

    assert not found.later_runs
    assert survey.again(found, found.damaged.decisions).later_runs == (later.run_id,)


@pytest.mark.parametrize("read", [plans, lambda w: w.audit(), lambda w: w.poll()])
def test_a_run_that_has_been_judged_is_freed_at_once(stage, read):
    airflow, watch = stage("sqlite")
    runs = storm(airflow, 3)
    watch.poll()
    strike(runs)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        read(watch)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, Case)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
