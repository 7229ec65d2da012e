"""Polls, memory and audit at production size, beside the count that people run today."""

import argparse
import contextlib
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.history import History
from tests.support.daemon import COMMAND, Daemon
from tests.support.servers import start_server
from tests.support.watch import Watch

BASELINE = "SELECT dag_id, run_id, COUNT(*) FROM task_instance GROUP BY dag_id, run_id"
SERVER_OPTIONS = ["--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=1G"]
ROWS_READ = "SHOW GLOBAL STATUS LIKE 'Innodb_rows_read'"
POLLS_BEGUN = """
SELECT COALESCE(SUM(count_star), 0) FROM performance_schema.events_statements_summary_by_digest
WHERE digest_text LIKE 'SELECT % FROM `dag_run` FORCE INDEX ( `idx_dag_run_running_dags` )%'
"""
SAMPLES = 41


class Cost(NamedTuple):
    rows: float
    seconds: float

    def __str__(self):
        return f"{self.rows:,.0f} rows read, {self.seconds * 1000:,.1f} ms"


def cost_of(airflow, work):
    before = int(airflow.sql(ROWS_READ)[0][1])
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    return Cost(int(airflow.sql(ROWS_READ)[0][1]) - before, seconds)


def measure_polls(history, label):
    """Medians. A poll is all three checks, one after the other, with their writes to the store."""
    airflow = history.airflow
    with tempfile.TemporaryDirectory() as directory:
        watch = Watch(airflow.database.reader_url, Path(directory))

        alone = []

        def poll():
            started = time.perf_counter()
            watch.poll("vanished")
            alone.append(time.perf_counter() - started)
            watch.poll("triggers", "deadlocks")

        first = cost_of(airflow, poll)
        polls, baselines = [], []
        for _ in range(SAMPLES):
            history.step()
            polls.append(cost_of(airflow, poll))
            baselines.append(cost_of(airflow, lambda: airflow.sql(BASELINE)))
        assert not watch.incidents()
        watch.close()
    poll_cost, baseline = (
        Cost(*map(median, zip(*costs, strict=True))) for costs in (polls, baselines)
    )
    print(f"{label}\n  poll: {poll_cost} (the first: {first})")
    print(f"  of that, the check for lost rows: {median(alone) * 1000:,.1f} ms")
    print(f"  baseline: {baseline}", flush=True)
    return poll_cost, baseline


