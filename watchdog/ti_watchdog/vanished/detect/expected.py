"""The structure witness: which rows the run's DAG versions call for."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from operator import itemgetter
from typing import NamedTuple

from ti_watchdog.metadb.dag_runs import FINISHED, UNMAPPED, Run
from ti_watchdog.metadb.structure import RunStructure, Structure, Task, evaluate, producers
from ti_watchdog.vanished.evidence import Removal, Witness
from ti_watchdog.vanished.model import Event, Indexes, Key, Row, Rows, Sizes, first_start

SAME_TRANSACTION = timedelta(seconds=10)

ADDED_LATER = "a task that only its later DAG versions have has no row"
PLAIN = frozenset({UNMAPPED})


class Claim(NamedTuple):
    witness: Witness
    reason: str
    is_certain: bool = True
    """False if there is an innocent reading that the witness cannot rule out."""


Claims = dict[Key, list[Claim]]


class Doubt(NamedTuple):
    """An ordinary removal can be neither shown nor ruled out."""

    reason: str


class Unjudged(NamedTuple):
    reason: str


Excuse = Removal | Doubt | Unjudged | None


class Expanded(Enum):
    SURELY = auto()
    PROBABLY = auto()
    NOT_KNOWN = auto()


@dataclass(frozen=True, slots=True)
class Timeline:
    """Whether a mapped task's rows were made for the length that its input has today.

    A producer that runs again, or an edit of the DAG, changes the length at once. Airflow adds the
    new indexes only when it next schedules one of the task's rows. Rows that were scheduled already
    start later all the same, so a start proves nothing.
    """

    structure: RunStructure
    rows: Rows
    events: Mapping[Key, Sequence[Event]]
    requeued_at: Mapping[Key, datetime]
    """A row that is stuck in `queued` is scheduled once more, and that adds no index."""

    def has_expanded(
        self, key: Key, tasks: Collection[Task], held: Iterable[int], edited_at: datetime | None
    ) -> Expanded:
        """`tasks` are the forms of the mapped task of `key`, and `held` the indexes that it has."""
        names = {name for task in tasks for name in producers(task.length)}
        sources = {
            source: row
            for source, row in self.rows.items()
            if source.task_id in names and source.iteration in (0, key.iteration)
        }
        if any(row.state not in FINISHED for row in sources.values()):
            return Expanded.NOT_KNOWN
        keys = [key._replace(map_index=index) for index in held]
        rows = [self.rows[each] for each in keys]
        dates = (at for row in rows for at in (row.scheduled_at, row.start_date, row.updated_at))
        expanded_by = min(filter(None, dates), default=None)
        changes = [
            row.end_date or row.updated_at
            for source, row in sources.items()
            if self._may_have_produced_before(source, row, expanded_by)
        ]
        changed_at = max(filter(None, (edited_at, *changes)), default=None)
        if changed_at is None or any(self._was_scheduled_since(changed_at, k) for k in keys):
            return Expanded.SURELY
        # Most clears take the tasks downstream too, and those then wait for the producer.
        is_cleared_too = any(
            self._may_have_been_cleared(key, row) and _may_be_later(changed_at, row) for row in rows
        )
        return Expanded.PROBABLY if is_cleared_too else Expanded.NOT_KNOWN

    def _may_have_produced_before(self, key: Key, row: Row, expanded_by: datetime | None) -> bool:
        started = row.start_date
        # A producer that was lost and made anew is on its first try again.
        if started and expanded_by and expanded_by < started:
            return True
        earlier = {e.name for e in self.events.get(key, ()) if started and e.at < started}
        if "success" in earlier:
            return True
        # Each result of a mapped producer adds to the length, its first one too.
        had_no_result = "failed" in earlier and key.map_index == UNMAPPED
        return not had_no_result and self._may_have_been_cleared(key, row)

    def _may_have_been_cleared(self, key: Key, row: Row) -> bool:
        """A clear raises `max_tries` above the task's `retries`, and a retry does not."""
        forms = (version.structure.tasks.get(key.task_id) for version in self.structure.versions)
        retries = min((task.retries for task in forms if task), default=0)
        return row.try_number > 1 and not row.try_number - 1 <= row.max_tries <= retries

    def _was_scheduled_since(self, moment: datetime, key: Key) -> bool:
        """A deferred row is scheduled once more as it resumes, and that adds no index either."""
        scheduled, started = self.rows[key].scheduled_at, self.rows[key].start_date
        if scheduled is None or scheduled < moment:
            return False
        requeued = self.requeued_at.get(key._replace(iteration=0))
        if requeued and abs(scheduled - requeued) <= SAME_TRANSACTION:
            return False
        return started is None or scheduled <= started


