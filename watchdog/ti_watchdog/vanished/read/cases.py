"""Reads all the evidence about a run that may lack a row.

That takes many moments, so it looks once more before the case may accuse anyone. A row that was
missing before the evidence was read, and still is after, was missing all along.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import OverLimitError, UnreadRunError
from ti_watchdog.metadb.batches import Batches, Steps
from ti_watchdog.metadb.dag_runs import (
    FINISHED,
    LONG_AGO,
    UNMAPPED,
    Run,
    RunRef,
    read_runs,
)
from ti_watchdog.metadb.run_structures import StructureReader
from ti_watchdog.metadb.schema import identify_release
from ti_watchdog.metadb.source import Source
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.expected import Timeline, birth_of, expect
from ti_watchdog.vanished.detect.judge import lacks_row
from ti_watchdog.vanished.detect.memory import Difference, Recollection, compare
from ti_watchdog.vanished.model import (
    Key,
    Rows,
    first_start,
    indexes_of,
    unpack_rows,
)
from ti_watchdog.vanished.read.residue import read_residue
from ti_watchdog.vanished.read.rows import (
    KEEPS_CHANGING,
    ROWS_PER_PIECE,
    TOO_MANY_ROWS,
    Detail,
    PackedRows,
    Span,
    count_rows,
    first_start_in_history,
    joined,
    pieces_of_run,
    pieces_of_spans,
    read_rows,
)
from ti_watchdog.vanished.read.screening import Screening, read_sizes, screen
from ti_watchdog.vanished.read.surroundings import read_assets, read_consumers, read_surroundings

ATTEMPTS = 3

# In a storm of losses, round trips take most of the time.
RUNS_READ_TOGETHER, ROWS_READ_TOGETHER = 100, 2500

Recollect = Callable[[int, Rows], Recollection | None]
"""Gives a run's rows as polls saw them, from its `dag_run.id` and its rows as they are."""
Settled = Mapping[int, Collection[Key]]
"""By `dag_run.id`. If such a run lacks only these keys, no residue is read."""

# Of a task with more rows than this, only the range of indexes in question is read again.
FEW_ROWS = 1000


class CaseReader:
    """Safe to share between threads, which then share its cache of DAG structures."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._heartbeat_limit = settings.triggers.heartbeat_limit
        self.structures = StructureReader()

    def screen(
        self, source: Source, runs: Sequence[Run], rows: Mapping[int, PackedRows]
    ) -> Steps[dict[int, Screening]]:
        """By `dag_run.id`. It may flag a whole run, but passes none that `judge` would fault."""
        versions = {run: packed.versions for run, packed in rows.items()}
        structures = yield from self.structures.read(source, runs, versions)
        return (yield from screen(source, runs, rows, structures))

    def require_room_for(self, rows: int) -> None:
        """A case holds all of a run's rows in memory."""
        if rows > self._settings.vanished.max_run_rows:
            raise UnreadRunError(TOO_MANY_ROWS)

    def read_case(
        self,
        source: Source,
        ref: RunRef,
        recollect: Recollect = lambda run, rows: None,
        settled: Settled | None = None,
    ) -> Steps[Case | None]:
        """None if the run has been deleted."""
        for _ in range(ATTEMPTS):
            if cases := (yield from self.read_cases(source, [ref], recollect, settled)):
                return cases[ref.id]
            source.read_clock()
        raise UnreadRunError(KEEPS_CHANGING)

    def read_cases(
        self,
        source: Source,
        refs: Sequence[RunRef],
        recollect: Recollect = lambda run, rows: None,
        settled: Settled | None = None,
    ) -> Steps[dict[int, Case | None]]:
        """One attempt, at one run or at small ones of one DAG, with the queries of a single run.

        By `dag_run.id`, with None for a deleted run, and without those that changed meanwhile.
        """
        runs = [run for run in read_runs(source, [ref.id for ref in refs]) if run.ref in refs]
        found: dict[int, Case | None] = {
            ref.id: None for ref in {*refs} - {run.ref for run in runs}
        }
        if not runs:
            return found
        cases = yield from self._by_rows(source, runs, recollect)
        cases = _with_surroundings(source, cases, settled or {})
        unsettled = [case for case in cases if not _is_settled(case, settled or {})]
        held = [case for case in cases if _is_settled(case, settled or {})]
        if unsettled:
            yield
            unsettled = yield from read_residue(source, unsettled, self._heartbeat_limit)
            held += yield from _those_that_hold(source, unsettled)
        # A run's state means something only beside the rows that it had in that state.
        now = {run.ref.id: run for run in read_runs(source, [run.ref.id for run in runs])}
        for case in held:
            run = now.get(case.run.ref.id)
            if run and replace(run, updated_at=case.run.updated_at) == case.run:
                found[run.ref.id] = case
        return found

    def _by_rows(
        self, source: Source, runs: Sequence[Run], recollect: Recollect
    ) -> Steps[list[Case]]:
        dag_id = runs[0].ref.dag_id
        read = yield from self._read_rows(source, runs)
        versions = {run: summary.versions for run, (_, summary) in read.items()}
        structures = yield from self.structures.read(source, runs, versions)
        sizes = read_sizes(source, {run: each.producers for run, each in structures.items()})
        today = yield from self.structures.dag_today(source, dag_id, structures)
        assets = read_assets(source, dag_id)
        release = identify_release(source.schema, self._settings.airflow.release)
        cases = []
        for run in runs:
            (rows, summary), structure = read[run.ref.id], structures[run.ref.id]
            indexes, recollection = indexes_of(rows), recollect(run.ref.id, rows)
            born_at = birth_of(run, rows, first_start_in_history(source, run, rows))
            timeline = Timeline(structure, rows, {}, {})
            case = Case(
                now=source.now,
                release=release,
                run=run,
                born_at=born_at or LONG_AGO,
                rows=rows,
                indexes=indexes,
                fingerprint=summary.fingerprint,
                newest_update=summary.newest_update,
                first_start=first_start(rows),
                structure=structure,
                sizes=sizes[run.ref.id],
                expectation=expect(run, indexes, structure, sizes[run.ref.id], timeline, born_at),
                recollection=recollection,
                difference=compare(recollection.rows, rows) if recollection else Difference(),
                dag=today[run.ref.id],
                consumers=read_consumers(source, run.ref, rows, assets),
            )
            cases.append(case)
        return cases

    def _read_rows(
        self, source: Source, runs: Sequence[Run]
    ) -> Steps[dict[int, tuple[Rows, PackedRows]]]:
        """The rows of each, and their summary without its text."""
        counts = count_rows(source, [run.ref.id for run in runs])
        self.require_room_for(max(counts.values(), default=0))
        if len(runs) > 1:
            if sum(counts.values()) > ROWS_PER_PIECE:
                raise OverLimitError("these runs have grown too large to be read together")
            found = read_rows(source, [run.ref.id for run in runs], Detail.DATES).items()
            return {run: (unpack_rows(each.text), each._replace(text="")) for run, each in found}
        ref, summaries = runs[0].ref, []
        rows: Rows = {}
        for piece in pieces_of_run(source, ref, counts.get(ref.id, 0), Detail.DATES):
            rows |= unpack_rows(piece.text)
            summaries.append(piece._replace(text=""))
            yield
        return {ref.id: (rows, joined(summaries))}


