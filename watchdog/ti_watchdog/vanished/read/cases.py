"""Screens many runs cheaply, and reads all the evidence of the few that may lack a row."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from ti_watchdog.config.settings import Settings
from ti_watchdog.metadb.jobs import live_jobs
from ti_watchdog.metadb.release import identify_release
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.expected import Expectation, birth_of, expect
from ti_watchdog.vanished.detect.judge import lacks_row
from ti_watchdog.vanished.detect.memory import Difference, Recollection, compare
from ti_watchdog.vanished.detect.passed_over import passed_over
from ti_watchdog.vanished.detect.timeline import Timeline
from ti_watchdog.vanished.model import (
    Indexes,
    Key,
    Run,
    first_start,
    indexes_of,
    tasks_run_again,
    unpack_indexes,
    unpack_rows,
)
from ti_watchdog.vanished.read import log
from ti_watchdog.vanished.read.assets import read_consumers
from ti_watchdog.vanished.read.events import EventSearch
from ti_watchdog.vanished.read.rows import (
    Detail,
    PackedRows,
    archived_tries,
    first_start_in_history,
    read_rows,
    tries_in_history,
)
from ti_watchdog.vanished.read.sizes import producers_run_again, read_sizes
from ti_watchdog.vanished.read.structures import StructureReader
from ti_watchdog.vanished.read.traces import read_traces
from ti_watchdog.vanished.residue import Event

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


class Screening(NamedTuple):
    may_lack_rows: bool
    unjudged: str | None
    row_count: int


class _Undecided(NamedTuple):
    """A run of which only the log can tell whether it lacks a row."""

    run: Run
    indexes: Indexes
    tasks: set[str]
    names_every_task: bool


class CaseReader:
    """Safe to share between threads, which then share its cache of DAG structures."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._structures = StructureReader()

    def screen(
        self, snapshot: Snapshot, runs: Sequence[Run], rows: Mapping[int, PackedRows]
    ) -> dict[int, Screening]:
        """By `dag_run.id`. It may flag a whole run, but passes none that `judge` would fault."""
        structures = self._structures.read(snapshot, runs, rows)
        sizes = read_sizes(snapshot, structures)
        run_again = producers_run_again(snapshot, structures)
        screenings = {}
        undecided: defaultdict[tuple[str, bool], list[_Undecided]] = defaultdict(list)
        for run in runs:
            indexes, structure = unpack_indexes(rows[run.ref.id].text), structures[run.ref.id]
            expectation = expect(run, indexes, structure, sizes[run.ref.id])
            screenings[run.ref.id] = Screening(
                bool(expectation.claims), expectation.unjudged, sum(map(len, indexes.values()))
            )
            tasks = expectation.undecided | structure.consumers_of(run_again[run.ref.id])
            if (tasks or not structure.names_every_task) and not expectation.claims:
                undecided[run.ref.dag_id, run.began_on_airflow_2].append(
                    _Undecided(run, indexes, tasks, structure.names_every_task)
                )
        for alike in undecided.values():
            for run_id in _runs_with_residue(snapshot, alike):
                screenings[run_id] = screenings[run_id]._replace(may_lack_rows=True)
        return screenings

    def read_case(
        self,
        snapshot: Snapshot,
        run: Run,
        recollection: Recollection | None = None,
        settled: Collection[Key] | None = None,
    ) -> Case:
        """Read all the evidence, or stop at the rows if they lack only the `settled` keys."""
        by_run = read_rows(snapshot, [run.ref.id], Detail.DATES)
        structures = self._structures.read(snapshot, [run], by_run)
        packed, structure = by_run[run.ref.id], structures[run.ref.id]
        sizes = read_sizes(snapshot, structures)[run.ref.id]
        rows = unpack_rows(packed.text)
        indexes = indexes_of(rows)
        born_at = birth_of(run, rows, first_start_in_history(snapshot, run, rows))

        def expect_by(events: Mapping[Key, Sequence[Event]]) -> Expectation:
            timeline = Timeline(structure, rows, events)
            return expect(run, indexes, structure, sizes, timeline, born_at)

        case = Case(
            now=snapshot.now,
            release=identify_release(snapshot.schema, self._settings.airflow.release),
            run=run,
            born_at=born_at or LONG_AGO,
            rows=rows,
            indexes=indexes,
            fingerprint=packed.fingerprint,
            newest_update=packed.newest_update,
            first_start=first_start(rows),
            structure=structure,
            expectation=expect_by({}),
            recollection=recollection,
            difference=compare(recollection.rows, rows) if recollection else Difference(),
            dag=self._structures.dag_today(snapshot, run, structure),
            consumers=read_consumers(snapshot, run.ref, rows),
        )
        is_settled = (
            settled is not None
            and not case.difference.needs_evidence
            and all(key in settled for key in case.expectation.claims)
        )
        if is_settled:
            return case
        case = self._with_residue(snapshot, case)
        return replace(case, expectation=expect_by(case.events)) if sizes else case

    def _with_residue(self, snapshot: Snapshot, case: Case) -> Case:
        run, difference = case.run, case.difference
        keys = [*case.expectation.claims, *difference.gone, *difference.replaced]
        search = EventSearch(snapshot, [run], case.born_at, not case.structure.names_every_task)
        in_question = {key.task_id for key in keys} | case.expectation.undecided
        # After a shorter result, only the log knows of the indexes that a longer one made.
        in_question |= case.structure.consumers_of(tasks_run_again(case.rows))
        if not case.structure.names_every_task:
            in_question |= _without_a_row(search.tasks(), [case.indexes])
        tasks = sorted(in_question)
        triggers = {row.trigger_id for key in keys if (row := case.remembered(key))}
        subdags = [name for name in tasks if (task := case.task(name)) and task.is_subdag]
        events = search.events(in_question | case.structure.producers_of(tasks))
        case = replace(
            case,
            events=events,
            passed_over={} if case.rows else passed_over(run, case.structure.current, events),
            marked_at=log.last_marked(snapshot, run, tasks),
            archived=archived_tries(snapshot, run.ref, tasks)
            if snapshot.schema.has_regions
            else None,
            history=tries_in_history(snapshot, run.ref, {k.task_id for k in difference.replaced}),
            traces=read_traces(
                snapshot,
                run,
                case.born_after,
                list(filter(None, triggers)),
                [f"{run.ref.dag_id}.{name}" for name in subdags],
            ),
            jobs=live_jobs(snapshot, self._settings.triggers.heartbeat_limit),
        )
        if any(case.last_success(key) for key in (*keys, *case.events) if key not in case.rows):
            return replace(case, cleared_at=log.last_cleared(snapshot, run, case.born_at))
        return case


def _runs_with_residue(snapshot: Snapshot, alike: Sequence[_Undecided]) -> list[int]:
    runs = [each.run for each in alike]
    unnamed = [each.indexes for each in alike if not each.names_every_task]
    search = EventSearch(snapshot, runs, min(r.born_after or LONG_AGO for r in runs), bool(unnamed))
    tasks = set().union(*(each.tasks for each in alike))
    if unnamed:
        tasks |= _without_a_row(search.tasks(), unnamed)
    logged = search.keys(tasks)
    return [
        run.ref.id
        for run, indexes, *_ in alike
        if any(lacks_row(key, indexes) for key in logged.get(run.ref.id, ()))
    ]


def _without_a_row(tasks: set[str], runs: Iterable[Indexes]) -> set[str]:
    """In one of the runs at least."""
    return set().union(*(tasks - {task_id for task_id, _ in indexes} for indexes in runs))
