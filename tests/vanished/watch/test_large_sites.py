"""The shapes of `make bench`, small, and measured by what is read and not by the clock."""

import json

import pytest

from tests.support import large
from tests.support.airflow_db import operators, shaped
from tests.support.history import History
from tests.support.marks import at_full_size
from tests.support.queries import documents_among, queries
from tests.support.wire import Wire
from ti_watchdog.checks import INCIDENTS_PER_BATCH
from ti_watchdog.delivery.log import IncidentLog
from ti_watchdog.errors import ReadTimeoutError, UnreachableError
from ti_watchdog.metadb import versions
from ti_watchdog.vanished import audit
from ti_watchdog.vanished.detect.judge import LOG_TOO_LONG
from ti_watchdog.vanished.read import events, rows
from ti_watchdog.vanished.watch import poll, turns

LOST = large.task_in(1, 1)
SERVERS = ["mysql-8.0", "postgresql"]


@pytest.fixture
def one_step_a_poll(monkeypatch):
    """As on a server so slow that a poll has no time left after its first step."""
    monkeypatch.setattr(poll, "SHARE_OF_INTERVAL", -1)
    monkeypatch.setattr(poll, "LEAST_SECONDS", -1)
    monkeypatch.setattr(turns, "TURN_SECONDS", -1)


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (rows, poll, audit):
        monkeypatch.setattr(module, "ROWS_PER_PIECE", 50)
    monkeypatch.setattr(audit, "ROWS_PER_BATCH", 100)
    monkeypatch.setattr(events, "EVENTS_PER_PAGE", 70)


def restless_run(airflow, name="restless"):
    airflow.publish(name, large.layered(airflow, layers=3, width=10))
    return airflow.start_run(name, name)


def polls_until(watch, holds, most=500):
    for polls in range(1, most):
        watch.poll()
        if holds():
            return polls
    pytest.fail(f"not after {most} polls")


def test_versions_with_one_structure_are_built_once(stage, monkeypatch):
    airflow, watch = stage()
    run = restless_run(airflow)
    large.spread_over_versions(run, 20)
    run.cascade(LOST)
    built, build = [], versions._tasks
    monkeypatch.setattr(versions, "_tasks", lambda *each: built.append(1) or build(*each))
    watch.poll()

    assert watch.lost() == {("restless", LOST, -1): "confirmed"}
    assert len(built) == 1
    assert watch.audit() == (watch.lost(), {})


def test_a_version_that_differs_is_not_taken_for_the_one_before(airflow):
    document, parser = large.layered(airflow, layers=2, width=2), versions.DagParser()
    first = parser.parse(json.dumps(document), None)
    operators(document)[LOST].update(trigger_rule="all_done", end_date=1000.0)
    second = parser.parse(json.dumps(document), None)

    assert [each.tasks[LOST].trigger_rule for each in (first, second)] == [
        "all_success",
        "all_done",
    ]
    assert [each.runs_on(LOST, airflow.now()) for each in (first, second)] == [True, False]


@pytest.mark.parametrize("argument", ['"\\ud800"', "[" * 300 + "]" * 300], ids=["text", "depth"])
def test_an_argument_that_the_fast_decoder_refuses_hides_no_task(argument):
    document = '{"dag": {"tasks": [{"task_id": "wait", "op_args": ' + argument + "}]}}"
    assert list(versions.DagParser().parse(document, None).tasks) == ["wait"]


def test_what_one_poll_read_of_the_versions_the_next_does_not_read_again(stage, one_step_a_poll):
    airflow, watch = stage()
    run = restless_run(airflow)
    large.spread_over_versions(run, 15)
    run.cascade(LOST)
    with queries() as sent:
        assert polls_until(watch, watch.lost) > 15

    assert documents_among(sent) == 15


def test_slow_runs_do_not_keep_a_small_one_waiting(stage, one_step_a_poll):
    airflow, watch = stage()
    slow = [restless_run(airflow, f"restless_{number}") for number in range(4)]
    small = airflow.start_run("chain", "small")
    polls_until(watch, lambda: watch.readings["longest_verdict_wait_seconds"] == {(): 0})
    for run in slow:
        large.spread_over_versions(run, 25)
        run.cascade(LOST)
    watch.poll()
    small.cascade("wait")

    polls_until(watch, watch.lost)
    assert watch.lost() == {("small", "wait", -1): "confirmed"}
    assert watch.readings["longest_verdict_wait_seconds"][()] > 0
    polls_until(watch, lambda: len(watch.lost()) == 5)


