"""The rows that are in flight, so that a lost row's last state is known."""

from collections.abc import Iterable, Iterator
from sys import intern

from ti_watchdog.metadb.packed import FIELD, RECORD, pack, read_packed
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.vanished.model import IN_FLIGHT, NewId, RunName
from ti_watchdog.vanished.read.rows import Detail, row_fields

ROWS_IN_FLIGHT = """
SELECT COUNT(*), {packed} FROM task_instance ti {index} {regions}
WHERE ti.state IN :states AND {live} {only}
"""
"""The rows in flight: all at the first poll and on Airflow 2, else only those that changed."""

# Each of these two reads one index and no row.
STATES = """
SELECT COUNT(*), {packed} FROM task_instance ti {index} WHERE ti.state IN :states AND {live}
"""
"""Each poll on Airflow 3: the id and the state of each row in flight."""

TRIGGER_IDS = "SELECT COUNT(*), {packed} FROM task_instance ti {index} WHERE ti.trigger_id > 0"
"""Each poll on Airflow 3: the id and the trigger of each row that has one."""

MOST_READ_BY_ID = 5000


class InFlightReader:
    """Reads a row again only when the indexes show that its state or its trigger has changed."""

    def __init__(self) -> None:
        self._marks: set[str] | None = None
        self._run_of: dict[str, RunName] = {}
        self._records: dict[RunName, dict[str, str]] = {}
        self._packed: dict[RunName, str] = {}
        self.new_ids: dict[RunName, list[NewId]] = {}
        """Rows that the last read found under another id than the read before."""

    def read(self, snapshot: Snapshot) -> dict[RunName, str]:
        """Packed rows, by DAG and run id."""
        before, self._marks = self._marks, None  # After an error, all is read afresh.
        self.new_ids = {}
        marks = _read_marks(snapshot) if snapshot.schema.has("task_instance", "id") else None
        changed = {mark.partition(FIELD)[0] for mark in (marks or set()) ^ (before or set())}
        if before is None or marks is None or len(changed) > MOST_READ_BY_ID:
            self._run_of, self._records, self._packed = {}, {}, {}
            self._apply(set(), _read(snapshot, None))
        elif changed:
            self._apply(changed, _read(snapshot, sorted(changed)))
        self._marks = marks
        return self._packed

    def _apply(self, changed: set[str], found: Iterable[tuple[RunName, str, str]]) -> None:
        touched = set()
        earlier = {}
        for row_id in changed & self._run_of.keys():
            run = self._run_of.pop(row_id)
            record = self._records[run].pop(row_id)
            earlier[run, _key(record)] = row_id, record
            touched.add(run)
        for run, row_id, record in found:
            self._run_of[row_id] = run
            self._records.setdefault(run, {})[row_id] = record
            touched.add(run)
            if earlier and (old := earlier.get((run, _key(record)))) and old[0] != row_id:
                self.new_ids.setdefault(run, []).append(NewId(*old, row_id, record))
        for run in touched:
            self._packed[run] = RECORD.join(sorted(self._records[run].values()))
            if not self._records[run]:
                del self._records[run], self._packed[run]


def _key(record: str) -> tuple[str, ...]:
    return tuple(record.rsplit(FIELD, 3)[1:])


def _read(snapshot: Snapshot, ids: list[str] | None) -> Iterator[tuple[RunName, str, str]]:
    """The run, the id and the record of each row. Where there is no id, the record serves."""
    schema = snapshot.schema
    fields = row_fields(snapshot, Detail.STATES)
    row_id = "ti.id" if schema.has("task_instance", "id") else "''"
    sql = ROWS_IN_FLIGHT.format(
        packed=pack(snapshot, *fields, row_id, "ti.dag_id", "ti.run_id"),
        index=schema.using("PRIMARY") if ids else schema.using_state_index,
        regions=schema.region_join,
        live=schema.live(),
        only="AND ti.id IN :ids" if ids else "",
    )
    found = read_packed(snapshot, sql, states=list(IN_FLIGHT), **({"ids": ids} if ids else {}))
    for each in found:
        *parts, row_id, dag_id, run_id = each.split(FIELD, len(fields) + 2)
        record = FIELD.join(parts)
        yield (intern(dag_id), intern(run_id)), row_id or record, record


def _read_marks(snapshot: Snapshot) -> set[str]:
    schema = snapshot.schema
    states = STATES.format(
        packed=pack(snapshot, "ti.id", "ti.state"),
        index=schema.using_state_index,
        live=schema.live(),
    )
    triggers = TRIGGER_IDS.format(
        packed=pack(snapshot, "ti.id", "ti.trigger_id"), index=schema.using("ti_trigger_id")
    )
    return {
        *read_packed(snapshot, states, states=list(IN_FLIGHT)),
        *read_packed(snapshot, triggers),
    }