def _may_be_later(moment: datetime, row: Row) -> bool:
    started = row.start_date
    return started is not None and min(started, row.scheduled_at or started) >= moment


IN_EVERY_VERSION = Claim(Witness.STRUCTURE, "The run's DAG version has this task.")
IN_FIRST_VERSION = Claim(
    Witness.STRUCTURE, "The run's first DAG version has this task; a later one does not.", False
)
IN_REWRITTEN_VERSION = Claim(
    Witness.STRUCTURE, "The run's DAG version has this task, but was rewritten since.", False
)
IN_STORED_DAG = Claim(
    Witness.STRUCTURE, "The stored DAG has this task, but its file may have just changed.", False
)
GAP = Claim(Witness.RESIDUE, "A higher map index has a row.")


@dataclass(slots=True)
class Expectation:
    claims: Claims = field(default_factory=dict)
    undecided: set[str] = field(default_factory=set)
    """Tasks that may lack a row for all that the structure can tell. The log may know."""
    unproven: set[Key] = field(default_factory=set)
    """Rows that the structure calls for today, but that the run may never have had."""
    unjudged: str | None = None


def expect(
    run: Run,
    indexes: Indexes,
    structure: RunStructure,
    sizes: Sizes,
    timeline: Timeline | None = None,
    born_at: datetime | None = None,
) -> Expectation:
    """With no `timeline` each length is taken at its word: that claims too much, never less."""
    expectation = Expectation(unjudged=structure.unjudged)
    born = born_at or run.born_at
    witness = _Witness(run, indexes, structure, sizes, timeline, born, expectation)
    mapped = set()
    for (task_id, iteration), held in indexes.items():
        if held != PLAIN:
            mapped.add(task_id)
            for index in set(range(max(held))) - held:
                expectation.claims[Key(task_id, index, iteration)] = [GAP]
    present = set(map(itemgetter(0), indexes))
    if not structure.versions:
        today = structure.current.tasks.keys() if structure.current else set()
        expectation.undecided = mapped | (today - present)
        return expectation
    to_examine = mapped
    for each in structure.distinct:
        to_examine |= each.dynamic_tasks | (each.tasks.keys() - present)
    for task_id in to_examine:
        witness.examine(task_id)
    return expectation


def birth_of(run: Run, rows: Rows, first_try: datetime | None) -> datetime | None:
    """The earliest moment at which this run, and not a namesake, is known to have existed."""
    dates = [run.born_at, first_start(rows), first_try]
    if run.born_at is None:
        dates += [run.updated_at, *(row.end_date or row.updated_at for row in rows.values())]
    return min(filter(None, dates), default=None)


