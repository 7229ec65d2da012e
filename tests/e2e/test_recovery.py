"""On each release, a recovery brings the lost work back and re-runs only what it announced.

A release's tests share one Airflow. Each fixture damages its runs side by side and recovers them,
and the tests then judge one run each.
"""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from types import SimpleNamespace

import pytest

from tests.e2e.damage import BUSY, NO_FAILED_TASK, SHAPES, damage, key_named
from tests.e2e.recover import Recover, recover
from tests.e2e.sites import SITES
from tests.e2e.watcher import Watcher

POLL_INTERVAL = "500ms"
HOSTILE = 'it\'s "a" $(echo b) `echo c` 100% #1; ü?'
PASTED = {
    **{
        name: (SHAPES[name], "pasted")
        for name in ("leaf", "inner", "stranded_teardown", "two_indexes", "index_torn_down")
    },
    "only_row": (SHAPES["only_row"], "pasted"),
    "two_holes": (SHAPES["two_holes"], "pasted"),
    "hostile_stranded": (SHAPES["stranded"], HOSTILE),
    "hostile_index": (SHAPES["mapped_group"], HOSTILE),
    "still_at_work": (BUSY, "pasted_busy"),
    "marked_failed": (SHAPES["stranded"], "pasted_marked"),
}
CONTESTED = ("leaf", "inner", "stranded", "middle_index", "mapped_group", "index_torn_down")
IMPACT = {
    "leaf": ([], []),
    "inner": ([], ["child", "last"]),
    "stranded": ([], ["child", "last"]),
    "middle_index": (["last"], []),
    "two_indexes": (["last"], []),
}


