"""One pass over past and present runs, by structure and residue alone."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.batches import read_in_batches
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.snapshot import Snapshot
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.judge import Verdict, judge
from ti_watchdog.vanished.model import RunRef
from ti_watchdog.vanished.read import runs
from ti_watchdog.vanished.read.cases import CaseReader, Screening
from ti_watchdog.vanished.read.rows import Detail, read_rows

IDS_PER_SNAPSHOT = 20_000
TOO_LARGE = "it is too large for database.transaction_timeout or the server"


@dataclass(slots=True)
class Step:
    """What one snapshot added to the audit."""

    runs_in_all: int
    runs: int = 0
    rows: int = 0
    unjudged: list[tuple[RunRef, str]] = field(default_factory=list)
    judged: tuple[Case, Verdict] | None = None


def audit(
    database: MetadataDatabase,
    reader: CaseReader,
    since: datetime | None,
    is_wanted: Callable[[str], bool] = lambda dag_id: True,
) -> Iterator[Step]:
    """Runs that are active or ended after `since`, of wanted DAGs. No snapshot spans a step."""
    by_dag: dict[str, array[int]] = {}
    first: int | None = 0
    while first is not None:
        with database.snapshot() as snapshot:
            snapshot.schema.require(*runs.required_tables(snapshot.schema))
            found, first = runs.runs_in_window(snapshot, since, first, IDS_PER_SNAPSHOT)
        for run_id, dag_id in found:
            by_dag.setdefault(dag_id, array("q")).append(run_id)
        yield Step(0)
    # DAG by DAG, so that each structure is read once and the server's index pages are reused.
    ids = array("q", (run for dag in sorted(filter(is_wanted, by_dag)) for run in by_dag.pop(dag)))

    def screen(snapshot: Snapshot, batch: Sequence[int]) -> list[tuple[RunRef, Screening]]:
        found = runs.read_runs(snapshot, batch)
        screenings = reader.screen(snapshot, found, read_rows(snapshot, batch, Detail.KEYS))
        return [(run.ref, screenings[run.ref.id]) for run in found]

    too_large: list[int] = []
    for batch, screenings in read_in_batches(database, ids, screen, too_large.append):
        step = Step(len(ids), len(batch), sum(each.row_count for _, each in screenings))
        for run, screening in screenings:
            if screening.may_lack_rows:
                yield _read_and_judge(database, reader, run, Step(len(ids)))
            elif screening.unjudged:
                step.unjudged.append((run, screening.unjudged))
        yield step
    if too_large:
        with database.snapshot() as snapshot:
            unread = [(run.ref, TOO_LARGE) for run in runs.read_runs(snapshot, too_large)]
        yield Step(len(ids), len(too_large), unjudged=unread)


def _read_and_judge(
    database: MetadataDatabase, reader: CaseReader, run: RunRef, step: Step
) -> Step:
    try:
        with database.snapshot() as snapshot:
            cases = [
                reader.read_case(snapshot, each) for each in runs.read_runs(snapshot, [run.id])
            ]
    except OverLimitError:
        step.unjudged.append((run, TOO_LARGE))
        return step
    for case in cases:
        verdict = judge(case)
        step.judged = case, verdict
        if verdict.unjudged:
            step.unjudged.append((case.run.ref, verdict.unjudged))
    return step
