"""A run is read over many queries. Whatever Airflow does between two, the verdict is the same."""

import itertools

import pytest

from tests.support.marks import at_full_size
from tests.support.queries import queries
from ti_watchdog.vanished.read import rows


def produce_and_expand(run):
    run.produce("make", 5)
    run.expand("wait", 5)


def produce_more(run):
    run.clear("make")
    for index in range(3):
        run.clear("wait", index)
    produce_and_expand(run)
    run.succeed("wait")


def finish(run):
    run.succeed()
    run.finish()


def add_the_row_again(run):
    run.add_rows([("publish", -1)])
    run.succeed("publish")


BEFORE_EXPANSION = {"expand": produce_and_expand}
AFTER_EXPANSION = {
    "produce more": produce_more,
    "retry": lambda run: run.retry("wait", 1),
    "clear": lambda run: run.clear("wait", 0),
    "finish": finish,
    "delete": lambda run: run.delete(),
    "bring back": add_the_row_again,
}
OPERATIONS = BEFORE_EXPANSION | AFTER_EXPANSION


def at_each_query(airflow, operation, read):
    """A run that has lost `publish`, with the operation before a later query each time."""
    for place in itertools.count():
        run = airflow.start_run("mapped")
        if operation in AFTER_EXPANSION:
            run.produce("make", 3)
            run.expand("wait", 3)
            run.set("wait", "success", 0)
            run.set("wait", "running", 1)

        def act(sent, sql, run=run, place=place):
            if len(sent) == place:
                airflow.together(lambda: OPERATIONS[operation](run))

        sent, found = read(run, act)
        if len(sent) <= place:
            assert place > 15
            return
        yield found
        if operation != "delete":
            run.delete()


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(rows, "ROWS_PER_PIECE", 2)


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("release", ["2.11.2", "3.3.1", at_full_size("3.4.1")])
@pytest.mark.parametrize("others", [0, 1], ids=["alone", "in a group"])
def test_a_poll_accuses_only_the_lost_row(stage, release, operation, others):
    airflow, watch = stage("sqlite", release)

    def read(run, act):
        group = [run, *(airflow.start_run("mapped") for _ in range(others))]
        watch.poll()
        for each in group:
            each.delete_row("publish")
        with queries(act) as sent:
            watch.poll()
        for each in group[1:]:
            assert watch.lost()[each.run_id, "publish", -1] == "confirmed"
            each.delete()
        watch.poll()
        return sent, [each for each in watch.incidents() if each.run_id == run.run_id]

    for incidents in at_each_query(airflow, operation, read):
        assert {each.task_id for each in incidents} <= {"publish"}
        still_lost = [each.confidence for each in incidents if each.status == "open"]
        assert still_lost == ([] if operation in ("delete", "bring back") else ["confirmed"])


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_audit_accuses_only_the_lost_row(stage, operation):
    airflow, watch = stage("sqlite")

    def read(run, act):
        run.delete_row("publish")
        with queries(act) as sent:
            lost, unjudged = watch.audit()
        return sent, ([task for _, task, _ in lost], unjudged)

    for tasks, unjudged in at_each_query(airflow, operation, read):
        assert not unjudged
        assert tasks == ["publish"] or (not tasks and operation in ("delete", "bring back"))