@pytest.fixture(scope="module", params=SITES)
def airflow(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(f"airflow-{request.param}-")
    with SITES[request.param].start(home, ["recovery.py"]) as stack:
        yield stack


def incident_of(watchdog, damaged, **fields):
    return watchdog.loss(damaged.keys[0], **{"outcome": damaged.shape.outcome, **fields})


@pytest.fixture(scope="module")
def by_command(airflow, watchdog):
    """The first damage on this Airflow, so the command needs no filter."""
    runs = damage(airflow, [watchdog], {name: (shape, name) for name, shape in SHAPES.items()})
    incidents = {name: incident_of(watchdog, each) for name, each in runs.items()}
    shown = recover(airflow, watchdog, apply=False)
    for each in runs.values():
        each.assert_untouched()
    applied = recover(airflow, watchdog)
    return SimpleNamespace(runs=runs, incidents=incidents, shown=shown, applied=applied)


@pytest.mark.parametrize("name", SHAPES)
def test_one_command_recovers_every_run(by_command, name):
    damaged = by_command.runs[name]
    shown, applied = by_command.shown.plan_of(damaged), by_command.applied.plan_of(damaged)

    assert shown["result"] is None
    assert by_command.incidents[name]["id"] in shown["incident_ids"]
    assert applied["reruns"] == shown["reruns"]
    if damaged.is_beyond_the_api:
        assert shown["refused"]
        assert (applied["result"], applied["refused"]) == ("refused", shown["refused"])
        damaged.assert_untouched()
    else:
        assert (applied["result"], applied["refused"]) == ("recovered", None), applied
        assert sorted(map(key_named, shown["lost"])) == sorted(damaged.lost)
        damaged.assert_recovered(shown["reruns"])


def test_the_exit_code_says_whether_a_run_is_left(by_command):
    is_any_left = any(each.is_beyond_the_api for each in by_command.runs.values())

    assert len(by_command.shown.plans) == len(SHAPES)
    assert by_command.shown.exit_code == 1
    assert by_command.applied.exit_code == int(is_any_left), by_command.applied.stderr


def test_a_second_command_repeats_nothing(airflow, watchdog, by_command):
    before = [each.snapshot() for each in by_command.runs.values()]

    again = recover(airflow, watchdog)

    assert [each.snapshot() for each in by_command.runs.values()] == before
    assert set(again.results().values()) <= {"nothing_to_do", "refused"}
    assert again.exit_code == by_command.applied.exit_code


def test_the_incidents_had_named_the_impact(by_command):
    for name, expected in IMPACT.items():
        impact = by_command.incidents[name]["evidence"]["impact"]
        assert (sorted(impact["ran_without_upstream"]), sorted(impact["stranded"])) == expected


def test_the_incidents_resolve(watchdog, by_command):
    watchdog.catch_up()

    for each in by_command.runs.values():
        fields = {"status": "open"} if each.is_beyond_the_api else {"resolution": "row_back"}
        for key in each.keys:
            watchdog.loss(key, **fields)


def test_the_incidents_say_that_the_work_is_done(airflow, watchdog, by_command):
    keys = [k for each in by_command.runs.values() if not each.is_beyond_the_api for k in each.keys]

    def unsettled():
        work = {key: watchdog.loss(key)["evidence"].get("work") for key in keys}
        return {key: value for key, value in work.items() if value != "done"}

    with contextlib.suppress(AssertionError):
        airflow.wait(lambda: not unsettled(), "the work to be done", seconds=20)
    assert unsettled() == {}


@pytest.fixture(scope="module")
def by_two_people(airflow, watchdog):
    with contextlib.closing(Watcher(airflow, POLL_INTERVAL, name="colleague")) as colleague:
        watchdogs = [watchdog, colleague]
        runs = damage(airflow, watchdogs, {name: (SHAPES[name], "contested") for name in CONTESTED})
        for each in runs.values():
            incident_of(watchdog, each)
            incident_of(colleague, each)
        shown = recover(airflow, watchdog, "--run", "contested", apply=False)
        started = [Recover(airflow, each, "--run", "contested") for each in watchdogs]
        return SimpleNamespace(runs=runs, shown=shown, both=[each.finish() for each in started])


@pytest.mark.parametrize("name", CONTESTED)
def test_two_commands_at_once_repeat_no_work(by_two_people, name):
    damaged = by_two_people.runs[name]

    assert 2 not in [each.exit_code for each in by_two_people.both]
    if damaged.is_beyond_the_api:
        damaged.assert_untouched()
    else:
        assert "recovered" in [each.plan_of(damaged)["result"] for each in by_two_people.both]
        damaged.assert_recovered(by_two_people.shown.plan_of(damaged)["reruns"])


@pytest.fixture(scope="module")
def by_pasting(airflow, watchdog):
    runs = damage(airflow, [watchdog], PASTED)
    # That skips the waiting tasks, and a recovery that left them so would end green.
    runs["marked_failed"].run.mark("failed")
    runs["marked_failed"].remember()
    outcomes = {"marked_failed": {"outcome": NO_FAILED_TASK}}
    incidents = {
        name: incident_of(watchdog, each, **outcomes.get(name, {})) for name, each in runs.items()
    }
    if not runs["still_at_work"].is_beyond_the_api:
        threading.Timer(5, runs["still_at_work"].run.clear, ["slow"]).start()
    with ThreadPoolExecutor(len(runs)) as pool:
        shells = {
            name: pool.submit(watchdog.follow_recovery, incidents[name])
            for name, each in runs.items()
            if not each.is_beyond_the_api
        }
    return SimpleNamespace(runs=runs, incidents=incidents, shells=shells)


def only_reads(step):
    return not re.search("-X (POST|PATCH)", step["command"] or "")


@pytest.mark.parametrize("name", PASTED)
def test_an_incidents_own_commands_recover_its_run(watchdog, by_pasting, name):
    damaged, recovery = by_pasting.runs[name], by_pasting.incidents[name]["evidence"]["recovery"]

    if damaged.is_beyond_the_api:
        before_any_change = takewhile(only_reads, recovery["steps"])
        assert any("Publish a changed DAG" in step["text"] for step in before_any_change)
    else:
        by_pasting.shells[name].result()
        damaged.run.ended(seconds=90)
        damaged.assert_recovered(recovery["reruns"])
        for key in damaged.keys:
            watchdog.loss(key, resolution="row_back")


def test_work_that_fails_once_the_row_is_back_is_recovered_again(airflow, watchdog):
    [damaged] = damage(airflow, [watchdog], {"": (SHAPES["middle_index"], "relapse")}).values()
    incident_of(watchdog, damaged)
    damaged.run.fail(damaged.lost)

    first = recover(airflow, watchdog, "--run", "relapse")

    assert (first.exit_code, first.plan_of(damaged)["result"]) == (1, "failed")
    watchdog.catch_up()
    before = damaged.run.journal()
    damaged.run.fail([])

    second = recover(airflow, watchdog, "--run", "relapse")

    assert (second.exit_code, second.plan_of(damaged)["result"]) == (0, "recovered")
    assert damaged.run.journal() == [*before, ("victim", 1), ("last", -1)]
    assert damaged.run.state() == "success"


@pytest.mark.parametrize("airflow", ["3.3.1"], indirect=True)
def test_airflow_itself_restores_the_only_row_of_an_active_run(airflow, watchdog):
    """No row names the latest DAG version, so the scheduler takes the DAG for changed."""
    victim = ("victim", -1)
    run = airflow.trigger("only_task", "active", hold=[victim]).reaches("deferred", *victim)
    watchdog.catch_up()
    run.let_go()

    run.lose(victim)

    watchdog.loss(("only_task", "active", *victim), outcome="recreated", status="resolved")
    assert list(run.rows()) == [victim]


@pytest.mark.parametrize("airflow", ["3.0.6"], indirect=True)
def test_a_changed_dag_makes_the_refused_runs_recoverable(airflow, watchdog):
    """The last on its Airflow, as the new version would spare other runs their refusal."""
    names = ("leaf", "inner", "stranded", "task_torn_down", "two_holes")
    runs = damage(airflow, [watchdog], {name: (SHAPES[name], "republished") for name in names})
    incidents = {name: incident_of(watchdog, each) for name, each in runs.items()}
    assert set(recover(airflow, watchdog, "--run", "republished").results().values()) == {"refused"}
    # Pasted before the change, a clear would re-run `last` for nothing.
    assert all(map(only_reads, incidents["two_holes"]["evidence"]["recovery"]["steps"]))

    airflow.publish("recovery.py", "first edition", "second edition")

    # An active run mends itself.
    stranded = runs.pop("stranded")
    stranded.run.ended()
    stranded.assert_recovered([])
    pasted, incident = runs.pop("leaf"), incidents["leaf"]
    watchdog.follow_recovery(incident)
    pasted.run.ended()
    pasted.assert_recovered(incident["evidence"]["recovery"]["reruns"])
    applied = recover(airflow, watchdog, "--run", "republished")
    assert applied.exit_code == 0, applied.plans
    for each in runs.values():
        each.assert_recovered(applied.plan_of(each)["reruns"])
