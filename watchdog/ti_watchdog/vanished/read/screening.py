"""Screens many runs cheaply for the few that may lack a row, by the sizes of their mapped tasks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache
from typing import Any, NamedTuple

from ti_watchdog.checks import batched
from ti_watchdog.metadb.batches import Steps
from ti_watchdog.metadb.dag_runs import LONG_AGO, Run
from ti_watchdog.metadb.source import Source
from ti_watchdog.metadb.structure import RunStructure
from ti_watchdog.vanished.detect.expected import Expectation, expect
from ti_watchdog.vanished.model import Indexes, Sizes, unpack_indexes
from ti_watchdog.vanished.read.events import Question, search_events
from ti_watchdog.vanished.read.rows import PackedRows

NOTHING_OPEN = Expectation()

Producers = Mapping[int, Set[str]]
"""By `dag_run.id`, the tasks whose results its mapped tasks expand over."""

# Each query asks about one task, and several go as one `UNION ALL`. For a list of tasks, MySQL
# would follow an index only as far as the DAG, and read all its history.
TASKS_PER_QUERY = 50

SIZES_IN_TASK_MAP = """
SELECT dr.id, m.task_id, 0, m.length FROM dag_run dr {by_id}
{join} task_map m {by_id} ON m.dag_id = dr.dag_id AND m.run_id = dr.run_id
WHERE dr.id IN :ids{n} AND m.task_id = :task{n} AND m.map_index = -1
"""
"""For runs that are new, changed or audited: the length of what each mapped task expands over."""

# A mapped producer's size is the number of its results. No value is read.
SIZES_IN_XCOM = """
SELECT dr.id, x.task_id, 0, CASE WHEN MAX(x.map_index) >= 0 THEN COUNT(*) ELSE MAX({length}) END
FROM dag_run dr {by_id} {join} {xcom} x {by_id} ON x.dag_run_id = dr.id
WHERE dr.id IN :ids{n} AND x.task_id = :task{n} AND x."key" = 'return_value' GROUP BY 1, 2
"""
"""For such runs with mapped tasks: how many results there are. No value is read."""

SIZES_IN_XCOM_V2 = """
SELECT dr.id, ti.task_id, {iteration},
       CASE WHEN MAX({map_index}) >= 0 THEN COUNT(*) ELSE MAX(x.mapped_length) END
