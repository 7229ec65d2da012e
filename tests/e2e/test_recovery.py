"""Each incident's own commands bring the work back, and re-run only what they say."""

import threading
import time

import pytest

DAG_FILES = ["recovery.py"]
POLL_INTERVAL = "1s"
# A task that is cleared or restored sooner is failed by the late report on its previous try.
EXECUTOR_LAG_SECONDS = 7
NO_FAILED_TASK = "failed_without_failed_task"
DOWNSTREAM = [("child", -1), ("merge", -1), ("last", -1)]

# What the trigger clean-up does in the race. The foreign key takes the task instance with it.
DELETE_TRIGGER = """
DELETE `trigger` FROM `trigger` JOIN task_instance ON trigger_id = `trigger`.id
WHERE dag_id = :dag AND run_id = :run AND task_id = :task
"""


def lose(airflow, dag_id, run_id, indexes=(-1,), also_hold=(), also_lose=None):
    run = airflow.trigger(dag_id, run_id, hold=[*(("victim", n) for n in indexes), *also_hold])
    airflow.wait(
        lambda: (
            list(run.rows().values()).count("deferred") == len(indexes) + len(also_hold)
            and not {"scheduled", "queued", "running"} & set(run.rows().values())
        ),
        "only deferred tasks to be left",
    )
    assert airflow.query(DELETE_TRIGGER, dag=dag_id, run=run_id, task="victim") == len(indexes)
    if also_lose:
        assert airflow.query(DELETE_TRIGGER, dag=dag_id, run=run_id, task=also_lose) == 1
    run.let_go()
    return run


def assert_recovers(watchdog, run, incident, indexes=(-1,)):
    before = run.work_done()
    time.sleep(EXECUTOR_LAG_SECONDS)

    watchdog.follow_recovery(incident)

    assert run.ended() == "success"
    assert set(run.rows().values()) == {"success"}
    since = run.work_done() - before
    for index in indexes:
        assert since["victim", index] == 1
        afterwards = run.journal()[run.journal().index(("victim", index)) :]
        assert run.rows().keys() & {("child", index), *DOWNSTREAM} <= set(afterwards)
        watchdog.loss((run.dag_id, run.run_id, "victim", index), resolution="row_back")
    ran_twice = {task if n == -1 else f"{task}[{n}]" for task, n in since.keys() & before.keys()}
    announced = set(incident["evidence"]["recovery"]["reruns"])
    # A task that is named without an index stands for all its indexes.
    assert {key if key in announced else key.partition("[")[0] for key in ran_twice} == announced


@pytest.mark.parametrize(
    ("dag_id", "indexes", "outcome", "ran_without", "stranded"),
    [
        ("leaf", [-1], "silent_success", [], []),
        ("inner", [-1], NO_FAILED_TASK, [], ["child", "last"]),
        ("stranded", [-1], "stranded", [], ["child", "last"]),
        ("mapped", [1], "silent_success", ["last", "merge"], []),
        ("mapped", [2], "silent_success", ["last", "merge"], []),
        ("mapped", [0, 2], "silent_success", ["last", "merge"], []),
    ],
    ids=["leaf", "inner", "stranded", "middle index", "last index", "two indexes"],
)
def test_recovery(request, airflow, watchdog, dag_id, indexes, outcome, ran_without, stranded):
    run = lose(airflow, dag_id, request.node.callspec.id.replace(" ", "_"), indexes)

    key = (dag_id, run.run_id, "victim", indexes[0])
    incident = watchdog.loss(key, outcome=outcome, confidence="confirmed", cause="trigger_cascade")

    impact = incident["evidence"]["impact"]
    assert sorted(impact["ran_without_upstream"]) == ran_without
    assert sorted(impact["stranded"]) == stranded
    assert_recovers(watchdog, run, incident, indexes)


def test_the_steps_wait_for_a_run_that_is_still_at_work(airflow, watchdog):
    run = lose(airflow, "busy", "busy", also_hold=[("slow", -1)])
    incident = watchdog.loss(("busy", "busy", "victim", -1), outcome="run_active")
    threading.Timer(EXECUTOR_LAG_SECONDS + 5, run.clear, ["slow"]).start()

    assert_recovers(watchdog, run, incident)


def test_a_stranded_run_that_someone_has_marked_failed(airflow, watchdog):
    """That skips the waiting tasks, and a recovery that left them so would end green."""
    run = lose(airflow, "stranded", "marked")
    run.mark("failed")

    incident = watchdog.loss(("stranded", "marked", "victim", -1), outcome=NO_FAILED_TASK)

    assert_recovers(watchdog, run, incident)


def test_an_index_of_a_mapped_group(airflow, watchdog):
    run = lose(airflow, "grouped", "grouped", indexes=[1])

    def is_at_rest():
        incident = watchdog.loss(("grouped", "grouped", "victim", 1))
        return incident["outcome"] != "run_active" and incident

    assert_recovers(watchdog, run, airflow.wait(is_at_rest, "an outcome"), [1])


def test_one_incidents_steps_mend_every_hole_of_its_run(airflow, watchdog):
    """Airflow restores both rows at once, so what ran past either must run again."""
    run = lose(airflow, "two_holes", "two_holes", also_hold=[("other", -1)], also_lose="other")

    incident = watchdog.loss(("two_holes", "two_holes", "other", -1), outcome="silent_success")

    assert_recovers(watchdog, run, incident)


def test_airflow_itself_restores_a_runs_only_row(airflow, watchdog):
    """No row names the latest DAG version, so the scheduler takes the DAG for changed."""
    run = lose(airflow, "only_task", "only_task")

    watchdog.loss(("only_task", "only_task", "victim", -1), outcome="recreated", status="resolved")

    assert list(run.rows()) == [("victim", -1)]


def test_a_run_id_is_never_run_as_a_command(airflow, watchdog):
    run = lose(airflow, "stranded", 'it\'s "a" $(echo b) `echo c` 100% #1; ü?')

    incident = watchdog.loss(("stranded", run.run_id, "victim", -1), outcome="stranded")

    assert_recovers(watchdog, run, incident)
