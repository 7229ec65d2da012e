"""Polls, memory and audit at production size, beside the count that people run today."""

import argparse
import os
import time
from statistics import mean, median
from typing import NamedTuple

from benchmarks.large_sites import SHAPES, shape_figures
from benchmarks.measuring import (
    has_lost,
    measure_audit,
    megabytes,
    polled_by_hand,
    polls_begun,
    report,
    running_daemon,
    seconds_of,
    server,
    waits_for,
)
from tests.support.airflow_db import Airflow
from tests.support.history import ROWS_PER_RUN, History
from tests.support.large import rows_read
from ti_watchdog.incident import Kind

BASELINE = "SELECT dag_id, run_id, COUNT(*) FROM task_instance GROUP BY dag_id, run_id"
SAMPLES = 41
LEVEL = 1.05  # Memory that grows by no more than this over a run.
OTHER_SITES = (
    ("postgresql", "3.3.1"),
    ("mysql-8.0", "2.11.2"),
    ("postgresql", "2.11.2"),
    ("mysql-8.0", "3.4.1"),
    ("postgresql", "3.4.1"),
)


class Cost(NamedTuple):
    rows: float
    seconds: float

    def __str__(self):
        return f"{self.rows:,.0f} rows read, {self.seconds * 1000:,.1f} ms"


def measure_polls(history, label, samples=SAMPLES):
    """Medians. A poll is all four checks, one after the other, with their writes to the store."""
    airflow, alone, incomplete = history.airflow, [], []
    history.analyse()
    # The interval sets how many polls review the deferrals.
    with polled_by_hand(airflow.database.reader_url, poll={"interval": "5s"}) as watch:

        def poll():
            alone.append(seconds_of(watch.poll))
            watch.poll("triggers", "deadlocks")
            incomplete.append(seconds_of(lambda: watch.poll("incomplete")))

        def cost_of(work):
            before = rows_read(airflow, watch)
            seconds = seconds_of(work)
            return Cost(rows_read(airflow, watch) - before, seconds)

        first, polls, baselines = cost_of(poll), [], []
        while not watch.store.saved("incomplete", "swept"):  # Like the audit, it is no poll's work.
            watch.poll("incomplete")
        for _ in range(samples):
            history.step()
            polls.append(cost_of(poll))
            baselines.append(cost_of(lambda: airflow.sql(BASELINE)))
        assert not watch.incidents() + watch.incidents(Kind.INCOMPLETE)
    poll_cost, baseline = (
        Cost(*map(median, zip(*costs, strict=True))) for costs in (polls, baselines)
    )
    print(f"{label}\n  poll: {poll_cost} (the first: {first})")
    mean_cost = Cost(*map(mean, zip(*polls, strict=True)))
    print(f"  the mean, which counts the reviews of deferrals: {mean_cost}")
    print(f"  of the median, the check for lost rows: {median(alone) * 1000:,.1f} ms")
    print(f"  baseline: {baseline}", flush=True)
    added = mean(incomplete[1:])
    share = added / (mean_cost.seconds - added)
    measured = f"{added * 1000:,.1f} ms, {share:.1%}"
    report(
        f"The check for incomplete runs, {label}", "adds a tenth at most", measured, share <= 0.1
    )
    return poll_cost, baseline


