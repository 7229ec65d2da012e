"""The task instances of runs, packed as `model.unpack_rows` reads them, a large run in pieces."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence, Sized
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from ti_watchdog.errors import OverLimitError, UnreadRunError, WatchdogError
from ti_watchdog.metadb.batches import (
    FIELD,
    RECORD,
    as_text,
    checksum,
    concat,
    pack,
    read_packed,
    text_or_empty,
    whole,
)
from ti_watchdog.metadb.dag_runs import NO_STATE, UNMAPPED, Run, RunRef
from ti_watchdog.metadb.source import Source
from ti_watchdog.metadb.versions import TOO_MANY_VERSIONS
from ti_watchdog.timestamps import as_utc
from ti_watchdog.vanished.model import (
    HIGHEST_INDEX,
    ArchivedTry,
    Key,
    Rows,
    row_count,
    tasks_run_again,
)

TOO_LARGE = "it is too large for database.transaction_timeout or the server"
TOO_MANY_ROWS = "it has more rows than vanished.max_run_rows"
KEEPS_CHANGING = "it changed each time that it was read"
UNREAD = {
    TOO_LARGE: "raise database.transaction_timeout",
    TOO_MANY_ROWS: "raise vanished.max_run_rows",
    TOO_MANY_VERSIONS: "they have too many DAG versions",
    KEEPS_CHANGING: "they kept changing, so try again",
}
"""What a command says of such runs as it ends."""

# A subquery for each run, which MySQL answers a quarter faster than a GROUP BY.
ROWS_OF_RUNS = """
SELECT dr.id, (SELECT {summary} FROM task_instance ti {index} {regions}
               WHERE ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id AND {live})
FROM dag_run dr {by_id} WHERE dr.id IN :ids
"""
"""For runs that are new, changed or audited: their rows, in one of three degrees of detail."""

OF_RUN = """(SELECT {aggregate} FROM task_instance ti {index}
WHERE ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id AND {live})"""
ROW_COUNTS = "SELECT COUNT(*), {packed} FROM dag_run dr {by_id} WHERE dr.id IN :ids"
"""For runs that are audited or may have lost a row: how many rows each has, from an index."""

ARCHIVED_TRIES = """
SELECT COUNT(*), {packed} FROM task_instance ti {regions}
WHERE ti.dag_id = :dag_id AND ti.run_id IN :runs AND ti.task_id IN :tasks
  AND ti.working_set IS NULL
"""
"""For a run that may have lost a row: the earlier tries of the tasks in question."""

TRIES_IN_HISTORY = """
SELECT task_id, map_index, MAX(try_number) FROM task_instance_history
WHERE dag_id = :dag_id AND run_id = :run_id AND task_id IN :tasks GROUP BY task_id, map_index
"""
"""For a row that has a new id: whether a retry or a clear accounts for that."""

FIRST_START_IN_HISTORY = """
SELECT MIN(start_date) FROM task_instance_history
WHERE dag_id = :dag_id AND run_id = :run_id AND task_id IN :tasks
"""
"""For a cleared run that may have lost a row and has no date of creation: its first try."""

ROWS_PER_PIECE = 10_000
# If the server cannot give even this many rows, smaller pieces would only add to its load.
SMALLEST_PIECE = 250
MOST_SEEKS = 10_000

TASKS_OF_RUN = """
SELECT COUNT(*), {packed} FROM (
    SELECT ti.task_id, COUNT(*) AS held, MIN(ti.{place}) AS lowest, MAX(ti.{place}) AS highest
    FROM task_instance ti {index}
    WHERE ti.dag_id = :dag_id AND ti.run_id = :run_id AND {live} GROUP BY ti.task_id) tasks
"""
"""For a run of more than 10,000 rows: how many each task has, so as to read them in pieces."""

ROWS_OF_TASKS = """
SELECT {summary} FROM task_instance ti {index} {regions}
WHERE ti.dag_id = :dag_id AND ti.task_id IN :tasks AND ti.run_id = :run_id
  AND ti.{place} BETWEEN :first AND :last AND {live}
