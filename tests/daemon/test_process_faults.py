"""The process, its state directory and its readers fail; the database is well."""

import contextlib
import random
import re
import resource
import shutil
import signal
import socket
import sqlite3
import time
from datetime import timedelta

import pytest

from tests.daemon.faults import Ledger
from tests.support.daemon import cli
from tests.support.processes import wait_for
from ti_watchdog.store.migrations import FORMAT_VERSION


@pytest.fixture
def ledger(airflow):
    return Ledger(airflow, rows=300)


@pytest.fixture
def daemon(airflow, ledger, start):
    """It has found one loss already."""
    daemon = start(airflow)
    ledger.lose()
    daemon.expect("open_vanished_task_instances", 1)
    return daemon


@pytest.mark.slow
def test_fifty_kills_at_random_moments(airflow, ledger, start):
    chance = random.Random(9)
    daemon = start(airflow, {"poll.interval": "20ms"})
    for starts in range(1, 51):
        wait_for(lambda n=starts: len(daemon.events("started")) == n, "the start", pause=0.005)
        for _ in range(chance.randrange(5)):
            ledger.lose()
            time.sleep(chance.uniform(0, 0.08))
        daemon.kill()
        ledger.lose()
        daemon.start()

    ledger.check(daemon)
    assert {line["map_index"] for line in daemon.events("incident")} == set(ledger.lost)


def test_a_full_disk(daemon, ledger):
    """A size limit makes every write fail, as a full disk does, and needs no mount."""
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    ledger.lose()
    daemon.expect_state("failing")
    daemon.expect_failure("cannot use")
    assert (daemon.get("/healthz")[0], daemon.metric("open_vanished_task_instances")) == (200, 1)

    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    ledger.check(daemon)


def test_a_damaged_state_file_is_kept_and_replaced(daemon, ledger):
    (before,) = daemon.stored()
    daemon.terminate()
    path = daemon.state_dir / "state.sqlite3"
    damaged = path.read_bytes()[:4096] + b"\xa5" * 40_000
    for part in daemon.state_dir.glob("state.sqlite3*"):
        part.unlink()
    path.write_bytes(damaged)
    ledger.lose()
    daemon.start()

    ledger.check(daemon)
    assert before["id"] in {each["id"] for each in daemon.stored()}
    (report,) = daemon.events("state_damaged")
    assert (daemon.state_dir / report["kept_as"]).read_bytes() == damaged


def test_a_state_directory_that_is_deleted_under_it(daemon, ledger):
    shutil.rmtree(daemon.state_dir, ignore_errors=True)
    ledger.lose()

    ledger.check(daemon)


def test_a_read_only_state_directory(daemon, ledger):
    daemon.terminate()
    for path in (*daemon.state_dir.iterdir(), daemon.state_dir):
        path.chmod(0o555)
    ledger.lose()
    daemon.start()
    daemon.expect_failure("Permission denied")
    assert (daemon.get("/healthz")[0], daemon.get("/readyz")[0]) == (200, 503)

    for path in (*daemon.state_dir.iterdir(), daemon.state_dir):
        path.chmod(0o755)
    ledger.check(daemon)


def test_a_second_daemon_on_one_directory_waits_and_takes_over(airflow, daemon, ledger, start):
    second = start(airflow)
    second.expect_failure("another ti-watchdog is using")
    ledger.lose()
    ledger.check(daemon)
    daemon.kill()
    ledger.lose()

    ledger.check(second)
    assert 2 in [line["map_index"] for line in second.events("incident")]


def test_state_of_a_newer_release_is_left_untouched(daemon, ledger):
    def set_format(version):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA user_version = {version}")

    daemon.terminate()
    path = daemon.state_dir / "state.sqlite3"
    set_format(99)
    written = path.read_bytes()
    ledger.lose()
    daemon.start()
    daemon.expect_failure("newer ti-watchdog")
    assert (daemon.get("/healthz")[0], path.read_bytes()) == (200, written)

    set_format(FORMAT_VERSION)
    ledger.check(daemon)


def test_scrapers_that_connect_and_send_nothing(daemon, ledger, cleanup):
    for _ in range(50):
        cleanup.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
    ledger.lose()

    ledger.check(daemon)
    assert daemon.terminate() == 0


def test_a_stalled_reader_of_stdout_delays_only_the_lines(daemon, ledger):
    daemon.is_reading.clear()
    for _ in range(150):
        ledger.lose()
    ledger.check(daemon)
    assert daemon.metric("undelivered_changes", sink="stdout") > 0
    assert daemon.terminate() == 0

    daemon.start()
    daemon.expect("undelivered_changes", 0, sink="stdout")
    daemon.terminate()
    assert {line["map_index"] for line in daemon.events("incident")} == set(ledger.lost)


@pytest.mark.slow
@pytest.mark.parametrize(("hours", "verdict"), [("3", "behind"), ("-3", "ahead of")])
def test_our_clock_differs_from_the_servers_and_is_then_set_back(
    airflow, ledger, start, monkeypatch, hours, verdict
):
    monkeypatch.setenv("SKEW_HOURS", hours)
    triggerer = airflow.add_job("TriggererJob")
    ledger.run.defer("wait", 299, airflow.now() + timedelta(hours=1), triggerer_id=triggerer)
    grace = {f"triggers.grace.{cause}": 0 for cause in ("unowned_trigger", "overdue_timeout")}
    daemon = start(airflow, grace | {"triggers.heartbeat_limit": "10m"})
    daemon.settle("triggers")
    daemon.process.send_signal(signal.SIGUSR1)
    daemon.settle()
    ledger.lose()

    ledger.check(daemon)
    assert daemon.metric("heartbeat_age_seconds") < 600
    doctor = cli("doctor", "--db-url", airflow.database.reader_url)
    assert re.search(rf"clock is 10,\d\d\d s {verdict} ours", doctor.stdout)