@pytest.mark.parametrize("release", ["2.11.2", "3.3.1", "3.4.1"])
@pytest.mark.parametrize("flavor", ["sqlite", *SERVERS])
def test_a_large_run_is_read_in_pieces(stage, small_pieces, flavor, release):
    airflow, watch = stage(flavor, release)
    run = large.mapped_run(airflow, 300, "large")
    watch.poll()
    run.cascade("wait", 150)
    for index in (0, 49, 50, 299):
        run.delete_row("wait", index)
    with queries() as sent:
        watch.poll()

    lost = {("large", "wait", index): "confirmed" for index in (0, 49, 50, 150, 299)}
    assert watch.lost() == lost
    assert watch.audit() == (lost, {})
    assert {each.evidence["log_events"][0]["event"] for each in watch.incidents()} == {"running"}
    assert sum("BETWEEN :first AND :last" in sql for sql in sent) > 300 / 50
    assert watch.store.saved("vanished", f"rows/{run.id}")["rows"].count("wait") == 295


def test_a_piece_that_times_out_is_read_again_in_smaller_ones(stage):
    airflow, watch = stage()
    run = large.mapped_run(airflow, 1200, "large")
    run.cascade("wait", 600)

    def time_out_on_a_whole_run(sent, sql):
        if sql.startswith("\nSELECT dr.id, (SELECT"):
            raise ReadTimeoutError("too slow")

    with queries(time_out_on_a_whole_run):
        watch.poll()
        assert watch.audit() == (watch.lost(), {})
    assert watch.lost() == {("large", "wait", 600): "confirmed"}


def test_open_losses_cost_a_quiet_poll_one_query_and_fit_in_a_line(stage):
    airflow, watch = stage()
    watch.store.outbox.register(["stdout"])
    run = large.run_of_layers(airflow, layers=3, width=250)
    watch.poll()
    with queries() as with_none:
        watch.poll()
    large.lose_the_first_layer(run)
    watch.poll()
    with queries() as with_losses:
        watch.poll()
    lines = []
    IncidentLog(lines.append, lines_per_group=10).deliver(watch.store.outbox.pending("stdout", 999))

    assert len(watch.lost()) == len(lines) == 250
    assert len(with_losses) == len(with_none) + 1
    assert max(len(line.encode()) for line in lines) < 16_384


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_mass_loss_shows_before_it_is_stored(stage, one_step_a_poll, is_restarted):
    airflow, watch = stage()
    lost = 3 * INCIDENTS_PER_BATCH
    large.mapped_run(airflow, lost + 1)
    airflow.sql("DELETE FROM task_instance WHERE map_index > 0")

    def shown():
        gauge = sum(watch.gauge("open_vanished_task_instances").values())
        return gauge, sum(watch.counter("vanished_task_instances_total").values())

    polls_until(watch, lambda: shown() != (0, 0))
    assert (shown(), watch.lost()) == ((lost, lost), {})
    polls_until(watch, watch.lost)
    if is_restarted:
        watch.restart()

    def is_stored():
        assert shown() == (lost, lost)
        return watch.readings["longest_verdict_wait_seconds"] == {(): 0}

    polls_until(watch, is_stored)
    assert len(watch.lost()) == lost


@pytest.mark.parametrize("flavor", SERVERS)
def test_an_audit_makes_no_more_round_trips_from_afar(airflow_on, watch_of, flavor):
    airflow = airflow_on(flavor)
    History(airflow, dags=2).add_runs(6000, "success", days_old=3)
    trips = []
    for latency in (0, 0.02):
        with Wire(airflow.database.reader_url, latency) as wire:
            trips.append(wire.round_trips_of(watch_of(wire.url).audit))

    # The server greets a new connection unasked, which can be taken for an answer or not.
    assert trips[1] <= trips[0] + 1 < 60


