"""What a run's plan must know beyond the run's own rows."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ti_watchdog.vanished.model import ACTIVE_RUN, Key, RunRef


class LastTry(NamedTuple):
    """Of a missing row, by the log."""

    started_at: datetime
    deferred_at: datetime | None
    last_event: str


class Rival(NamedTuple):
    """Another active run that counts against the same limit of active runs."""

    ref: RunRef
    is_running: bool
    is_at_work: bool
    waiting: frozenset[str]
    """Its tasks that have yet to start, and that depend on this run's through their past."""


class Backfill(NamedTuple):
    id: int
    is_paused: bool
    is_completed: bool
    max_active_runs: int


class TriggeredRun(NamedTuple):
    dag_id: str
    run_id: str
    state: str | None

    def __str__(self) -> str:
        return f"run {self.run_id} of {self.dag_id}"


@dataclass(frozen=True, slots=True)
class Surroundings:
    last_tries: Mapping[Key, LastTry] = field(default_factory=dict)
    never_began: Set[Key] = frozenset()
    """Missing rows that the log would show if they had. Any other may have begun."""
    skipped_by_hand: Set[Key] = frozenset()
    with_stored_state: Set[Key] | None = frozenset()
    """From Airflow 3.3, what a durable operator resumes from. None if it cannot be read."""
    without_xcoms: Set[Key] = frozenset()
    """From Airflow 3.4, successful rows that a clear takes nothing from."""
    triggered: Mapping[str, TriggeredRun] = field(default_factory=dict)
    """By the task that started it."""
    backfill: Backfill | None = None
    rivals: Sequence[Rival] | None = None
    """None unless a task depends on its past, and no later run has succeeded."""

    @property
    def depend_on_other_runs(self) -> bool:
        """Then the plan can change while the run and its DAG do not."""
        return (
            self.rivals is not None
            or bool(self.backfill and not self.backfill.is_completed)
            or any(run.state in ACTIVE_RUN for run in self.triggered.values())
        )
