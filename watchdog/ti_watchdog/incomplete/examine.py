"""Takes runs from their ids to their incidents, for the daemon and for `audit`."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from ti_watchdog.checks import batched
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import DatabaseError, OverLimitError
from ti_watchdog.incident import Incident, Kind, incident_id
from ti_watchdog.incomplete import queries
from ti_watchdog.incomplete.evidence import Cause, IncompleteEvidence
from ti_watchdog.incomplete.judge import (
    Block,
    Ending,
    Finding,
    Tally,
    count_states,
    explain,
    is_the_schedulers,
)
from ti_watchdog.incomplete.view import IncompleteView
from ti_watchdog.metadb.batches import Batches, finish
from ti_watchdog.metadb.dag_runs import Run, RunRef, read_runs, runs_in_window
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.run_structures import StructureReader
from ti_watchdog.metadb.schema import Release, identify_release
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import iso, utc_now

RUNS_PER_QUERY = 100
TASKS_NAMED = 20


class Result(NamedTuple):
    run: RunRef
    incidents: Sequence[Incident] = ()
    is_final: bool = True
    """If not, the run is changing, and has to be looked at again."""
    error: OverLimitError | None = None
    """Why it could not be examined."""


class Examiner:
    def __init__(
        self,
        settings: Settings,
        structures: StructureReader,
        has_lost_rows: Callable[[RunRef], bool] = lambda run: False,
    ) -> None:
        self._settings = settings
        self._structures = structures
        self._has_lost_rows = has_lost_rows

    def proved(self, source: Source, blocks: Mapping[int, Block]) -> set[int]:
        release, since = self._release(source), source.now - self._settings.incomplete.grace
        return {run for run, block in blocks.items() if block.is_proved(release, since)}

    def screen(self, source: Source, ids: Collection[int]) -> set[int]:
        """Those that have ended and may be incomplete."""
        found: set[int] = set()
        for batch in (batches := Batches(((run, 1) for run in ids), RUNS_PER_QUERY)):
            try:
                found |= queries.worth_a_look(source, batch)
            except OverLimitError as error:
                if not batches.split(error):
                    found.add(batch[0])  # To examine it fails too, and that is said.
        return found

    def examine(self, source: Source, run: Run, block: Block | None) -> Result:
        try:
            return self._examine(source, run, block)
        except OverLimitError as error:
            return Result(run.ref, error=error)

    def _examine(self, source: Source, run: Run, block: Block | None) -> Result:
        if not (block if run.is_active else run.end_date and is_the_schedulers(run)):
            return Result(run.ref)
        tallies, versions = queries.read_tallies(source, run.ref)
        release, findings = self._release(source), []
        if run.is_active and block:
            findings = [Finding(block.cause, dag=block.dag)]
        elif run.end_date:
            steps = self._structures.read(source, [run], {run.ref.id: versions})
            ending = Ending(run, run.end_date, release, finish(steps)[run.ref.id], tallies)
            if ending.may_be_halfway(source.now):
                return Result(run.ref, is_final=False)
            if ending.needs_a_closer_look:
                traces = queries.read_traces(source, ending)
                findings = explain(ending, traces, self._has_lost_rows(run.ref))
        # A run's state means something only beside the rows that it had in that state.
        if findings and read_runs(source, [run.ref.id]) != [run]:
            return Result(run.ref, is_final=False)
        return Result(run.ref, [_incident(run, each, tallies, release) for each in findings])

    def _release(self, source: Source) -> Release:
        return identify_release(source.schema, self._settings.airflow.release)


def incomplete_id(run: RunRef, cause: Cause) -> str:
    return incident_id(Kind.INCOMPLETE, *run, cause.value)


def _incident(run: Run, finding: Finding, tallies: Sequence[Tally], release: Release) -> Incident:
    evidence: IncompleteEvidence = {
        "airflow_release": str(release),
        "run": {
            "id": run.ref.id,
            "state": run.state,
            "run_type": run.run_type,
            "logical_date": iso(run.logical_date),
            "queued_at": iso(run.queued_at),
            "start_date": iso(run.start_date),
            "end_date": iso(run.end_date),
        },
        "states": count_states(tallies),
        "tasks": list(finding.tasks[:TASKS_NAMED]),
        "tasks_total": len(finding.tasks),
        "obstruction": finding.obstruction,
        "dag": finding.dag,
        "advice": [],
    }
    task = finding.tasks[0] if len(finding.tasks) == 1 else None
    incident = Incident(
        id=incomplete_id(run.ref, finding.cause),
        kind=Kind.INCOMPLETE,
        detected_at=utc_now(),
        summary="",
        dag_id=run.ref.dag_id,
        run_id=run.ref.run_id,
        task_id=task["task_id"] if task else None,
        map_index=task["map_index"] if task and task["rows"] == 1 else None,
        cause=finding.cause.value,
        group=finding.cause.value,
        evidence=evidence,
    )
    return IncompleteView(incident).reworded()


class IncompleteAudit:
    """The incomplete runs of an audit, with the totals that it adds up on the way."""

    def __init__(self) -> None:
        self.found: Counter[tuple[str, str]] = Counter()
        """By DAG and cause."""
        self.runs = 0
        self.too_large: list[RunRef] = []
        self.error: DatabaseError | None = None
        """Kept for the end, so that the lost rows are still reported whole."""

    def incidents(
        self,
        database: MetadataDatabase,
        settings: Settings,
        since: datetime | None,
        is_wanted: Callable[[str], bool] = lambda dag_id: True,
    ) -> Iterator[Incident]:
        examiner = Examiner(settings, StructureReader())
        try:
            with database.reading() as source:
                for result in _results(source, examiner, since, is_wanted):
                    self.too_large += [result.run] if result.error else []
                    self.runs += bool(result.incidents)
                    self.found.update((result.run.dag_id, str(i.cause)) for i in result.incidents)
                    yield from result.incidents
        except DatabaseError as error:
            self.error = error


def _results(
    source: Source, examiner: Examiner, since: datetime | None, is_wanted: Callable[[str], bool]
) -> Iterator[Result]:
    queries.require_tables(source.schema)
    blocks = {
        run: each for run, each in queries.passed_by(source).items() if is_wanted(each.dag_id)
    }
    blocks = {run: blocks[run] for run in examiner.proved(source, blocks)}
    in_doubt = set(blocks)
    first: int | None = 0
    while first is not None:
        found, first = runs_in_window(source, since, first)
        in_doubt |= examiner.screen(source, [run for run, dag_id in found if is_wanted(dag_id)])
    for ids in batched(sorted(in_doubt)):
        for run in sorted(read_runs(source, ids), key=lambda each: each.ref):
            yield examiner.examine(source, run, blocks.get(run.ref.id))
