"""Everything that one snapshot showed about one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ti_watchdog.metadb.jobs import Job
from ti_watchdog.metadb.release import Release
from ti_watchdog.vanished.detect.expected import Expectation
from ti_watchdog.vanished.detect.memory import Difference, Recollection
from ti_watchdog.vanished.model import Indexes, Key, Row, Rows, Run
from ti_watchdog.vanished.residue import ArchivedTry, Event, Traces
from ti_watchdog.vanished.structure import DagToday, RunStructure, Task


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    now: datetime
    release: Release
    run: Run
    born_at: datetime
    rows: Rows
    indexes: Indexes
    fingerprint: str
    newest_update: datetime | None
    first_start: datetime | None
    structure: RunStructure
    expectation: Expectation
    recollection: Recollection | None = None
    difference: Difference = field(default_factory=Difference)
    events: Mapping[Key, Sequence[Event]] = field(default_factory=dict)
    marked_at: Mapping[str, datetime] = field(default_factory=dict)
    archived: Mapping[Key, Sequence[ArchivedTry]] | None = None
    """None before Airflow 3.4."""
    history: Mapping[Key, int] = field(default_factory=dict)
    traces: Traces = field(default_factory=Traces)
    jobs: Sequence[Job] = ()
    dag: DagToday = field(default_factory=DagToday)

    @property
    def is_airflow_2(self) -> bool:
        return self.release.first < (3, 0, 0)

    @property
    def born_after(self) -> datetime:
        return min(self.born_at, self.run.born_after or self.born_at)

    def task(self, task_id: str) -> Task | None:
        return self.structure.current.tasks.get(task_id) if self.structure.current else None

    def remembered(self, key: Key) -> Row | None:
        return self.recollection.rows.get(key) if self.recollection else None

    def events_of(self, key: Key) -> Sequence[Event]:
        """The log does not tell a loop's iterations apart."""
        return () if key.iteration else self.events.get(key, ())

    def ended_deferred(self, key: Key) -> bool:
        events = self.events_of(key)
        return bool(events) and events[-1].name == "deferred"

    def had_succeeded(self, key: Key) -> bool:
        if events := self.events_of(key):
            return events[-1].name == "success"
        row = self.remembered(key)
        return bool(row and row.state == "success")

    def may_have_succeeded(self, key: Key) -> bool:
        """Whether nothing shows how far the row had come. Airflow 3.0 and 3.1 log no events."""
        logs_nothing = (3, 0, 0) <= self.release.first < (3, 2, 0)
        return logs_nothing and not self.events_of(key) and not self.remembered(key)

    def lost_trigger(self, key: Key) -> int | None:
        """The trigger that the row was last seen with, if that is gone too."""
        row = self.remembered(key)
        is_current = self.recollection and key in self.recollection.in_flight
        if row and is_current and row.trigger_id not in self.traces.surviving_triggers:
            return row.trigger_id
        return None
