"""Unmodified Airflow loses rows through its own trigger clean-up. The watchdog names them all."""

from collections import Counter

import pytest

from tests.e2e.parking import park_triggers
from tests.e2e.watcher import LOST, key_of

pytestmark = pytest.mark.timeout(1800)

DAG_FILES = ["race.py", "parking.py"]
POLL_INTERVAL = "5s"
RUNS = 3
EVERY_ROW = [
    *((task_id, -1) for task_id in ("start", "inner", "child", "merge")),
    *((f"leaf_{n}", -1) for n in range(4)),
    *(("shard", n) for n in range(3)),
]


def test_exactly_the_rows_that_airflow_lost_are_reported_and_come_back(airflow, watchdog):
    park_triggers(airflow)
    airflow.set_knob("deferrals", 2)
    runs = [airflow.trigger("race", f"run_{n}") for n in range(RUNS)]
    states = [run.ended() for run in runs]
    missing = {("race", run.run_id, *key) for run in runs for key in EVERY_ROW - run.rows().keys()}
    watchdog.catch_up()
    incidents = watchdog.incidents(LOST)
    still_lost = [each for each in incidents if each["status"] == "open"]
    print(f"Runs ended {states}; Airflow lost {len(missing)} of {RUNS * len(EVERY_ROW)} rows.")
    print(f"Reported: {Counter((each['cause'], each['outcome']) for each in incidents)}")
    print(f"Deadlocks: {Counter(each['group'] for each in watchdog.incidents('deadlock'))}")
    print(f"Components that exited: {airflow.restarts}")

    assert missing, "Airflow lost no row this time, so nothing was shown: run it again"
    assert sorted(map(key_of, still_lost)) == sorted(missing)
    assert {(each["confidence"], each["cause"]) for each in still_lost} == {
        ("confirmed", "trigger_cascade")
    }
    # Airflow makes a lost index again while one of its siblings has yet to start.
    assert {each["task_id"] for each in incidents if each not in still_lost} <= {"shard"}
    assert sorted(map(key_of, watchdog.audit())) == sorted(missing)
    assert watchdog.incidents("orphaned_trigger") == []

    airflow.set_knob("deferrals", 0)
    for run in runs:
        while lost := sorted(EVERY_ROW - run.rows().keys()):
            key = ("race", run.run_id, *lost[0])
            watchdog.follow_recovery(watchdog.current(watchdog.loss(key)))
            run.ended()
            watchdog.loss(key, status="resolved")
            watchdog.catch_up()
        assert run.rows() == dict.fromkeys(EVERY_ROW, "success")
    assert watchdog.metric("open_vanished_task_instances") is None