FROM dag_run dr {by_id}
{join} task_instance ti {by_key} ON ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id {regions}
{join} xcom_v2 x {by_row} ON x.task_instance_id = ti.id AND x."key" = 'return_value'
WHERE dr.id IN :ids{n} AND ti.task_id = :task{n} AND ti.working_set = TRUE
GROUP BY 1, 2, 3
"""
"""For such runs with mapped tasks: that count in Airflow 3.4, for each pass of a loop."""

PRODUCERS_RUN_AGAIN = """
SELECT DISTINCT dr.id, ti.task_id FROM dag_run dr {by_id}
{join} task_instance ti {by_key} ON ti.dag_id = dr.dag_id AND ti.run_id = dr.run_id
WHERE dr.id IN :ids{n} AND ti.task_id = :task{n} AND ti.try_number > 1
"""
"""For such runs with mapped tasks: whether a length may once have been greater."""


class Screening(NamedTuple):
    may_lack_rows: bool
    unjudged: str | None


class _Undecided(NamedTuple):
    """A run of which only the log can tell whether it lacks a row."""

    run: Run
    indexes: Indexes
    tasks: set[str]
    names_every_task: bool


def screen(
    source: Source,
    runs: Sequence[Run],
    rows: Mapping[int, PackedRows],
    structures: Mapping[int, RunStructure],
) -> Steps[dict[int, Screening]]:
    producers = {run: structure.producers for run, structure in structures.items()}
    sizes, run_again = read_sizes(source, producers), _producers_run_again(source, producers)
    screenings = {}
    undecided: defaultdict[tuple[str, bool], list[_Undecided]] = defaultdict(list)
    shared_indexes = cache(unpack_indexes)  # Runs of one DAG mostly have the same keys.
    whole: dict[Hashable, Expectation] = {}
    for run in runs:
        indexes, structure = shared_indexes(rows[run.ref.id].text), structures[run.ref.id]
        likeness = _likeness(rows[run.ref.id], structure, sizes[run.ref.id])
        expectation = whole.get(likeness) or expect(run, indexes, structure, sizes[run.ref.id])
        if likeness and expectation == NOTHING_OPEN:
            whole[likeness] = NOTHING_OPEN
        screenings[run.ref.id] = Screening(bool(expectation.claims), expectation.unjudged)
        tasks = expectation.undecided | structure.consumers_of(run_again[run.ref.id])
        if (tasks or not structure.names_every_task) and not expectation.claims:
            undecided[run.ref.dag_id, run.began_on_airflow_2].append(
                _Undecided(run, indexes, tasks, structure.names_every_task)
            )
    for alike in undecided.values():
        for run_id in (yield from _runs_with_residue(source, alike)):
            screenings[run_id] = screenings[run_id]._replace(may_lack_rows=True)
    return screenings


def without_a_row(tasks: set[str], runs: Iterable[Indexes]) -> set[str]:
    """In one of the runs at least."""
    return set().union(*(tasks - {task_id for task_id, _ in indexes} for indexes in runs))


def _likeness(rows: PackedRows, structure: RunStructure, sizes: Sizes) -> Hashable:
    """If one run is whole, so is each with the same likeness. None where its dates matter too."""
    is_rewritten = any(each.changed_at for each in structure.versions)
    if is_rewritten or not (structure.version_ids and structure.names_every_task):
        return None
    return rows.text, structure.version_ids, frozenset(sizes.items())


def _runs_with_residue(source: Source, alike: Sequence[_Undecided]) -> Steps[set[int]]:
    runs = [each.run for each in alike]
    unnamed = [each.indexes for each in alike if not each.names_every_task]
    questions = {each.run.ref.id: Question(each.indexes) for each in alike}
    since = min(run.born_after or LONG_AGO for run in runs)
    search = search_events(source, runs, questions, since, bool(unnamed))
    tasks = set().union(*(each.tasks for each in alike))
    if unnamed:
        tasks |= without_a_row((yield from search.tasks()), unnamed)
    return (yield from search.runs_with_events(tasks))


def size_tables(source: Source) -> tuple[str, ...]:
    """Without these, a lost last index is found only by memory and the log."""
    return ("xcom_v1", "xcom_v2") if source.schema.has_regions else ("task_map", "xcom")


def read_sizes(source: Source, producers: Producers) -> defaultdict[int, Sizes]:
    """The sizes that runs' mapped tasks expand over.

    By `dag_run.id`.
    """
    queries = {"task_map": SIZES_IN_TASK_MAP, "xcom_v2": SIZES_IN_XCOM_V2}
    sizes: defaultdict[int, Sizes] = defaultdict(dict)
    for table in filter(source.schema.has, size_tables(source)):
        sql = queries.get(table, SIZES_IN_XCOM)
        for run, task_id, iteration, size in _for_each_task(source, sql, producers):
            if size is not None:
                sizes[run][task_id, int(iteration)] = int(size)
    return sizes


def _producers_run_again(source: Source, producers: Producers) -> defaultdict[int, set[str]]:
    by_run: defaultdict[int, set[str]] = defaultdict(set)
    for run, task_id in _for_each_task(source, PRODUCERS_RUN_AGAIN, producers):
        by_run[run].add(task_id)
    return by_run


def _for_each_task(source: Source, sql: str, producers: Producers) -> Iterator[Any]:
    schema = source.schema
    parts = {
        "join": source.join_in_order,
        "by_id": schema.using_primary_key,
        "by_key": schema.using_key_index,
        "by_row": schema.using("xcom_v2_ti_key_uq"),
        "xcom": "xcom_v1" if schema.has_regions else "xcom",
        "length": "x.mapped_length" if schema.has_regions else "CAST(NULL AS DECIMAL)",
        "iteration": schema.iteration,
        "map_index": schema.map_index,
        "regions": schema.region_join,
    }
    runs_by_task = defaultdict(list)
    for run, tasks in producers.items():
        for task_id in tasks:
            runs_by_task[task_id].append(run)
    for batch in batched(sorted(runs_by_task), TASKS_PER_QUERY):
        values: dict[str, object] = {}
        for number, task_id in enumerate(batch):
            values |= {f"task{number}": task_id, f"ids{number}": runs_by_task[task_id]}
        queries = (sql.format(n=number, **parts) for number in range(len(batch)))
        yield from source.rows(" UNION ALL ".join(queries), **values)