def megabytes(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(match[1]) * 1024 / 1e6 if (match := re.search(rf"{field}:\s+(\d+)", status)) else 0


def measure_audit(history):
    url = history.airflow.database.reader_url
    started, peak = time.perf_counter(), 0
    with subprocess.Popen([*COMMAND, "audit", "--db-url", url, "--since", "all"]) as audit:
        while audit.poll() is None:
            peak = max(peak, megabytes(audit.pid, "VmHWM"))
            time.sleep(0.02)
    assert audit.returncode == 0
    return time.perf_counter() - started, peak


@contextlib.contextmanager
def running_daemon(history, interval):
    history.step()
    with tempfile.TemporaryDirectory() as directory:
        url = history.airflow.database.reader_url
        daemon = Daemon(url, Path(directory), {"poll.interval": interval})
        try:
            daemon.settle()
            yield daemon
        finally:
            daemon.kill()


def polls_begun(history):
    return int(history.airflow.sql(POLLS_BEGUN)[0][0])


def measure_memory(history, polls):
    """The real process, polling as fast as it can under load, and scraped now and then."""
    with running_daemon(history, "50ms") as daemon:
        first, sizes = polls_begun(history), []
        while (done := polls_begun(history) - first) < polls:
            history.step()
            time.sleep(1)  # Leaves the machine to the daemon.
            if done >= len(sizes) * polls / 100:
                daemon.get("/metrics")
                sizes.append(megabytes(daemon.process.pid, "VmRSS"))
        assert not daemon.events("incident")
        peak = megabytes(daemon.process.pid, "VmHWM")
    tenth = max(len(sizes) // 10, 1)
    early, late = median(sizes[tenth : 2 * tenth]), median(sizes[-tenth:])
    measured = f"peak {peak:.0f} MB; {early:.1f} MB early, {late:.1f} MB after {polls:,} polls"
    return measured, peak


def measure_latency(history, losses=10):
    """The most polls that began, and the most seconds that passed, before the metric showed one."""
    polls, seconds = [], []
    victims = list(history.active)[-losses:]
    with running_daemon(history, "5s") as daemon:
        for count, run in enumerate(victims, 1):
            history.step()
            time.sleep(history.random.uniform(0, 5))
            trigger = run * 100 + history.active[run].index("deferred")
            history.airflow.sql('DELETE FROM "trigger" WHERE id = :id', id=trigger)
            before, started = polls_begun(history), time.perf_counter()
            daemon.expect("vanished_task_instances_total", count)
            seconds.append(time.perf_counter() - started)
            polls.append(polls_begun(history) - before)
    for run in victims:
        history.delete_and_replace(run)
    return max(polls), max(seconds)


def report(figure, goal, measured, is_met):
    print(f"| {figure} | {goal} | {measured} | {'met' if is_met else 'MISSED'} |", flush=True)


def new_history(server):
    history = History(server.create_database("3.3.1"))
    history.add_runs(100_000, "success", days_old=3)
    history.add_runs(20_000, "running")
    return history


def time_figures(server):
    history = new_history(server)
    small, _ = measure_polls(history, "100,000 rows of history, 20,000 active")
    history.add_runs(900_000, "success", days_old=30)
    large, baseline = measure_polls(history, "1,000,000 rows of history, 20,000 active")
    audit_seconds, audit_peak = measure_audit(history)
    polls, seconds = measure_latency(history)
    history.add_runs(180_000, "running")
    busy, _ = measure_polls(history, "1,000,000 rows of history, 200,000 active")

    growth = large.rows / small.rows - 1
    report("Rows read, ten times the history", "within 10%", f"{growth:+.1%}", abs(growth) <= 0.1)
    fewer, faster = baseline.rows / large.rows, baseline.seconds / large.seconds
    report("Rows read against the baseline", "25 times fewer", f"{fewer:.1f} times", fewer >= 25)
    report("Poll time against the baseline", "10 times faster", f"{faster:.1f} times", faster >= 10)
    slower = busy.seconds / large.seconds
    report("Ten times the active rows", "at most 12 times", f"{slower:.1f} times", slower <= 12)
    report("Loss to metric", "at most two polls", f"{polls} at most, {seconds:.1f} s", polls <= 2)
    report("Audit's memory", "under 150 MB", f"{audit_peak:.0f} MB", audit_peak < 150)
    ratio = audit_seconds / baseline.seconds
    measured = f"{audit_seconds:.1f} s, {ratio:.1f} times"
    report("Audit's time", "at most 20 times the baseline", measured, ratio <= 20)


def memory_figures(server, polls, busy_polls):
    history = new_history(server)
    measured, peak = measure_memory(history, polls)
    report("Memory, 20,000 active rows", "100 MB, level", measured, peak <= 100)
    history.add_runs(180_000, "running")
    measured, peak = measure_memory(history, busy_polls)
    report("Memory, 200,000 active rows", "200 MB, level", measured, peak <= 200)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("time", "memory"))
    parser.add_argument("--polls", type=int, default=10_000, help="at 20,000 active rows")
    parser.add_argument("--busy-polls", type=int, default=10_000, help="at 200,000 active rows")
    options = parser.parse_args()
    with start_server("mysql-8.0", SERVER_OPTIONS) as server:
        print(f"{server.flavor}, {os.cpu_count()} cores")
        if options.only != "memory":
            time_figures(server)
        if options.only != "time":
            memory_figures(server, options.polls, options.busy_polls)


if __name__ == "__main__":
    main()
