"""Polls, memory and audit at production size, beside the count that people run today."""

import argparse
import os
import time
from functools import partial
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
from benchmarks.storm import storm_figures
from tests.support.airflow_db import Airflow
from tests.support.history import ROWS_PER_RUN, History
from tests.support.large import rows_read
from ti_watchdog.incident import Kind

BASELINE = "SELECT dag_id, run_id, COUNT(*) FROM task_instance GROUP BY dag_id, run_id"
# What no poll can do without: each active run's count, the rows in flight, and the deferrals.
FLOOR = (
    """SELECT SUM((SELECT COUNT(*) FROM task_instance ti {by_run}
                   WHERE ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id))
       FROM dag_run dr WHERE dr.state = 'running'""",
    "SELECT SUM(trigger_id) FROM task_instance {by_state} WHERE state = 'deferred'",
    "SELECT COUNT(*) FROM task_instance {by_state} WHERE state IN ('queued', 'running')",
    'SELECT MAX(triggerer_id) FROM "trigger"',
)
CHECKS = "vanished", "triggers", "deadlocks", "incomplete"
SAMPLES = 60  # Whole rounds of the reviews and of the active runs' turns.
POLLS_PER_ROUND_OF_ENDED_RUNS = 54
# The interval sets the share of the runs that have a turn, and how many polls make a review.
# On PostgreSQL the looks for deadlocks between two polls would fill the interval.
SETTINGS = {"poll": {"interval": "5s"}, "deadlocks": {"storm_interval": "0s"}}
LEVEL = 1.02  # Memory that grows by no more than this in the second half of a run.
OTHER_SITES = {
    ("postgresql", "3.3.1"): 5,
    ("mariadb-10.11", "3.3.1"): None,
    ("mysql-8.0", "2.11.2"): None,
    ("postgresql", "2.11.2"): None,
    ("mysql-8.0", "3.4.1"): None,
    ("postgresql", "3.4.1"): None,
}
"""Each with how many times faster than the baseline a poll should be."""


class Cost(NamedTuple):
    rows: float
    seconds: float

    def __str__(self):
        return f"{self.rows:,.0f} rows read, {self.seconds * 1000:,.1f} ms"


def send_the_floor(watch):
    with watch.database.reading() as source:
        schema = source.schema
        started = time.perf_counter()
        for sql in FLOOR:
            source.rows(
                sql.format(by_run=schema.using("ti_dag_run"), by_state=schema.using("ti_state"))
            )
        return time.perf_counter() - started