def measure_memory(history, polls, goal):
    """The real process, polling as fast as it can under load, and scraped now and then."""
    airflow = history.airflow
    history.step()
    with running_daemon(airflow, "50ms") as daemon:
        # Apart, as the kernel may take back pages of libraries, which would hide a leak.
        first, pid, own, libraries = polls_begun(airflow), daemon.process.pid, [], []
        while (done := polls_begun(airflow) - first) < polls:
            history.step()
            time.sleep(1)  # Leaves the machine to the daemon.
            if done >= len(own) * polls / 100:
                daemon.get("/metrics")
                own.append(megabytes(pid, "RssAnon"))
                libraries.append(megabytes(pid, "RssFile"))
        assert not daemon.events("incident")
        peak = max(megabytes(pid), max(own) + max(libraries))
    tenth = max(len(own) // 10, 1)
    tenths = [median(own[start : start + tenth]) for start in range(0, len(own), tenth)]
    print(f"Without libraries, by tenths of the run: {' '.join(f'{mb:.1f}' for mb in tenths)}")
    early, late = tenths[min(1, len(tenths) - 1)], median(own[-tenth:])
    report(
        f"Memory, {len(history.active) * ROWS_PER_RUN:,} active rows",
        f"{goal} MB, level",
        f"peak {peak:.0f} MB; its own {early:.1f} MB early, {late:.1f} MB after {polls:,} polls",
        peak <= goal and late <= early * LEVEL,
    )


def measure_latency(history, losses=10):
    """The most polls that began, and the most seconds that passed, before the metric showed one."""
    victims, waits = list(history.active)[-losses:], []
    history.step()
    with running_daemon(history.airflow) as daemon:
        for count, run in enumerate(victims, 1):
            history.step()
            time.sleep(history.random.uniform(0, 5))
            history.lose_a_row(run)
            waits += waits_for(history.airflow, has_lost(daemon, count))
    for run in victims:
        history.delete_and_replace(run)
    return max(wait.polls for wait in waits), max(wait.seconds for wait in waits)


def new_history(server, release="3.3.1"):
    history = History(Airflow(server.create_database(release)))
    history.add_runs(100_000, "success", days_old=3)
    history.add_runs(20_000, "running")
    return history


def with_ten_times_the_history(history, site, samples=SAMPLES):
    small, _ = measure_polls(history, f"{site}: 100,000 rows of history", samples)
    history.add_runs(900_000, "success", days_old=30)
    large, baseline = measure_polls(history, f"{site}: 1,000,000 rows of history", samples)
    growth = large.rows / small.rows - 1
    figure = f"Rows read with ten times the history, {site}"
    report(figure, "at most 10% more", f"{growth:+.1%}", growth <= 0.1)
    return large, baseline


def time_figures(mysql):
    history = new_history(mysql)
    large, baseline = with_ten_times_the_history(history, "mysql-8.0, Airflow 3.3.1")
    audit = measure_audit(history.airflow.database.reader_url)
    assert not audit.losses
    polls, seconds = measure_latency(history)
    history.add_runs(180_000, "running")
    busy, _ = measure_polls(history, "200,000 active rows")

    fewer, faster = baseline.rows / large.rows, baseline.seconds / large.seconds
    report("Rows read against the baseline", "25 times fewer", f"{fewer:.1f} times", fewer >= 25)
    report("Poll time against the baseline", "10 times faster", f"{faster:.1f} times", faster >= 10)
    slower = busy.seconds / large.seconds
    report("Ten times the active rows", "at most 12 times", f"{slower:.1f} times", slower <= 12)
    report("Loss to metric", "at most two polls", f"{polls} at most, {seconds:.1f} s", polls <= 2)
    report("Audit's memory", "under 150 MB", f"{audit.megabytes:.0f} MB", audit.megabytes < 150)
    ratio = audit.seconds / baseline.seconds
    measured = f"{audit.seconds:.1f} s, {ratio:.1f} times"
    report("Audit's time", "at most 20 times the baseline", measured, ratio <= 20)


def other_sites():
    for flavor, release in OTHER_SITES:
        with server(flavor) as started:
            history = new_history(started, release)
            with_ten_times_the_history(history, f"{flavor}, Airflow {release}", samples=15)
            history.airflow.tables.close()


def memory_figures(mysql, polls, busy_polls):
    history = new_history(mysql)
    measure_memory(history, polls, goal=100)
    history.add_runs(180_000, "running")
    measure_memory(history, busy_polls, goal=200)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("time", "sites", "shapes", "memory"))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--polls", type=int, default=10_000, help="at 20,000 active rows")
    parser.add_argument("--busy-polls", type=int, default=10_000, help="at 200,000 active rows")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores")
    if options.only in (None, "time"):
        with server() as mysql:
            time_figures(mysql)
    if options.only in (None, "sites"):
        other_sites()
    if options.only in (None, "shapes"):
        shape_figures(options.shapes)
    if options.only in (None, "memory"):
        with server() as mysql:
            memory_figures(mysql, options.polls, options.busy_polls)


if __name__ == "__main__":
    main()