"""
"""One such piece. Also before a loss is reported: the rows of the tasks in question, once more."""


def why_unread(error: OverLimitError) -> str:
    """Such a run is named as not judged, and the others go on."""
    return str(error) if isinstance(error, UnreadRunError) else TOO_LARGE


def require_few_seeks(runs: Sized, *lists: Sized) -> None:
    """A query about several runs looks into an index for each combination of its lists."""
    if len(runs) > 1 and math.prod(map(len, (runs, *lists))) > MOST_SEEKS:
        raise OverLimitError("these runs lack too many rows to be read together")


def require_all_read(reasons: Collection[str]) -> None:
    """`reasons` are all those for which a command left runs out."""
    if advice := [text for reason, text in UNREAD.items() if reason in reasons]:
        raise WatchdogError(f"some runs could not be read: {'; '.join(advice)}")


class Detail(Enum):
    KEYS = auto()
    STATES = auto()
    DATES = auto()


class PackedRows(NamedTuple):
    text: str = ""
    fingerprint: str = "0:0"
    newest_update: datetime | None = None
    versions: frozenset[str] = frozenset()


def of_each_run(source: Source, aggregate: str) -> str:
    """SQL for a value over the rows of the run `dr`."""
    schema = source.schema
    return OF_RUN.format(aggregate=aggregate, index=schema.using_run_index, live=schema.live())


def identity_of_row(source: Source) -> str:
    """SQL for the primary key within a run. In Airflow 3 that changes with each try."""
    if source.schema.has("task_instance", "id"):
        return as_text(source, "ti.id")
    return concat(source, ":", "ti.task_id", "ti.map_index")


def fingerprint_of_rows(source: Source) -> str:
    """SQL for `count:checksum`."""
    return concat(source, ":", "COUNT(*)", checksum(source, identity_of_row(source)))


def count_rows(source: Source, ids: Collection[int]) -> dict[int, int]:
    """By `dag_run.id`, of the runs that exist."""
    packed = pack(source, "dr.id", of_each_run(source, "COUNT(*)"))
    sql = ROW_COUNTS.format(packed=packed, by_id=source.schema.using_primary_key)
    found = (record.split(FIELD) for record in read_packed(source, sql, ids=list(ids)))
    return {int(run): int(rows) for run, rows in found}


def read_rows(source: Source, ids: Collection[int], detail: Detail) -> dict[int, PackedRows]:
    """By `dag_run.id`, for every id that was asked for."""
    schema = source.schema
    sql = ROWS_OF_RUNS.format(
        summary=_summary_of_rows(source, detail),
        index=schema.using("ti_dag_run"),
        by_id=schema.using_primary_key,
        regions=schema.region_join,
        live=schema.live(),
    )
    found = {run: unpacked(summary) for run, summary in source.rows(sql, ids=list(ids))}
    return dict.fromkeys(ids, PackedRows()) | found


def _summary_of_rows(source: Source, detail: Detail) -> str:
    """SQL for an aggregate that `unpacked` reads."""
    parts = (
        "CONCAT(COUNT(*), ':', 0)" if detail is Detail.KEYS else fingerprint_of_rows(source),
        "''" if detail is Detail.KEYS else text_or_empty("MAX(ti.updated_at)"),
        f"COALESCE({_distinct_versions(source)}, '')",
        f"COALESCE({pack(source, *row_fields(source, detail))}, '')",
    )
    return concat(source, FIELD, *parts)


def unpacked(summary: str | None) -> PackedRows:
    if summary is None:
        raise OverLimitError("a run's rows exceed the server's max_allowed_packet")
    fingerprint, newest, versions, packed = summary.split(FIELD, 3)
    return PackedRows(
        whole(packed, row_count(fingerprint)),
        fingerprint,
        as_utc(newest or None),
        frozenset(versions.split(",") if versions else ()),
    )


def joined(pieces: Sequence[PackedRows]) -> PackedRows:
    """As if the pieces of a run had been read at once."""
    totals = (sum(int(each.fingerprint.split(":")[part]) for each in pieces) for part in (0, 1))
    return PackedRows(
        RECORD.join(each.text for each in pieces if each.text),
        ":".join(map(str, totals)),
        # A row of the first piece may have changed since, and must not look older than this.
        pieces[0].newest_update if pieces else None,
        frozenset().union(*(each.versions for each in pieces)),
    )


def archived_tries(
    source: Source, runs: Sequence[RunRef], tasks: Collection[str]
) -> dict[str, dict[Key, list[ArchivedTry]]]:
    """By run id, for runs of one DAG. From 3.4, where a cascade leaves earlier tries behind."""
    tries: dict[str, dict[Key, list[ArchivedTry]]] = {run.run_id: {} for run in runs}
    if not source.schema.has_regions or not tasks:
        return tries
    fields = _id_tail(source), *map(text_or_empty, ("ti.archived_reason", "ti.updated_at"))
    sql = ARCHIVED_TRIES.format(
        packed=pack(source, *fields, *row_fields(source, Detail.KEYS), "ti.run_id"),
        regions=source.schema.region_join,
    )
    found = read_packed(source, sql, dag_id=runs[0].dag_id, runs=list(tries), tasks=list(tasks))
    for record in found:
        id_tail, reason, updated, index, iteration, task_id, run_id = record.split(FIELD, 6)
        tries[run_id].setdefault(Key(task_id, int(index), int(iteration)), []).append(
            ArchivedTry(id_tail, reason == "superseded", as_utc(updated or None))
        )
    return tries


def first_start_in_history(source: Source, run: Run, rows: Rows) -> datetime | None:
    """A clear moves a run's dates, but its earlier tries go only when it is deleted."""
    schema = source.schema
    is_of_use = schema.has("task_instance_history") and not schema.has("dag_run", "created_at")
    tasks = sorted(tasks_run_again(rows))
    if not (is_of_use and run.was_cleared and tasks):
        return None
    started: datetime | None = source.value(
        FIRST_START_IN_HISTORY, dag_id=run.ref.dag_id, run_id=run.ref.run_id, tasks=tasks
    )
    return as_utc(started)


