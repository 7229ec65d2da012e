"""`ti-watchdog demo`, as a user runs it."""

import json
import sys

import pytest

from tests.support.daemon import COMMAND, INCIDENT, environment
from tests.support.marks import at_full_size
from tests.support.processes import Process, attempt, request, wait_for
from tests.support.servers import HOST, free_port
from ti_watchdog.timestamps import as_utc, utc_now

THREE_TIMES_AS_FAST = """
import time, types
from ti_watchdog.cli import demo, main
from ti_watchdog.demo import workload
workload.time = types.SimpleNamespace(monotonic=lambda: 3 * time.monotonic())
demo.SETTINGS |= dict.fromkeys(demo.SETTINGS, "1s") | {"poll.interval": "300ms"}
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "duration"),
    [([sys.executable, "-c", THREE_TIMES_AS_FAST], "9s"), at_full_size(COMMAND, "22s")],
    ids=["fast", "as it is"],
)
def test_the_demo_loses_rows_strands_a_trigger_and_says_that_it_is_a_simulation(command, duration):
    started = utc_now()
    ignored = {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": "not a URL"}
    options = ("--duration", duration, "--listen", "127.0.0.1:0", "--json")
    done = attempt(*command, "demo", *options, env=environment() | ignored)

    lines = [json.loads(line) for line in done.stdout.splitlines()]
    incidents = [line for line in lines if line["event"] == "incident"]
    for incident in incidents:
        INCIDENT.validate(incident)
    assert done.returncode == 0
    assert "This is a simulation" in done.stderr
    assert {each["cause"] for each in incidents} >= {"trigger_cascade", "unowned_trigger"}
    assert {each["outcome"] for each in incidents} >= {"silent_success", "stranded"}
    (deadlock,) = (each for each in incidents if each["kind"] == "deadlock")
    assert started < as_utc(deadlock["opened_at"]) == as_utc(deadlock["evidence"]["occurred_at"])
    assert "$ ti-watchdog recover --dag billing" in done.stderr
    assert "Clear load on the DAG's latest version" in done.stderr
    assert "Your choice" in done.stderr


@pytest.mark.parametrize(("is_given_a_state", "status"), [(False, 200), (True, 403)])
def test_off_loopback_its_pages_are_open_unless_they_could_show_real_incidents(
    tmp_path, is_given_a_state, status
):
    port = free_port()
    options = ["--listen", f"0.0.0.0:{port}", *["--state-dir", tmp_path] * is_given_a_state]

    with Process([*COMMAND, "demo", *options], tmp_path / "log", env=environment()):
        assert wait_for(lambda: request(f"http://{HOST}:{port}/")[0], "an answer") == status
