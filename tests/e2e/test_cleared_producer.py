"""Only the producer is cleared while its mapped rows wait, and it returns another length."""

import contextlib

import pytest

from tests.e2e.sites import SITES
from tests.e2e.watcher import LOST, Watcher
from tests.support.cleanups import with_guard


@pytest.fixture(scope="module", params=["2.11.2", "3.1.7", "3.4.0"])
def airflow(request, tmp_path_factory):
    home = with_guard(tmp_path_factory.mktemp("airflow"))
    with SITES[request.param].start(home, ["resized.py"]) as stack:
        yield stack


@pytest.fixture(scope="module")
def watchdog(airflow):
    with contextlib.closing(Watcher(airflow, "500ms")) as watcher:
        watcher.catch_up()
        yield watcher


def set_slots(airflow, slots):
    airflow.cli("pools", "set", "gate", slots, "Holds its tasks while it has no slots")


def confirmed(watchdog, run):
    watchdog.catch_up()
    return [
        (each["summary"], each["evidence"]["reasons"])
        for each in watchdog.incidents(LOST) + watchdog.audit()
        if each["run_id"] == run.run_id and each["confidence"] == "confirmed"
    ]


@pytest.mark.parametrize("length", [4, 1])
def test_indexes_that_airflow_never_created_are_not_lost(airflow, watchdog, length):
    set_slots(airflow, 0)
    airflow.set_knob("length", 2)
    run = airflow.trigger("gated", f"from_2_to_{length}")
    run.reaches("scheduled", "shard", 0).reaches("scheduled", "shard", 1)
    watchdog.catch_up()

    airflow.set_knob("length", length)
    run.clear("items")
    run.reaches("success", "items")
    while_they_wait = confirmed(watchdog, run)
    set_slots(airflow, 2)
    run.ended()
    at_the_end = confirmed(watchdog, run)

    assert run.work_done()["items", -1] == 2
    assert run.rows().keys() == {("items", -1), ("shard", 0), ("shard", 1)}
    assert while_they_wait + at_the_end == []
