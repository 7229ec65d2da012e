"""Until older losses have been looked for and stored, nothing says that there are none."""

import json
import re
import shutil
import time
from datetime import timedelta

import pytest

from ti_watchdog.daemon.metrics import build_registry
from ti_watchdog.errors import DatabaseError
from ti_watchdog.vanished import audit as audit_check
from ti_watchdog.vanished.watch import poll

NOT_KNOWN = "Whether anything is lost is not known"
NOTHING = "Nothing is lost now"
ONE_LOST = "1 task instance is lost, in 1 run"


def headline(watch):
    return re.search("<h1>(.*)</h1>", watch.page())[1]


def metric(watch, name):
    registry = build_registry(watch._board, watch._state, 100)
    return registry.get_sample_value(f"airflow_watchdog_{name}")


@pytest.fixture
def damaged(stage):
    """A loss that only an audit finds."""

    def build(**settings):
        quiet = {"enabled": False}
        others = dict.fromkeys(("triggers", "deadlocks", "incomplete"), quiet)
        airflow, watch = stage("sqlite", **others, **settings)
        airflow.behind = timedelta(days=2)
        run = airflow.start_run("chain")
        run.cascade("wait")
        run.finish()
        return watch

    return build


def test_an_old_loss_is_not_known_until_it_is_stored_and_the_daemon_is_ready_meanwhile(damaged):
    watch = damaged()
    for check in ("vanished", "audit"):
        watch.poll(check)
        assert (headline(watch), metric(watch, "caught_up")) == (NOT_KNOWN, 0)
    assert json.loads(watch.page("/readyz")).items() >= {("ready", True), ("caught_up", False)}

    watch.poll()
    assert (headline(watch), metric(watch, "caught_up")) == (ONE_LOST, 1)


def test_an_audit_of_many_polls_is_waited_for(damaged, monkeypatch):
    monkeypatch.setattr(audit_check, "SHARE_OF_TIME", -1)
    watch = damaged()
    headlines = []
    while ONE_LOST not in headlines and len(headlines) < 10:
        watch.poll("audit", "vanished")
        headlines.append(headline(watch))

    assert len(headlines) > 1
    assert headlines == [NOT_KNOWN] * (len(headlines) - 1) + [ONE_LOST]


def test_a_restart_waits_for_its_own_audit_and_a_later_audit_is_not_waited_for(stage):
    airflow, watch = stage("sqlite", vanished={"audit_interval": "10ms"})
    airflow.start_run("chain").cascade("wait")
    watch.poll("audit", "vanished")
    watch.cli("ack", "--all")
    watch.restart()
    watch.poll()
    assert headline(watch) == NOT_KNOWN

    watch.poll("audit", "vanished")
    time.sleep(0.01)
    watch.poll("audit")
    assert headline(watch) == "Every loss is dealt with"


def test_an_audit_that_fails_leaves_it_unknown(stage):
    airflow, watch = stage("sqlite")
    watch.poll("vanished", "audit")
    assert headline(watch) == NOTHING
    airflow.sql("ALTER TABLE alembic_version RENAME TO elsewhere")
    try:
        with pytest.raises(DatabaseError):
            watch.poll("audit")
    finally:
        airflow.sql("ALTER TABLE elsewhere RENAME TO alembic_version")
    watch.poll()

    assert headline(watch) == NOT_KNOWN


def test_with_the_audit_off_the_page_speaks_only_of_watched_runs(damaged):
    watch = damaged(vanished={"audit_window": 0})
    watch.poll()

    assert headline(watch) == "No work is lost in the watched runs"
    assert metric(watch, "caught_up") == 1


def test_a_lost_state_directory_makes_it_unknown_again(damaged):
    watch = damaged()
    watch.poll("audit", "vanished", "audit")
    assert metric(watch, "last_audit_timestamp_seconds")
    shutil.rmtree(watch.store.file.path.parent)

    assert metric(watch, "last_audit_timestamp_seconds") is None
    assert (headline(watch), metric(watch, "caught_up")) == (NOT_KNOWN, 0)
    watch.poll("audit", "vanished")
    assert headline(watch) == ONE_LOST


def test_an_audit_is_not_finished_while_one_of_its_runs_cannot_be_reported(damaged, monkeypatch):
    def fail(*_):
        raise DatabaseError("no")

    watch = damaged()
    monkeypatch.setattr(poll, "reconcile", fail)
    with pytest.raises(DatabaseError):
        watch.poll("audit", "vanished")
    watch.poll("audit")

    assert metric(watch, "last_audit_timestamp_seconds") is None