def tries_in_history(source: Source, run: RunRef, tasks: Collection[str]) -> dict[Key, int]:
    """The last try that a retry or a clear recorded. The history dies with its row."""
    if not source.schema.has("task_instance_history") or not tasks:
        return {}
    rows = source.rows(TRIES_IN_HISTORY, dag_id=run.dag_id, run_id=run.run_id, tasks=list(tasks))
    return {Key(task_id, index): last_try for task_id, index, last_try in rows}


def row_fields(source: Source, detail: Detail) -> list[str]:
    fields = []
    if detail is not Detail.KEYS:
        fields += [
            f"COALESCE(ti.state, '{NO_STATE}')",
            "COALESCE(ti.try_number, 0)",
            _id_tail(source),
            "COALESCE(ti.trigger_id, 0)",
        ]
    if detail is Detail.DATES:
        fields += map(text_or_empty, ("ti.start_date", "ti.end_date", "ti.updated_at"))
        has_schedule = source.schema.has("task_instance", "scheduled_dttm")
        fields.append(text_or_empty("ti.scheduled_dttm") if has_schedule else "''")
        fields.append("COALESCE(ti.max_tries, -1)")
    return [*fields, source.schema.map_index, source.schema.iteration, "ti.task_id"]


def _id_tail(source: Source) -> str:
    if not source.schema.has("task_instance", "id"):
        return "''"
    return (
        "substr(ti.id, -8)"
        if source.dialect == "sqlite"
        else f"RIGHT({as_text(source, 'ti.id')}, 8)"
    )


def _distinct_versions(source: Source) -> str:
    if not source.schema.has_versions:
        return "NULL"
    if source.dialect == "postgresql":
        return "string_agg(DISTINCT ti.dag_version_id || '', ',')"
    return "GROUP_CONCAT(DISTINCT ti.dag_version_id)"


class Span(NamedTuple):
    """A task's rows, which are expected between two map indexes."""

    task_id: str
    rows: int
    first: int
    last: int
    is_part: bool = False
    """Only those between the two are wanted."""


def pieces_of_run(source: Source, run: RunRef, rows: int, detail: Detail) -> Iterator[PackedRows]:
    """`rows` is how many it had a moment ago."""
    size = ROWS_PER_PIECE
    if rows <= size:
        try:
            whole = read_rows(source, [run.id], detail)[run.id]
        except OverLimitError as error:
            size = _smaller(rows, error)
        else:
            yield whole
            return
    yield from pieces_of_spans(source, run, _spans(source, run), detail, size)


def pieces_of_spans(
    source: Source, run: RunRef, spans: Iterable[Span], detail: Detail, size: int | None = None
) -> Iterator[PackedRows]:
    pending, size = deque(spans), size or ROWS_PER_PIECE
    while pending:
        piece = _take(pending, size)
        try:
            packed = _read(source, run, piece, detail)
        except OverLimitError as error:
            size = _smaller(min(sum(span.rows for span in piece), size), error)
            pending.extendleft(reversed(piece))
        else:
            yield packed


def _smaller(rows: int, error: OverLimitError) -> int:
    if rows <= SMALLEST_PIECE:
        raise error
    return rows // 4


def _take(pending: deque[Span], size: int) -> list[Span]:
    """Several whole tasks, or a part of one."""
    span = pending.popleft()
    if span.rows > size and (end := span.first + size) <= span.last:
        rest = min(span.rows, span.last - end + 1)
        pending.appendleft(Span(span.task_id, rest, end, span.last, is_part=True))
        return [Span(span.task_id, size, span.first, end - 1, is_part=True)]
    piece, rows = [span], span.rows
    while pending and not (span.is_part or pending[0].is_part) and rows + pending[0].rows <= size:
        piece.append(pending.popleft())
        rows += piece[-1].rows
    return piece


def _spans(source: Source, run: RunRef) -> list[Span]:
    schema = source.schema
    sql = TASKS_OF_RUN.format(
        packed=pack(source, "held", "lowest", "highest", "task_id"),
        place=schema.index_column,
        index=schema.using("ti_dag_run"),
        live=schema.live(),
    )
    found = read_packed(source, sql, dag_id=run.dag_id, run_id=run.run_id)
    tasks = (record.split(FIELD, 3) for record in found)
    return [Span(task_id, int(rows), int(first), int(last)) for rows, first, last, task_id in tasks]


def _read(source: Source, run: RunRef, piece: Sequence[Span], detail: Detail) -> PackedRows:
    schema, span = source.schema, piece[0]
    sql = ROWS_OF_TASKS.format(
        summary=_summary_of_rows(source, detail),
        index=schema.using_key_index,
        regions=schema.region_join,
        place=schema.index_column,
        live=schema.live(),
    )
    summary = source.value(
        sql,
        dag_id=run.dag_id,
        run_id=run.run_id,
        tasks=[each.task_id for each in piece],
        first=span.first if span.is_part else UNMAPPED,
        last=span.last if span.is_part else HIGHEST_INDEX,
    )
    return unpacked(summary)
