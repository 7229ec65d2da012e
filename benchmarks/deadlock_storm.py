"""Counts how much of a deadlock storm each way of watching captures, all in the same run."""

import argparse
import contextlib
import json
import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from tests.support.collisions import Collider, add_overdue_deferred_task
from tests.support.postgresql_collisions import PostgreSQLCollider
from tests.support.processes import Process, request, run, wait_for
from tests.support.programs import system_program
from tests.support.servers import HOST, READER_PASSWORD, free_port, start_server

WATCHDOG = (sys.executable, "-m", "ti_watchdog")
POLL_SECONDS = 5
INNODB_OPTIONS = ("--innodb-print-all-deadlocks=ON", "--log-error-verbosity=3")
POSTGRESQL_OPTIONS = ("--logging_collector=on", "--log_rotation_size=32kB")
OVERLAPPING = 30
# Its default interval, and one that is 30 times as eager.
PT_INTERVALS = (30, 1)


class Watchdog:
    def __init__(self, stack, directory, url, **deadlocks):
        directory.mkdir()
        self._state = directory / "state"
        self._address = f"{HOST}:{free_port()}"
        settings = {
            "database": {"url": url},
            "http": {"listen": self._address},
            "state": {"dir": str(self._state)},
            "deadlocks": deadlocks,
            "vanished": {"enabled": False},
            "triggers": {"enabled": False},
        }
        (directory / "config.yaml").write_text(json.dumps(settings))
        command = [*WATCHDOG, "run", "--config", directory / "config.yaml"]
        self._process = stack.enter_context(Process(command, directory / "log"))
        wait_for(lambda: request(f"http://{self._address}/readyz")[0] == 200, "the watchdog")

    def metric(self, name):
        text = request(f"http://{self._address}/metrics")[1]
        return round(float(re.search(rf"^airflow_watchdog_{name} (\S+)", text, re.MULTILINE)[1]))

    def result(self):
        listing = run(*WATCHDOG, "incidents", "list", "--format=json", "--state-dir", self._state)
        incidents = json.loads(listing)
        explained = sum(each["evidence"]["parsed"] == "complete" for each in incidents)
        lines = self._process.output().count('"event": "incident"')
        return len(incidents), explained, self.metric("uncaptured_deadlocks_total"), lines


class PtDeadlockLogger:
    def __init__(self, stack, log, database, interval):
        source = f"h={HOST},P={database.server.port},u={database.reader},p={READER_PASSWORD}"
        program = system_program("pt-deadlock-logger", "percona-toolkit")
        options = ("--no-version-check", "--tab", "--columns=txn_id,thread,query")
        command = [program, *options, f"--interval={interval}", source]
        unbuffered = {**os.environ, "PERLIO": ":unix"}
        self._process = stack.enter_context(Process(command, log, env=unbuffered))

    def result(self):
        assert self._process.is_running, self._process.output()
        # It prints a row for each of the two transactions, and only one is the clean-up.
        rows = self._process.output().splitlines()
        count = sum("trigger_id IS NOT NULL" in row for row in rows)
        return count, count, "-", "-"


def storm(collide, options):
    """Returns the seconds that it took. `collide` gets each deadlock's number when it is due."""
    gaps, started = random.Random(0), time.monotonic()
    due = started
    for number in range(options.count):
        time.sleep(max(due - time.monotonic(), 0))
        collide(number)
        due += gaps.expovariate(options.rate) if options.random else 1 / options.rate
    return time.monotonic() - started


def on_innodb(stack, directory, flavor, options):
    server = stack.enter_context(start_server(flavor, INNODB_OPTIONS))
    database = server.create_database()
    add_overdue_deferred_task(database)
    server.administer(
        f"CREATE USER minimal IDENTIFIED BY '{READER_PASSWORD}'",
        f"GRANT SELECT ON {database.name}.* TO minimal",
        "GRANT PROCESS ON *.* TO minimal",
    )
    minimal_url = server.url("minimal", READER_PASSWORD, database.name)
    watchers = {
        f"pt-deadlock-logger, every {interval} s": PtDeadlockLogger(
            stack, directory / f"pt-{interval}", database, interval
        )
        for interval in PT_INTERVALS
    }
    for name, url, settings in (
        ("status text only", minimal_url, {}),
        ("performance_schema.error_log", database.reader_url, {}),
        ("error log file", minimal_url, {"error_log": str(server.error_log)}),
    ):
        watchers[f"ti-watchdog, {name}"] = watchdog = Watchdog(
            stack, directory / name, url, **settings
        )
    with Collider(database) as collider:
        seconds = storm(lambda _: collider.upstream_deadlock(), options)
    time.sleep(max(*PT_INTERVALS, 3 * POLL_SECONDS) + 1)
    report(flavor, watchdog.metric("innodb_deadlocks_total"), seconds, watchers)


def on_postgresql(stack, directory, flavor, options):
    """With the default deadlock_timeout. Each deadlock lasts that long, so many overlap."""
    server = stack.enter_context(start_server(flavor, POSTGRESQL_OPTIONS))
    database = server.create_database()
    server.administer(
        f"CREATE ROLE observer LOGIN PASSWORD '{READER_PASSWORD}' "
        f"IN ROLE {database.reader}, pg_read_all_stats"
    )
    log = server.data / "log"
    watchers = {
        f"ti-watchdog, {name}": Watchdog(stack, directory / name, url, **settings)
        for name, url, settings in (
            ("no log and no grant", database.reader_url, {}),
            ("pg_stat_activity", server.url("observer", READER_PASSWORD, database.name), {}),
            ("log file", database.reader_url, {"error_log": str(log)}),
        )
    }
    delays, futures, runs = random.Random(1), [], SimpleQueue()
    for number in range(OVERLAPPING):
        runs.put(number)

    def deadlock(after):
        collider.deadlock(run := runs.get(), after=after)
        runs.put(run)

    def collide(_):
        # The later the cycle closes, the less is left of the first waiter's second.
        futures.append(threads.submit(deadlock, delays.random() if options.random else 0))

    with (
        PostgreSQLCollider(database, OVERLAPPING, patience=None) as collider,
        ThreadPoolExecutor(OVERLAPPING) as threads,
    ):
        time.sleep(POLL_SECONDS)  # A daemon looks between polls from its second on.
        seconds = storm(collide, options)
        for future in futures:
            future.result()
    time.sleep(3 * POLL_SECONDS + 1)
    counted = watchers["ti-watchdog, log file"].metric("postgresql_deadlocks_total")
    report(f"{flavor}, {len(list(log.iterdir()))} log files", counted, seconds, watchers)


def report(server, counted, seconds, watchers):
    print(f"\n{server}: the server counted {counted} in {seconds:.1f} s.")
    print("| Watcher | Captured | With statements | Counted as missed | Log lines |")
    print("|---|---:|---:|---:|---:|")
    for name, watcher in watchers.items():
        print(f"| {' | '.join(map(str, (name, *watcher.result())))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--rate", type=float, default=10, help="deadlocks a second")
    parser.add_argument("--random", action="store_true", help="at random times, not evenly")
    parser.add_argument("--server", nargs="+", default=["mysql-8.0", "postgresql"])
    options = parser.parse_args()
    for flavor in options.server:
        with contextlib.ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            measure = on_postgresql if flavor == "postgresql" else on_innodb
            measure(stack, directory, flavor, options)


if __name__ == "__main__":
    main()
