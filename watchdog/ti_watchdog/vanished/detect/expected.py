"""The structure witness: which rows the run's DAG versions call for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from ti_watchdog.vanished.detect.claims import Claim, Claims
from ti_watchdog.vanished.lengths import evaluate, producers
from ti_watchdog.vanished.model import FINISHED, UNMAPPED, Indexes, Key, Rows, Run
from ti_watchdog.vanished.structure import RunStructure, Structure, Task
from ti_watchdog.vanished.terms import Witness

IN_EVERY_VERSION = Claim(Witness.STRUCTURE, "The run's DAG version has this task.")
IN_FIRST_VERSION = Claim(
    Witness.STRUCTURE, "The run's first DAG version has this task; a later one does not.", False
)
IN_REWRITTEN_VERSION = Claim(
    Witness.STRUCTURE, "The run's DAG version has this task, but was rewritten since.", False
)
GAP = Claim(Witness.RESIDUE, "A higher map index has a row.")
ADDED_LATER = "a task that only its later DAG versions have has no row"


@dataclass(slots=True)
class Expectation:
    claims: Claims = field(default_factory=dict)
    undecided: set[str] = field(default_factory=set)
    """Tasks that may lack a row for all that the structure can tell. The log may know."""
    unjudged: str | None = None


def expect(
    run: Run,
    indexes: Indexes,
    structure: RunStructure,
    sizes: Mapping[str, int],
    rows: Rows | None = None,
    born_at: datetime | None = None,
) -> Expectation:
    """Without `rows` every length is taken at its word, which may claim too much, never less."""
    expectation = Expectation(unjudged=structure.unjudged)
    witness = _Witness(run, indexes, structure, sizes, rows, born_at or run.born_at, expectation)
    mapped = set()
    for (task_id, iteration), held in indexes.items():
        if (highest := max(held)) != UNMAPPED:
            mapped.add(task_id)
            for index in set(range(highest)) - held:
                expectation.claims[Key(task_id, index, iteration)] = [GAP]
    present = {task_id for task_id, _ in indexes}
    if not structure.versions:
        today = structure.current.tasks.keys() if structure.current else set()
        expectation.undecided = mapped | (today - present)
        return expectation
    to_examine = mapped
    for version in structure.versions:
        to_examine |= version.structure.dynamic_tasks | (version.structure.tasks.keys() - present)
    for task_id in to_examine:
        witness.examine(task_id)
    return expectation


def birth_of(run: Run, first_start: datetime | None) -> datetime | None:
    """The earliest moment at which this run, and not a namesake, is known to have existed."""
    return min(filter(None, (run.born_at, first_start)), default=None)


class _Witness:
    def __init__(
        self,
        run: Run,
        indexes: Indexes,
        structure: RunStructure,
        sizes: Mapping[str, int],
        rows: Rows | None,
        born: datetime | None,
        expectation: Expectation,
    ) -> None:
        self._run = run
        self._indexes = indexes
        self._versions = structure.versions
        self._sizes = sizes
        self._rows = rows
        self._expectation = expectation
        self._rewritten_at = max(
            (at for each in self._versions if (at := each.changed_at) and (not born or at > born)),
            default=None,
        )

    def examine(self, task_id: str) -> None:
        forms = [version.structure.tasks.get(task_id) for version in self._versions]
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
        if not all(task.runs_on(self._run.logical_date) for task in tasks):
            return
        if not forms[0]:
            self._expectation.unjudged = ADDED_LATER
            return
        claim = IN_EVERY_VERSION if all(forms) else IN_FIRST_VERSION
        if self._rewritten_at and not self._indexes:
            claim = IN_REWRITTEN_VERSION  # Airflow rewrites a version that no row refers to.
        length = self._length(tasks)
        is_known = length and self._has_caught_up(key, tasks, set())
        for index in range(length or 0) if is_known else (UNMAPPED,):
            self._expectation.claims[key._replace(map_index=index)] = [claim]

    def _examine_length(self, key: Key, tasks: list[Task], held: set[int]) -> None:
        length = self._length(tasks)
        if length is None or self._rewritten_at or len(self._versions) > 1:
            self._expectation.undecided.add(key.task_id)
        absent = set(range(length or 0)) - held
        is_certain = self._has_caught_up(key, tasks, held) if absent else None
        if absent and is_certain is None:
            self._expectation.undecided.add(key.task_id)
        elif absent:
            claim = Claim(
                Witness.STRUCTURE, f"The task expands to {length} rows.", bool(is_certain)
            )
            for index in absent:
                self._expectation.claims.setdefault(key._replace(map_index=index), []).append(claim)

    def _length(self, tasks: list[Task]) -> int | None:
        lengths = [n for task in tasks if (n := evaluate(task.length, self._sizes)) is not None]
        in_loop = any(
            (producer := self._versions[-1].structure.tasks.get(name)) and producer.loop
            for task in tasks
            for name in producers(task.length)
        )
        return min(lengths) if len(lengths) == len(tasks) and not in_loop else None

    def _has_caught_up(self, key: Key, tasks: list[Task], held: set[int]) -> bool | None:
        """Whether the rows were made for today's length: surely, probably (False), or unknown.

        A producer that ran again, or an edit of the DAG, changes the length at once, but Airflow
        adds the new indexes only when it next schedules one of the task's rows.
        """
        if self._rows is None:
            return True
        names = {name for task in tasks for name in producers(task.length)}
        rows = (self._rows[key._replace(map_index=index)] for index in held)
        starts = sorted(start for row in rows if (start := row.start_date))
        changes = [self._rewritten_at]
        for source, row in self._rows.items():
            if source.task_id in names:
                if row.state not in FINISHED:
                    return None
                # A producer that was lost and made anew is on its first try again.
                is_younger = starts and row.start_date and starts[0] < row.start_date
                if row.try_number > 1 or source.map_index != UNMAPPED or is_younger:
                    changes.append(row.end_date or row.updated_at)
        changed_at = max(filter(None, changes), default=None)
        if changed_at is None:
            return True
        are_later = [start >= changed_at for start in starts]
        return all(are_later) if any(are_later) else None
