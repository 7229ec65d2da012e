"""Many active runs that each lose a row in the same moment, beside the last release."""

import contextlib
import json
import signal
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import Usage, megabytes, report, running_daemon, server, usage_of
from tests.support.airflow_db import Airflow
from tests.support.programs import unpack_revision

RELEASE = "79ca46b"
DAGS = 100
GOAL = 5


def start_runs(airflow, count):
    for number in range(DAGS):
        airflow.publish(f"pipeline_{number:03}", airflow.sample("chain"))

    def one_of_each_dag():
        for dag_id in airflow.versions:
            run = airflow.start_run(dag_id)
            run.succeed("extract")
            run.defer("wait")

    for _ in range(count // DAGS):
        airflow.together(one_of_each_dag)


def until_all_are_logged(daemon, count):
    daemon.process.send_signal(signal.SIGCONT)
    started = time.perf_counter()
    # Its lines cost it less to watch than its metrics would.
    while sum('"vanished_task_instance"' in line for line in daemon.lines[:]) < count:
        assert time.perf_counter() - started < 900, "a loss was not reported"
        time.sleep(0.25)
    usage = Usage(time.perf_counter() - started, megabytes(daemon.process.pid))
    assert daemon.metric("vanished_task_instances_total", cause="trigger_cascade") == count
    daemon.kill()
    return usage


def daemons(airflow, count, releases):
    """Both have seen the rows. Each sleeps while the other works, and polls as it wakes."""
    with contextlib.ExitStack() as stack:
        started = []
        for variables in releases:
            started.append(stack.enter_context(running_daemon(airflow, **variables)))
            started[-1].process.send_signal(signal.SIGSTOP)
        airflow.sql('DELETE FROM "trigger"')
        time.sleep(5)
        return [until_all_are_logged(daemon, count) for daemon in started]


def command(name, airflow, count, variables):
    arguments = name, "--db-url", airflow.database.reader_url, "--format", "json"
    usage, output, _ = usage_of(*arguments, **variables)
    assert len(json.loads(output)) == count
    return usage


def compare(what, before, now):
    faster = before.seconds / now.seconds
    measured = f"{now} against {before}: {faster:.1f} times"
    is_met = faster >= GOAL and now.megabytes <= before.megabytes
    report(what, f"{GOAL} times faster than {RELEASE}, in no more memory", measured, is_met)


def storm_figures(count):
    with server() as mysql, tempfile.TemporaryDirectory() as scratch:
        tree = unpack_revision(RELEASE, Path(scratch) / "tree")
        releases = {"PYTHONPATH": str(tree / "watchdog")}, {}
        airflow = Airflow(mysql.create_database("3.3.1"))
        with contextlib.closing(airflow.tables):
            start_runs(airflow, count)
            compare(f"A storm in {count:,} runs: the daemon", *daemons(airflow, count, releases))
            for name in ("audit", "recover"):
                usages = [command(name, airflow, count, variables) for variables in releases]
                compare(f"The same: {name}", *usages)