def test_an_audit_goes_on_where_an_outage_stopped_it(stage, monkeypatch):
    monkeypatch.setattr(audit, "ROWS_PER_BATCH", 3)
    airflow, watch = stage()
    runs = [airflow.start_run("chain") for _ in range(6)]
    for run in runs:
        run.succeed()
        run.finish()
    runs[-1].delete_row("wait")

    def batches(sent):
        return sum("ti.try_number" not in sql and "dr.id, (SELECT" in sql for sql in sent)

    def fail_after_four_runs(sent, sql):
        if batches(sent) == 4 and "task_instance" not in sql and "dag_run " in sql:
            raise UnreachableError("gone")

    with queries(fail_after_four_runs), pytest.raises(UnreachableError):
        watch.poll("audit")
    with queries() as sent:
        watch.poll("audit")
    watch.poll()

    assert batches(sent) <= 3
    assert watch.lost() == {(runs[-1].run_id, "wait", -1): "confirmed"}


@pytest.mark.parametrize("flavor", SERVERS)
def test_damaged_runs_cost_a_quiet_poll_one_round_trip(airflow_on, watch_of, flavor):
    airflow = airflow_on(flavor)
    runs = [airflow.start_run("chain") for _ in range(20)]
    with Wire(airflow.database.reader_url) as wire:
        watch = watch_of(wire.url)
        watch.poll()
        with_none = wire.round_trips_of(watch.poll)
        for run in runs:
            run.cascade("wait")
        watch.poll()

        assert len(watch.lost()) == 20
        assert {wire.round_trips_of(watch.poll) for _ in range(3)} == {with_none + 1}


@pytest.mark.parametrize("release", [at_full_size("2.11.2"), "3.3.1", at_full_size("3.4.1")])
@pytest.mark.parametrize("flavor", SERVERS)
def test_a_poll_does_not_read_the_history(airflow_on, watch_of, flavor, release):
    """Not with stale statistics either, nor for a DAG whose tasks expand over several others."""
    airflow = airflow_on(flavor, release, options=[])
    history = History(airflow, dags=1)
    history.add_runs(1000, "running")
    document = airflow.sample("mapped")
    document["dag"]["tasks"].append(
        json.loads(
            json.dumps(next(t for t in document["dag"]["tasks"] if "expand_input" in str(t)))
            .replace('"make"', '"transform_step_00"')
            .replace('"wait"', '"wait_again"')
        )
    )
    airflow.publish("team_pipeline_000", document)

    def rows_of_a_poll():
        watch = watch_of(airflow.database.reader_url)
        watch.poll("vanished", "triggers")
        run = airflow.start_run("team_pipeline_000", id=1_000_000)
        run.defer("make")
        rows = large.rows_read_by(airflow, watch, lambda: watch.poll("vanished", "triggers"))
        run.delete()
        return rows

    history.add_runs(2000, "success", days_old=3)
    history.analyse()
    usual = rows_of_a_poll()
    history.add_runs(20_000, "success", days_old=30)
    history.analyse()
    assert 1000 < rows_of_a_poll() <= usual * 1.1
    if flavor != "postgresql":
        large.make_statistics_stale(airflow)
        assert rows_of_a_poll() <= usual * 1.2


@pytest.mark.parametrize("flavor", ["sqlite", *SERVERS])
def test_airflow_2_7s_log_is_searched_from_both_ends(airflow_on, watch_of, monkeypatch, flavor):
    monkeypatch.setattr(events, "ENTRIES_PER_PAGE", 20)
    monkeypatch.setattr(events, "MOST_READ_IN_VAIN_FROM_EACH_END", 60)
    airflow = airflow_on(flavor, "2.7.3")
    run, watch = large.old_run_in_a_long_log(airflow, 30_000), watch_of(airflow.database.reader_url)
    run.cascade("wait")
    with queries() as sent:
        watch.poll()

    assert (watch.only().confidence, watch.only().cause) == ("confirmed", "trigger_cascade")
    assert sum("id BETWEEN :first AND :last" in sql for sql in sent) <= 8

    airflow.publish("chain", shaped(airflow, "other"))
    assert watch.audit()[1] == {run.run_id: LOG_TOO_LONG}
