"""Which triggers and trigger ids are out of order right now. Most such states soon pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ti_watchdog.triggers.model import Stall, Survey, TaskRow, Trigger
from ti_watchdog.triggers.terms import OrphanCause, WaitReason

Identity = tuple[str | int | None, ...]


class Orphan(NamedTuple):
    cause: OrphanCause
    trigger_id: int | None
    row: TaskRow | None = None
    wait_reason: WaitReason | None = None
    stall: Stall | None = None

    @property
    def is_only_suspected(self) -> bool:
        """A queue may be unserved on purpose, and late deferrals may only wait for late data."""
        return self.wait_reason is not None or self.stall is not None

    @property
    def identity(self) -> Identity:
        """What happened. The incident's id is made of it, so it can never change."""
        if self.stall:
            return self.cause.value, self.stall.triggerer.id
        if (row := self.row) is None:
            return self.cause.value, self.trigger_id
        task = row.run, row.dag_id, row.run_id, row.task_id, row.map_index, row.iteration
        return self.cause.value, self.trigger_id, *task


def find_orphans(survey: Survey, capacity: int, sweeps_null_states: bool) -> Iterator[Orphan]:
    for row in survey.rows:
        for cause in _causes(survey, row, sweeps_null_states):
            yield Orphan(cause, row.trigger_id, row)
    referenced = survey.awaited | {row.trigger_id for row in survey.rows}
    live = survey.live_triggerers
    lanes = _Lanes(survey, live, capacity)
    for trigger_id, trigger in survey.triggers.items():
        if trigger_id not in referenced:
            yield Orphan(OrphanCause.UNREFERENCED_TRIGGER, trigger_id)
        elif trigger.owner not in live and trigger_id in survey.awaited:
            yield Orphan(OrphanCause.UNOWNED_TRIGGER, trigger_id, None, lanes.wait_reason(trigger))


def worth_reporting(orphans: Iterable[Orphan]) -> list[Orphan]:
    """A trigger that waits for a full triggerer is only counted."""
    return [each for each in orphans if each.wait_reason is not WaitReason.AT_CAPACITY]


def _causes(survey: Survey, row: TaskRow, sweeps_null_states: bool) -> Iterator[OrphanCause]:
    if row.trigger_id is None:
        yield OrphanCause.DEFERRED_WITHOUT_TRIGGER
    elif row.trigger_id not in survey.triggers:
        yield OrphanCause.DANGLING_TRIGGER_ID
    # A cleared task keeps its trigger id until it is scheduled, for ever if its DAG is paused.
    elif row.state != "deferred" and (row.state or sweeps_null_states):
        yield OrphanCause.STALE_TRIGGER_ID
    if row.state == "deferred" and row.trigger_timeout and row.trigger_timeout < survey.now:
        yield OrphanCause.OVERDUE_TIMEOUT


class _Lanes:
    """The database does not say which queue or team a triggerer serves, but its triggers do."""

    def __init__(self, survey: Survey, live: set[int], capacity: int) -> None:
        loads: Counter[int] = Counter()
        self._servers: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        for trigger, count in Counter(survey.triggers.values()).items():
            if trigger.owner in live:
                loads[trigger.owner] += count
                self._servers[trigger.queue, trigger.team].add(trigger.owner)
        self._full = {owner for owner, load in loads.items() if load >= capacity}

    def wait_reason(self, trigger: Trigger) -> WaitReason | None:
        if servers := self._servers.get((trigger.queue, trigger.team)):
            return WaitReason.AT_CAPACITY if servers <= self._full else None
        was_never_served = (trigger.queue or trigger.team) and not trigger.owner
        return WaitReason.UNSERVED_QUEUE if was_never_served else None