def measure_polls(history, label, goal=None, warm_up=0):
    """Means. A poll is all four checks, one after the other, with their writes to the store."""
    airflow, by_check = history.airflow, {name: [] for name in CHECKS}
    history.analyse()
    with polled_by_hand(airflow.database.reader_url, **SETTINGS) as watch:

        def poll():
            for name, times in by_check.items():
                times.append(seconds_of(partial(watch.poll, name)))

        def cost_of(work):
            before = rows_read(airflow, watch)
            seconds = seconds_of(work)
            return Cost(rows_read(airflow, watch) - before, seconds)

        first, polls, baselines, floors = cost_of(poll), [], [], []
        while not watch.store.saved("incomplete", "swept"):  # Like the audit, it is no poll's work.
            watch.poll("incomplete")
        for _ in range(warm_up):
            watch.poll()
        for _ in range(SAMPLES):
            history.step()
            polls.append(cost_of(poll))
            baselines.append(cost_of(lambda: airflow.sql(BASELINE)))
            floors.append(send_the_floor(watch))
        assert not watch.incidents() + watch.incidents(Kind.INCOMPLETE)
    poll_cost, baseline = (Cost(*map(mean, zip(*each, strict=True))) for each in (polls, baselines))
    shares = ", ".join(f"{name} {mean(times[1:]) * 1000:,.1f}" for name, times in by_check.items())
    print(f"{label}\n  poll: {poll_cost} ({shares}); the first: {first}")
    print(f"  baseline: {baseline}; floor: {mean(floors) * 1000:,.1f} ms", flush=True)
    faster = baseline.seconds / poll_cost.seconds
    if goal:
        report(
            label, f"{goal} times faster than the baseline", f"{faster:.1f} times", faster >= goal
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
    halfway, late = tenths[(len(tenths) - 1) // 2], median(own[-tenth:])
    report(
        f"Memory, {len(history.active) * ROWS_PER_RUN:,} active rows",
        f"{goal} MB, level",
        f"peak {peak:.0f} MB; its own {halfway:.1f} MB halfway, {late:.1f} after {polls:,} polls",
        peak <= goal and late <= halfway * LEVEL,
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


def with_ten_times_the_history(history, site, goal):
    small, _ = measure_polls(history, f"{site}: 100,000 rows of history")
    history.add_runs(900_000, "success", days_old=30)
    large, baseline = measure_polls(history, f"{site}: 1,000,000 rows of history", goal)
    growth = large.rows / small.rows - 1
    figure = f"Rows read with ten times the history, {site}"
    report(figure, "at most 10% more", f"{growth:+.1%}", growth <= 0.1)
    return large, baseline


def time_figures(mysql):
    history = new_history(mysql)
    large, baseline = with_ten_times_the_history(history, "mysql-8.0, Airflow 3.3.1", goal=10)
    audit = measure_audit(history.airflow.database.reader_url)
    assert not audit.losses
    polls, seconds = measure_latency(history)
    history.add_runs(180_000, "running")
    busy, _ = measure_polls(history, "200,000 active rows", goal=2)

    fewer = baseline.rows / large.rows
    report("Rows read against the baseline", "25 times fewer", f"{fewer:.1f} times", fewer >= 25)
    slower = busy.seconds / large.seconds
    report("Ten times the active rows", "at most 12 times", f"{slower:.1f} times", slower <= 12)
    report("Loss to metric", "at most two polls", f"{polls} at most, {seconds:.1f} s", polls <= 2)
    report("Audit's memory", "under 150 MB", f"{audit.megabytes:.0f} MB", audit.megabytes < 150)
    ratio = audit.seconds / baseline.seconds
    measured = f"{audit.seconds:.1f} s, {ratio:.1f} times"
    report("Audit's time", "at most 20 times the baseline", measured, ratio <= 20)


def a_busy_day(mysql):
    """Its runs take turns. In their first round they are also searched for losses."""
    history = new_history(mysql)
    history.add_runs(200_000, "success")
    label = "200,000 rows in runs that have ended today"
    measure_polls(history, label, warm_up=POLLS_PER_ROUND_OF_ENDED_RUNS)


def other_sites(releases):
    for (flavor, release), goal in OTHER_SITES.items():
        if release not in releases:
            continue
        with server(flavor) as started:
            history = new_history(started, release)
            with_ten_times_the_history(history, f"{flavor}, Airflow {release}", goal)
            history.airflow.tables.close()


def memory_figures(mysql, polls, busy_polls):
    history = new_history(mysql)
    measure_memory(history, polls, goal=100)
    history.add_runs(180_000, "running")
    measure_memory(history, busy_polls, goal=200)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("time", "sites", "shapes", "storm", "memory"))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    releases = sorted({release for _, release in OTHER_SITES})
    parser.add_argument("--releases", nargs="+", choices=releases, default=releases)
    parser.add_argument("--storm-runs", type=int, default=5000)
    parser.add_argument("--polls", type=int, default=10_000, help="at 20,000 active rows")
    parser.add_argument("--busy-polls", type=int, default=10_000, help="at 200,000 active rows")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores")
    if options.only in (None, "time"):
        with server() as mysql:
            time_figures(mysql)
        with server() as mysql:
            a_busy_day(mysql)
    if options.only in (None, "sites"):
        other_sites(options.releases)
    if options.only in (None, "shapes"):
        shape_figures(options.shapes)
    if options.only in (None, "storm"):
        storm_figures(options.storm_runs)
    if options.only in (None, "memory"):
        with server() as mysql:
            memory_figures(mysql, options.polls, options.busy_polls)


if __name__ == "__main__":
    main()
