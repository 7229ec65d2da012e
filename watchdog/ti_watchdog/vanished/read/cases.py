"""Reads all the evidence about a run that may lack a row.

That takes many moments, so it looks once more before the case may accuse anyone. A row that was
missing before the evidence was read, and still is after, was missing all along.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from datetime import datetime

from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import UnreadRunError
from ti_watchdog.metadb.batches import Steps
from ti_watchdog.metadb.dag_runs import (
    CLEARS,
    FINISHED,
    LONG_AGO,
    UNMAPPED,
    Run,
    RunRef,
    last_request,
    read_runs,
)
from ti_watchdog.metadb.jobs import live_jobs
from ti_watchdog.metadb.run_structures import StructureReader
from ti_watchdog.metadb.schema import identify_release
from ti_watchdog.metadb.source import Source
from ti_watchdog.vanished.detect.case import Case, passed_over
from ti_watchdog.vanished.detect.expected import Expectation, Timeline, birth_of, expect
from ti_watchdog.vanished.detect.judge import lacks_row
from ti_watchdog.vanished.detect.memory import Difference, Recollection, compare
from ti_watchdog.vanished.model import (
    Event,
    Key,
    Rows,
    first_start,
    indexes_of,
    tasks_run_again,
    unpack_rows,
)
from ti_watchdog.vanished.read import log
from ti_watchdog.vanished.read.events import Question, search_events
from ti_watchdog.vanished.read.log import read_traces
from ti_watchdog.vanished.read.rows import (
    KEEPS_CHANGING,
    TOO_MANY_ROWS,
    Detail,
    PackedRows,
    Span,
    archived_tries,
    count_rows,
    first_start_in_history,
    joined,
    pieces_of_run,
    pieces_of_spans,
    tries_in_history,
)
from ti_watchdog.vanished.read.screening import Screening, read_sizes, screen, without_a_row
from ti_watchdog.vanished.read.surroundings import read_consumers, read_surroundings

ATTEMPTS = 3

Recollect = Callable[[Rows], Recollection | None]
"""Gives the rows as polls saw them, from the rows as they are."""

# Of a task with more rows than this, only the range of indexes in question is read again.
FEW_ROWS = 1000


class CaseReader:
    """Safe to share between threads, which then share its cache of DAG structures."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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
        recollect: Recollect = lambda rows: None,
        settled: Collection[Key] | None = None,
    ) -> Steps[Case | None]:
        """Read all the evidence, or stop at the rows if they lack only the `settled` keys.

        None if the run has been deleted.
        """
        for _ in range(ATTEMPTS):
            found = read_runs(source, [ref.id])
            if not found or found[0].ref != ref:
                return None
            case, holds = yield from self._attempt(source, found[0], recollect, settled)
            if holds and _run_is_unchanged(source, case):
                return case
            del case  # Two of a large run would double the memory.
            source.read_clock()
        raise UnreadRunError(KEEPS_CHANGING)

    def _attempt(
        self, source: Source, run: Run, recollect: Recollect, settled: Collection[Key] | None
    ) -> Steps[tuple[Case, bool]]:
        rows, summary = yield from self._read_rows(source, run.ref)
        structures = yield from self.structures.read(source, [run], {run.ref.id: summary.versions})
        structure = structures[run.ref.id]
        sizes = read_sizes(source, {run.ref.id: structure.producers})[run.ref.id]
        indexes, recollection = indexes_of(rows), recollect(rows)
        born_at = birth_of(run, rows, first_start_in_history(source, run, rows))

        def expect_by(
            events: Mapping[Key, Sequence[Event]], requeued_at: Mapping[Key, datetime]
        ) -> Expectation:
            timeline = Timeline(structure, rows, events, requeued_at)
            return expect(run, indexes, structure, sizes, timeline, born_at)

        case = Case(
            now=source.now,
            release=identify_release(source.schema, self._settings.airflow.release),
            run=run,
            born_at=born_at or LONG_AGO,
            rows=rows,
            indexes=indexes,
            fingerprint=summary.fingerprint,
            newest_update=summary.newest_update,
            first_start=first_start(rows),
            structure=structure,
            expectation=expect_by({}, {}),
            recollection=recollection,
            difference=compare(recollection.rows, rows) if recollection else Difference(),
            dag=(yield from self.structures.dag_today(source, run, structure)),
            consumers=read_consumers(source, run.ref, rows),
        )
        missing = {*case.expectation.claims, *case.difference.gone, *(settled or ())} - rows.keys()
        case = replace(case, surroundings=read_surroundings(source, case, missing))
        is_settled = (
            settled is not None
            and not case.difference.needs_evidence
            and all(key in settled for key in case.expectation.claims)
        )
        if is_settled:
            return case, True
        yield
        case = yield from self._with_residue(source, case)
        is_short = any(key.map_index > 0 for key in case.expectation.claims)
        has_dates = source.schema.has("task_instance", "scheduled_dttm")
        requeued_at = log.last_requeued(source, run, case.born_at) if is_short and has_dates else {}
        if requeued_at or (any(key in rows for key in case.events) and sizes):
            case = replace(case, expectation=expect_by(case.events, requeued_at))
        return case, (yield from _accusations_hold(source, case))

    def _read_rows(self, source: Source, run: RunRef) -> Steps[tuple[Rows, PackedRows]]:
        """The rows, and their summary without its text."""
        count = count_rows(source, [run.id]).get(run.id, 0)
        self.require_room_for(count)
        rows: Rows = {}
        summaries = []
        for piece in pieces_of_run(source, run, count, Detail.DATES):
            rows |= unpack_rows(piece.text)
            summaries.append(piece._replace(text=""))
            yield
        return rows, joined(summaries)

    def _with_residue(self, source: Source, case: Case) -> Steps[Case]:
        run, difference, structure = case.run, case.difference, case.structure
        keys = {*case.expectation.claims, *difference.gone, *difference.replaced}
        questions = {run.ref.id: Question(case.indexes, keys, structure.producers)}
        may_be_old = not structure.names_every_task
        search = search_events(source, [run], questions, case.born_at, may_be_old)
        in_question = {key.task_id for key in keys} | case.expectation.undecided
        # After a shorter result, only the log knows of the indexes that a longer one made.
        in_question |= structure.consumers_of(tasks_run_again(case.rows))
        if not structure.names_every_task:
            in_question |= without_a_row((yield from search.tasks()), [case.indexes])
        tasks = sorted(in_question)
        triggers = {row.trigger_id for key in keys if (row := case.remembered(key))}
        subdags = [name for name in tasks if (task := case.task(name)) and task.is_subdag]
        events = yield from search.events(in_question | structure.producers_of(tasks))
        is_told_by_the_log = not (case.rows or search.unread_until)
        case = replace(
            case,
            events=events,
            log_unread_until=search.unread_until,
            passed_over=passed_over(run, structure.current, events) if is_told_by_the_log else {},
            marked_at=log.last_marked(source, run, tasks),
            archived=archived_tries(source, run.ref, tasks) if source.schema.has_regions else None,
            history=tries_in_history(source, run.ref, {k.task_id for k in difference.replaced}),
            traces=read_traces(
                source,
                run,
                case.born_after,
                list(filter(None, triggers)),
                [f"{run.ref.dag_id}.{name}" for name in subdags],
            ),
            jobs=live_jobs(source, self._settings.triggers.heartbeat_limit),
        )
        if any(case.last_success(key) for key in (*keys, *case.events) if key not in case.rows):
            return replace(case, cleared_at=last_request(source, run.ref, CLEARS, case.born_at))
        return case


def _run_is_unchanged(source: Source, case: Case) -> bool:
    """A run's state means something only beside the rows that it had in that state."""
    found = read_runs(source, [case.run.ref.id])
    return [replace(run, updated_at=case.run.updated_at) for run in found] == [case.run]


def _accusations_hold(source: Source, case: Case) -> Steps[bool]:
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
    for packed in pieces_of_spans(source, case.run.ref, spans, Detail.DATES):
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
