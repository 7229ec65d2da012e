"""Each release's own clean-ups, raced on each server. This is the table of docs/guard.md."""

import re
import threading

from tests.guard.marks import ONE_OF_EACH_FORM, every_release_and, only
from tests.support.cleanups import PROCESSES
from tests.support.daemon import doctor
from tests.support.processes import wait_for

LOSE_ROWS_ON_MYSQL = {
    "3.2.2": {"scheduler"},
    "3.3.0": {"scheduler"},
    "3.3.1": {"triggerer", "scheduler"},
    "3.3.2": {"triggerer", "scheduler"},
    "3.4.0": {"scheduler"},
    "3.4.1": {"scheduler"},
}
# A racing delete takes about one row in four of these.
DEFERRALS = 200


def loses_rows(site, airflow, process):
    before, tasks = site.lost(), site.add_tasks("running", [None] * DEFERRALS)
    with airflow.looping(process) as errors:
        site.defer_all(tasks)
    assert [error for error in errors if error and "Deadlock" not in error] == []
    return site.lost() > before


def collision(site, airflow, process):
    """The clean-up starts in the middle of a transaction that wakes two deferred tasks."""
    first, second = site.add_tasks("deferred", site.add_triggers(2))
    before = site.deadlocks()
    site.lock(first)
    site.set(second, commit=False, state="scheduled", trigger_id=None)
    errors, waits = [], site.server.row_lock_waits()
    cleaning = threading.Thread(target=lambda: errors.append(airflow.attempt(process)))
    cleaning.start()
    wait_for(
        lambda: errors or site.server.row_lock_waits() > waits, "its end or its wait", pause=0.01
    )
    site.wake_all([first])
    cleaning.join()
    if site.deadlocks() > before:
        return "deadlock"
    return "wait" if site.server.row_lock_waits() > waits else None


def blamed(findings, pattern):
    return set(re.findall(pattern, findings["trigger_cascade_exposure"]["detail"]))


def is_exposed(findings, fault):
    verdict = findings[f"{fault}_exposure"]["detail"].partition(":")[0]
    return {"Exposed": True, "Possibly exposed": None, "Not exposed": False}[verdict]


@every_release_and("mysql-8.4", "mysql-9", "mariadb-10.11", "postgresql", usually=ONE_OF_EACH_FORM)
def test_doctor_says_what_the_race_shows(site, unguarded, release, flavor):
    site, is_mysql = site(flavor), flavor.startswith("mysql")
    database = site.database
    unguarded.connect(database)
    by_release = doctor(database.reader_url, "--airflow-release", release)[1]

    processes = PROCESSES if release >= "3.1" else PROCESSES[:1]
    # So that the server plans as it does in service, where few rows have a trigger.
    site.park(50)
    site.add_tasks("success", [None] * 3000)
    site.analyze()
    collisions = [collision(site, unguarded, process) for process in processes]
    # The scheduler's race needs the plan for many triggers and a short history.
    site.airflow.sql("DELETE FROM task_instance WHERE state = 'success'")
    site.park(1000)
    site.analyze()
    exposed = LOSE_ROWS_ON_MYSQL.get(release, set()) if is_mysql else set()
    losing = {
        process
        for process in processes
        # A race can miss, so one that should take a row gets more chances.
        if any(loses_rows(site, unguarded, process) for _ in range(3 if process in exposed else 1))
    }
    observed = doctor(database.reader_url)[1]

    assert losing == exposed
    if flavor == "postgresql":
        assert not any(collisions)
    else:
        # Whether the scheduler's wait ends in a deadlock depends on the server's plan.
        assert (collisions[0], all(collisions)) == ("deadlock", True)
    for findings in (by_release, observed):
        assert is_exposed(findings, "trigger_cascade") == bool(losing)
        # On PostgreSQL it is other statements that deadlock.
        assert is_exposed(findings, "deadlock") is (any(collisions) or None)
    assert blamed(by_release, r"by the release, the (\w+)'s delete races") == losing
    assert blamed(observed, r"the (\w+)'s racing delete ran") == losing
    if is_mysql:
        assert observed["statement_digests"]["level"] == "ok"
        assert not blamed(observed, "by the release")


@only(*ONE_OF_EACH_FORM)
def test_postgresql_has_no_deadlock_while_tasks_defer_wake_and_time_out(site, unguarded):
    site = site("postgresql")
    site.park(1000)
    tasks = site.add_tasks("running", [None] * DEFERRALS)

    with unguarded.connect(site.database).looping(*PROCESSES) as errors:
        site.defer_all(tasks)
        site.wake_all(tasks)

    assert (site.deadlocks(), set(errors), site.lost()) == (0, {None}, 0)
