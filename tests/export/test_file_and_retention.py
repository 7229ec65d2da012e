"""The rotated file, and what the store keeps."""

import json
from datetime import timedelta

import pytest

from tests.web.scene import commit, loss, resolved
from ti_watchdog.config.outputs import RetentionSettings
from ti_watchdog.outputs.delivery import DeliveryError
from ti_watchdog.outputs.log_file import RotatedFile
from ti_watchdog.store import search
from ti_watchdog.store.outbox import Change
from ti_watchdog.store.retention import apply_retention
from ti_watchdog.store.store import Store
from ti_watchdog.timestamps import utc_now

BULK = {"reasons": ["x" * 4000]}


def changes(numbers):
    return [Change(number, "opened", {"id": f"{number:070}"}) for number in numbers]


def numbers_in(path):
    return [int(json.loads(line)["id"]) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("backups", [0, 2])
def test_the_file_rotates_at_its_size_and_keeps_the_newest(tmp_path, backups):
    file = RotatedFile(tmp_path / "logs" / "out", max_size=1024, backups=backups)
    file.deliver(changes(range(7)))
    file.deliver(changes(range(7, 45)))
    paths = sorted((tmp_path / "logs").iterdir(), reverse=True)
    assert [n for path in paths for n in numbers_in(path)] == list(range(40 - 10 * backups, 45))
    assert max(path.stat().st_size for path in paths) <= 1024


def test_a_torn_line_does_not_spoil_the_next(tmp_path):
    (tmp_path / "out").write_text('{"id": "0')
    RotatedFile(tmp_path / "out", 1024, 1).deliver(changes([5]))
    assert int(json.loads((tmp_path / "out").read_text().splitlines()[1])["id"]) == 5


def test_a_file_that_cannot_be_written_is_an_error_and_not_a_lost_line(tmp_path):
    with pytest.raises(DeliveryError, match="Is a directory"):
        RotatedFile(tmp_path, 1024, 1).deliver(changes([1]))


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path, create=True)
    store.outbox.register(["sink"])
    return store


def kept(store):
    return {incident.task_id for incident in search.every(store, search.Filter())}


def test_age_drops_only_what_was_resolved_long_ago_and_its_graph(store):
    age = timedelta(days=100)
    rows = [loss(number, f"run_{number}", age) for number in range(4)]
    graphs = {row.group: {"tasks": []} for row in rows}
    commit(store, [*rows[:3], resolved(rows[3])], utc_now() - age, graphs=graphs)
    store.acknowledge(rows[1].id, "someone")
    commit(store, [resolved(rows[2])])

    apply_retention(store, RetentionSettings())
    assert kept(store) == {"t0", "t1", "t2"}
    assert [store.graph(row.group) is not None for row in rows] == [True, True, True, False]
    apply_retention(store, RetentionSettings(), utc_now() + age)
    assert (kept(store), store.outbox.backlog("sink")) == ({"t0", "t1"}, 0)


def test_size_drops_the_oldest_resolved_and_gives_the_space_back(store):
    commit(store, [loss("_open", age=timedelta(days=1), evidence=BULK)])
    commit(store, [resolved(loss(number, evidence=BULK)) for number in range(1000)])
    store.outbox.mark_delivered("sink", 10**6)

    apply_retention(store, RetentionSettings(max_size="1MiB"))
    left = len(kept(store)) - 1
    assert left > 100
    assert kept(store) == {"t_open", *(f"t{number}" for number in range(1000 - left, 1000))}
    store.file.query("PRAGMA wal_checkpoint(TRUNCATE)")
    assert store.file.path.stat().st_size < 1.01 * 2**20


def test_no_limit_drops_an_open_incident_or_a_recent_undelivered_change(store):
    commit(store, [resolved(loss("_over")), *(loss(n, evidence=BULK) for n in range(100))])
    tomorrow = utc_now() + timedelta(days=1)
    apply_retention(store, RetentionSettings(max_size="1KiB", max_age="1s"), tomorrow)
    assert (len(kept(store)), store.outbox.backlog("sink")) == (100, 101)