class _Witness:
    def __init__(
        self,
        run: Run,
        indexes: Indexes,
        structure: RunStructure,
        sizes: Sizes,
        timeline: Timeline | None,
        born: datetime | None,
        expectation: Expectation,
    ) -> None:
        self._run = run
        self._indexes = indexes
        self._structure = structure
        self._versions = structure.versions
        self._distinct = structure.distinct
        self._sizes = sizes
        self._timeline = timeline
        self._expectation = expectation
        self._rewritten_at = max(
            (at for each in self._versions if (at := each.changed_at) and (not born or at > born)),
            default=None,
        )

    def examine(self, task_id: str) -> None:
        forms = [each.tasks.get(task_id) for each in self._distinct]
        tasks = [task for task in forms if task]
        if not tasks:
            self._expectation.undecided.add(task_id)
            return
        for iteration in self._iterations(tasks):
            held = self._indexes.get((task_id, iteration))
            if not held:
                self._examine_absent(Key(task_id, UNMAPPED, iteration), forms, tasks)
            elif max(held) != UNMAPPED:
                self._examine_length(Key(task_id, UNMAPPED, iteration), tasks, held)

    def _iterations(self, tasks: list[Task]) -> Iterable[int]:
        loops = {task.loop for task in tasks}
        if loops == {None}:
            return (0,)
        if len(loops) > 1:
            return ()  # Moved into or out of a loop, so its key has changed.
        newest: Structure = self._versions[-1].structure
        passes = (
            iteration
            for task_id, iteration in self._indexes
            if task_id in newest.tasks and newest.tasks[task_id].loop in loops
        )
        return range(1, max(passes, default=1) + 1)

    def _examine_absent(self, key: Key, forms: list[Task | None], tasks: list[Task]) -> None:
        self._expectation.undecided.add(key.task_id)
        having_it = (v.structure for v in self._versions if key.task_id in v.structure.tasks)
        if not all(each.runs_on(key.task_id, self._run.logical_date) for each in having_it):
            return
        if not forms[0]:
            # In a green run it is the check for incomplete runs that says so.
            if not (self._run.state == "success" and self._structure.was_added(key.task_id)):
                self._expectation.unjudged = ADDED_LATER
            return
        claim = IN_EVERY_VERSION if all(forms) else IN_FIRST_VERSION
        if self._rewritten_at and not (self._indexes or self._run.began_on_airflow_2):
            claim = IN_REWRITTEN_VERSION  # Airflow 3 rewrites a version that no row refers to.
        length = self._length(tasks, key.iteration)
        is_known = length and self._has_expanded(key, tasks, set()) is Expanded.SURELY
        self._claim(key, range(length or 0) if is_known else (UNMAPPED,), claim)

    def _examine_length(self, key: Key, tasks: list[Task], held: set[int]) -> None:
        length = self._length(tasks, key.iteration)
        if length is None or self._rewritten_at or len(self._versions) > 1:
            self._expectation.undecided.add(key.task_id)
        if not (absent := set(range(length or 0)) - held):
            return
        expanded = self._has_expanded(key, tasks, held)
        if expanded is Expanded.NOT_KNOWN:
            self._leave_open(key, absent)
        else:
            reason = f"The task expands to {length} rows."
            self._claim(key, absent, Claim(Witness.STRUCTURE, reason, expanded is Expanded.SURELY))

    def _claim(self, key: Key, indexes: Iterable[int], claim: Claim) -> None:
        if self._structure.presumed:
            self._expectation.unjudged = self._structure.presumed
            self._leave_open(key, indexes)
            return
        claim = IN_STORED_DAG if self._structure.may_be_outdated else claim
        for index in indexes:
            self._expectation.claims.setdefault(key._replace(map_index=index), []).append(claim)

    def _leave_open(self, key: Key, indexes: Iterable[int]) -> None:
        self._expectation.undecided.add(key.task_id)
        self._expectation.unproven.update(key._replace(map_index=index) for index in indexes)

    def _length(self, tasks: list[Task], iteration: int) -> int | None:
        found = (evaluate(task.length, self._inputs(task, iteration)) for task in tasks)
        lengths = [length for length in found if length is not None]
        return min(lengths) if len(lengths) == len(tasks) else None

    def _inputs(self, task: Task, iteration: int) -> dict[str, int]:
        """A producer in a loop feeds its own pass. Which pass feeds any other task is not known."""
        sizes = {}
        for name in producers(task.length):
            producer = self._versions[-1].structure.tasks.get(name)
            is_in_step = producer and producer.loop == task.loop
            if (size := self._sizes.get((name, iteration if is_in_step else 0))) is not None:
                sizes[name] = size
        return sizes

    def _has_expanded(self, key: Key, tasks: list[Task], held: set[int]) -> Expanded:
        if self._timeline is None:
            return Expanded.SURELY
        return self._timeline.has_expanded(key, tasks, held, self._rewritten_at)
