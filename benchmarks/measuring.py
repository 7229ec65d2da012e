"""What the benchmarks of `make bench` measure with."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.daemon import COMMAND, Daemon, environment
from tests.support.servers import start_server
from tests.support.watch import Watch

SERVER_OPTIONS = {
    "mysql-8.0": ["--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=1G"],
    "mariadb-10.11": ["--innodb-buffer-pool-size=1G", "--innodb-log-file-size=1G"],
    "postgresql": ["--shared-buffers=1GB", "--max-wal-size=4GB"],
}
# The read of the rows in flight, which no other check sends.
POLLS_BEGUN = """
SELECT COALESCE(SUM(count_star), 0) FROM performance_schema.events_statements_summary_by_digest
WHERE digest_text LIKE 'SELECT ( SELECT % FROM `task_instance` `ti` FORCE INDEX ( `ti_state` )%'
"""


class Usage(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


class Audit(NamedTuple):
    seconds: float
    megabytes: float
    losses: int


class Wait(NamedTuple):
    polls: int
    """That began meanwhile."""
    seconds: float

    def __str__(self):
        return f"poll {self.polls}, {self.seconds:.1f} s"


def server(flavor="mysql-8.0"):
    return start_server(flavor, SERVER_OPTIONS[flavor])


def report(figure, goal, measured, is_met):
    print(f"| {figure} | {goal} | {measured} | {'met' if is_met else 'MISSED'} |", flush=True)


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def megabytes(pid, field="VmHWM"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(match[1]) * 1024 / 1e6 if (match := re.search(rf"{field}:\s+(\d+)", status)) else 0


def usage_of(*arguments, **variables):
    """Of the real command, start-up included, with its output and what else it said."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        streams = {"stdout": output, "stderr": errors}
        with subprocess.Popen(
            [*COMMAND, *arguments], env=environment(**variables), **streams
        ) as run:
            while run.poll() is None:
                peak = max(peak, megabytes(run.pid))
                time.sleep(0.02)
        usage = Usage(time.perf_counter() - started, peak)
        output.seek(0)
        errors.seek(0)
        said = errors.read()
        assert run.returncode in (0, 1), said
        return usage, output.read(), said


def measure_audit(url):
    """It must judge every run."""
    usage, output, said = usage_of("audit", "--db-url", url, "--since", "all", "--format", "json")
    assert "not be judged" not in said, said
    kinds = [incident["kind"] for incident in json.loads(output)]
    return Audit(*usage, kinds.count("vanished_task_instance"))


@contextlib.contextmanager
def polled_by_hand(url, **settings):
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(Watch(url, Path(directory), **settings)) as watch,
    ):
        yield watch


@contextlib.contextmanager
def running_daemon(airflow, interval="5s", **variables):
    with tempfile.TemporaryDirectory() as directory:
        settings = {"poll.interval": interval}
        with Daemon(airflow.database.reader_url, Path(directory), settings, **variables) as daemon:
            daemon.settle()
            daemon.expect("caught_up", 1, seconds=600)
            yield daemon


def polls_begun(airflow):
    return int(airflow.sql(POLLS_BEGUN)[0][0])


def waits_for(airflow, *conditions, seconds=120):
    """How long it takes, from now, until each holds."""
    first, started, waits = polls_begun(airflow), time.perf_counter(), {}
    while len(waits) < len(conditions):
        assert time.perf_counter() - started < seconds, "a loss was not reported"
        for place, holds in enumerate(conditions):
            if place not in waits and holds():
                waits[place] = Wait(polls_begun(airflow) - first, time.perf_counter() - started)
        time.sleep(0.1)
    return [waits[place] for place in range(len(conditions))]


def has_lost(daemon, count, **labels):
    return lambda: daemon.metric("open_vanished_task_instances", **labels) == count