def read_together(runs: Iterable[tuple[RunRef, int]]) -> Iterator[list[RunRef]]:
    """Groups for `read_cases`. Each run comes with its number of rows."""
    by_dag = defaultdict(list)
    for run, rows in runs:
        by_dag[run.dag_id].append((run, max(rows, ROWS_READ_TOGETHER // RUNS_READ_TOGETHER)))
    for sized in by_dag.values():
        yield from Batches(sized, ROWS_READ_TOGETHER)


def _with_surroundings(source: Source, cases: Sequence[Case], settled: Settled) -> list[Case]:
    missing = [
        {*case.expectation.claims, *case.difference.gone, *settled.get(case.run.ref.id, ())}
        - case.rows.keys()
        for case in cases
    ]
    found = zip(cases, read_surroundings(source, cases, missing), strict=True)
    return [replace(case, surroundings=surroundings) for case, surroundings in found]


def _is_settled(case: Case, settled: Settled) -> bool:
    keys = settled.get(case.run.ref.id)
    return (
        keys is not None
        and not case.difference.needs_evidence
        and all(key in keys for key in case.expectation.claims)
    )


def _those_that_hold(source: Source, cases: Sequence[Case]) -> Steps[list[Case]]:
    is_small = len(cases) > 1
    again = read_rows(source, [case.run.ref.id for case in cases], Detail.DATES) if is_small else {}
    held = []
    for case in cases:
        if (yield from _accusations_hold(source, case, again.get(case.run.ref.id))):
            held.append(case)
    return held


def _accusations_hold(source: Source, case: Case, again: PackedRows | None) -> Steps[bool]:
    """Unless all its rows have been read `again`, this reads those in question."""
    traced = (key for key in (*case.events, *(case.archived or ())) if lacks_row(key, case.indexes))
    missing = {*case.expectation.claims, *case.difference.gone, *traced}
    replaced = set(case.difference.replaced)
    if not (missing or replaced):
        return True
    # A length that was read after its producer ran again is not the one that made these rows.
    producers = case.structure.producers_of({key.task_id for key in missing})
    finished = {
        k for k, row in case.rows.items() if k.task_id in producers and row.state in FINISHED
    }
    new_keys: list[Key] = []
    unconfirmed = replaced | finished
    spans = _spans(case, (*missing, *unconfirmed))
    for packed in [again] if again else pieces_of_spans(source, case.run.ref, spans, Detail.DATES):
        rows = unpack_rows(packed.text)
        new_keys += rows.keys() - case.rows.keys()
        unconfirmed -= set(_unchanged(case.rows, rows, replaced, finished))
        yield
    gained = indexes_of(new_keys)
    if unconfirmed or (gained and not all(lacks_row(key, gained) for key in missing)):
        return False
    # A clean-up between two pieces would seem to have spared older rows than it took.
    run = case.run.ref.id
    return not case.traces.clean_ups or count_rows(source, [run]).get(run, 0) >= len(case.rows)


def _unchanged(before: Rows, now: Rows, replaced: Set[Key], finished: Set[Key]) -> Iterator[Key]:
    for key, row in now.items():
        if key in finished:
            if row == before[key]:
                yield key
        elif key in replaced and row.id_tail == before[key].id_tail:
            yield key


def _spans(case: Case, keys: Iterable[Key]) -> Iterator[Span]:
    wanted = defaultdict(list)
    for key in keys:
        wanted[key.task_id].append(key)
    for task_id, of_task in sorted(wanted.items()):
        passes = {key.iteration for key in of_task}
        held = max(len(case.indexes.get((task_id, each), ())) for each in passes)
        if held <= FEW_ROWS:
            yield Span(task_id, held + 1, UNMAPPED, UNMAPPED)
            continue
        indexes = [key.map_index for key in of_task]
        first, last = min(indexes), max(indexes)
        yield Span(task_id, 1, UNMAPPED, UNMAPPED, is_part=True)
        yield Span(task_id, last - first + 1, first, last, is_part=True)
