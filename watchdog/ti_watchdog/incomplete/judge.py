"""What a run's rows prove about its outcome. Where an ordinary operation fits too, it says nothing.

A row that is gone is the business of the check for lost rows, and never a finding here.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from ti_watchdog.incomplete.evidence import (
    Blocker,
    Cause,
    Obstacle,
    Obstruction,
    UndoneTask,
    UnparsedDag,
)
from ti_watchdog.metadb.dag_runs import NO_STATE, UNMAPPED, Run
from ti_watchdog.metadb.schema import Release
from ti_watchdog.metadb.structure import RunStructure, Structure, Task, producers
from ti_watchdog.timestamps import iso

REMOVED, UPSTREAM_FAILED = "removed", "upstream_failed"
AT_A_STANDSTILL = (NO_STATE, "success", "skipped", REMOVED, UPSTREAM_FAILED)
# Only the scheduler moves a row on from these, and it does not look at a run that has ended.
WAITING = (NO_STATE, "scheduled", "up_for_retry", "up_for_reschedule")
BETWEEN_TRIES = ("up_for_retry", "up_for_reschedule")
UNFINISHED_TRY = ("running", "deferred", "awaiting_input", "failed", *BETWEEN_TRIES)

# Rows and runs get their dates from different machines.
CLOCK_SKEW = timedelta(seconds=1)
# How long the scheduler may take from the start of its look at a run to its verdict.
VERDICT_TAKES, MORE_FOR_EACH_ROW = timedelta(seconds=5), timedelta(milliseconds=10)
# A script may clear a task first, and queue its run next.
SECOND_STEP_WITHIN = timedelta(minutes=1)

WITH_UNLOGGED_MARKS = Release((2, 0, 0), (2, 9, 0))
# These run a pinned run whose version is gone on the latest one.
FALLS_BACK_TO_LATEST = Release((3, 3, 2), None)


class Tally(NamedTuple):
    """Those rows of one task that are in one state."""

    task_id: str
    state: str
    rows: int
    lowest: int
    highest: int
    first_start: datetime | None
    last_update: datetime | None
    tries: int


class RemovedRow(NamedTuple):
    task_id: str
    map_index: int
    start_date: datetime | None
    end_date: datetime | None
    has_tries_left: bool
    last_known: str | None
    """The state of its last try, by the log or the history of tries. None if it was marked."""
    known_at: datetime | None


class Traces(NamedTuple):
    """What Airflow's log adds to the rows."""

    was_marked: bool = False
    cleared_at: datetime | None = None
    cleaned_at: datetime | None = None
    removed: Sequence[RemovedRow] = ()
    """Those that may have begun."""
    logged: Set[str] = frozenset()
    """Tasks with no row, but with events, so they have had one."""


class Block(NamedTuple):
    """Why the scheduler passes an active run by."""

    cause: Cause
    dag_id: str
    is_paused: bool
    last_sign_of_life: datetime | None
    has_its_turn: bool
    """No limit of active runs holds it back."""
    dag: UnparsedDag | None

    def is_proved(self, release: Release, since: datetime) -> bool:
        """`since` is the start of the grace period. Nobody waits for the runs of a paused DAG."""
        if self.is_paused or (self.last_sign_of_life or since) > since:
            return False
        if self.cause is Cause.DAG_GONE or not release.overlaps(FALLS_BACK_TO_LATEST):
            return True
        # The tables do not tell 3.3.2 from 3.3.1, but it would have started the run by now.
        return self.has_its_turn and not release.is_within(FALLS_BACK_TO_LATEST)


class Finding(NamedTuple):
    cause: Cause
    tasks: Sequence[UndoneTask] = ()
    obstruction: Obstruction | None = None
    dag: UnparsedDag | None = None


@dataclass(frozen=True)
class Ending:
    """A run that has ended."""

    run: Run
    ended_at: datetime
    release: Release
    structure: RunStructure
    tallies: Sequence[Tally]

    @cached_property
    def by_task(self) -> Mapping[str, Sequence[Tally]]:
        by_task = defaultdict(list)
        for tally in self.tallies:
            by_task[tally.task_id].append(tally)
        return dict(by_task)

    @cached_property
    def added_without_a_row(self) -> list[str]:
        """Tasks that should have got one when the run moved to a version that has them."""
        if not (tied := self.structure.tied) or (tied.changed_at or self.ended_at) > self.ended_at:
            return []
        return sorted(
            name
            for name, task in tied.structure.tasks.items()
            if name not in self.by_task
            and self.structure.was_added(name)
            and tied.structure.runs_on(name, self.run.logical_date)
            and not task.loop
        )

    @property
    def needs_a_closer_look(self) -> bool:
        if self.run.state == "failed":
            return bool(self.in_state(NO_STATE, UPSTREAM_FAILED))
        return bool(self.in_state(REMOVED, *WAITING) or self.added_without_a_row)

    def of_tasks(self, names: Iterable[str]) -> list[Tally]:
        return [tally for name in sorted(names) for tally in self.by_task.get(name, ())]

    def in_state(self, *states: str) -> list[Tally]:
        return [tally for tally in self.tallies if tally.state in states]

    def may_be_halfway(self, now: datetime) -> bool:
        """Someone has just cleared a task, and may be about to queue the run."""
        since = max(self.ended_at + CLOCK_SKEW, now - SECOND_STEP_WITHIN)
        return any(_is_written_after(since, tally) for tally in self.in_state(*WAITING))


def is_the_schedulers(run: Run) -> bool:
    """A test, and a backfill of Airflow 2, are run by a command, perhaps with only some tasks."""
    is_a_backfill_of_2 = run.began_on_airflow_2 and (run.run_type == "backfill" or not run.version)
    return not (run.is_test or is_a_backfill_of_2)


def explain(ending: Ending, traces: Traces, has_lost_rows: bool) -> list[Finding]:
    """`has_lost_rows` is the word of the check for those, which knows more than these rows show."""
    if traces.was_marked:
        return []
    if ending.run.state == "failed":
        return [] if has_lost_rows else list(_could_never_start(ending, traces))
    never_created = () if has_lost_rows else _never_created(ending, traces)
    undone = {
        Cause.TASK_REMOVED_UNFINISHED: _by_task(_removed_unfinished(ending.run, traces)),
        Cause.TASK_NEVER_RAN: _by_task(map(_undone, _never_ran(ending))),
        Cause.TASK_NEVER_CREATED: [
            UndoneTask(
                task_id=name, map_index=None, rows=0, state=None, had_begun=False, started_at=None
            )
            for name in never_created
        ],
    }
    return [Finding(cause, tasks) for cause, tasks in undone.items() if tasks]


def _removed_unfinished(run: Run, traces: Traces) -> Iterator[UndoneTask]:
    """Airflow marks every row of a task that leaves the DAG, the successful ones too."""
    for row in traces.removed:
        is_cut_short = row.start_date is not None and row.end_date is None
        began_by = row.start_date or row.known_at
        if began_by is None or not (is_cut_short or row.last_known in UNFINISHED_TRY):
            continue
        is_of_an_earlier_pass = began_by < (run.start_date or began_by) - CLOCK_SKEW
        was_cleared = is_of_an_earlier_pass or (traces.cleared_at or began_by) > began_by
        if row.map_index != UNMAPPED and was_cleared:
            continue  # Its input was produced again, and no longer has this index.
        if is_of_an_earlier_pass and not (is_cut_short or row.last_known in BETWEEN_TRIES):
            continue  # It had failed for good, and someone ran the run again without it.
        state = row.last_known if row.last_known in UNFINISHED_TRY else "running"
        # Airflow 2 logs a try that will be repeated as failed.
        if state == "failed" and row.has_tries_left and not was_cleared:
            state = "up_for_retry"
        yield UndoneTask(
            task_id=row.task_id,
            map_index=row.map_index,
            rows=1,
            state=state,
            had_begun=True,
            started_at=iso(row.start_date),
        )


def _never_ran(ending: Ending) -> Iterator[Tally]:
    for tally in ending.in_state(*WAITING):
        # When any task is marked, Airflow 2 adds the rows of tasks that are newer than the run.
        is_new = not tally.first_start and _is_written_after(ending.ended_at + CLOCK_SKEW, tally)
        if not (is_new and ending.run.began_on_airflow_2):
            yield tally
    yield from filter(lambda tally: _was_never_expanded(ending, tally), ending.in_state(REMOVED))


def _was_never_expanded(ending: Ending, removed: Tally) -> bool:
    """A plain task that becomes mapped during a run loses its one row, and gets no others."""
    tied, name = ending.structure.tied, removed.task_id
    if not tied or removed.first_start or {t.highest for t in ending.by_task[name]} != {UNMAPPED}:
        return False
    first, last = (each.structure.tasks.get(name) for each in (ending.structure.versions[0], tied))
    # A row that Airflow 3 removes may not name the version that left its task out.
    was_plain = ending.run.began_on_airflow_2 or (first is not None and not first.is_mapped)
    return was_plain and last is not None and last.is_mapped


def _never_created(ending: Ending, traces: Traces) -> Iterator[str]:
    first_start = min(filter(None, (tally.first_start for tally in ending.tallies)), default=None)
    for name in sorted(set(ending.added_without_a_row) - traces.logged):
        having_it = (each for each in ending.structure.versions if name in each.structure.tasks)
        added_at = next(having_it).created_at
        # `db clean` cannot take a row and leave an older one.
        has_an_older_row = bool(first_start and added_at and first_start < added_at)
        if has_an_older_row or not traces.cleaned_at:
            yield name


def _could_never_start(ending: Ending, traces: Traces) -> Iterator[Finding]:
    known = ending.structure.tied
    dag = known.structure if known else ending.structure.current
    if dag is None or not _was_failed_by_the_scheduler(ending, dag):
        return
    absent = dict.fromkeys(_never_created(ending, traces), Obstacle.NEVER_CREATED)
    for name in dag.tasks.keys() - ending.by_task.keys() - absent.keys():
        if dag.runs_on(name, ending.run.logical_date):
            return  # It is lost or cleaned up, and may even have failed.
        absent[name] = Obstacle.OUTSIDE_ITS_DATES
    stuck = {tally.task_id: tally for tally in ending.in_state(NO_STATE, UPSTREAM_FAILED)}
    first = [name for name in sorted(stuck) if stuck.keys().isdisjoint(dag.tasks[name].upstream)]
    blockers = {name: _blocker(ending, dag.tasks[name], absent) for name in first}
    if not first or any(
        _lacks_an_index(ending, dag, name)
        or _follows_from_a_request(ending, dag, stuck[name], blockers[name])
        for name in first
    ):
        return
    first.sort(key=lambda name: blockers[name] is None)
    task = dag.tasks[first[0]]
    obstruction = Obstruction(
        trigger_rule=task.trigger_rule,
        upstream_states=count_states(ending.of_tasks(task.upstream)),
        blocker=blockers[first[0]],
    )
    tasks = [_undone(stuck[name]) for name in first]
    yield Finding(Cause.FAILED_WITHOUT_FAILED_TASK, tasks, obstruction)


def _was_failed_by_the_scheduler(ending: Ending, dag: Structure) -> bool:
    """And not by a time-out or a mark, which can leave the same states and log nothing."""
    run, ended_at = ending.run, ending.ended_at
    if (
        not (run.start_date and run.decided_at)
        or 0 < dag.timeout <= (ended_at - run.start_date).total_seconds()
    ):
        return False
    took = VERDICT_TAKES + MORE_FOR_EACH_ROW * sum(tally.rows for tally in ending.tallies)
    if not timedelta(0) <= ended_at - run.decided_at <= took:
        return False
    # A mark and a time-out both skip what is under way. A deadlock is a look that changed nothing.
    is_a_deadlock = bool(ending.in_state(NO_STATE))
    is_in_doubt = (
        not ending.structure.tied
        or ending.structure.may_have_moved_on
        or ending.release.overlaps(WITH_UNLOGGED_MARKS)
    )
    for tally in ending.tallies:
        task = dag.tasks.get(tally.task_id)
        if tally.state not in AT_A_STANDSTILL or (
            tally.state in (NO_STATE, UPSTREAM_FAILED) and not task
        ):
            return False
        # A task with a limit may only be waiting for its turn, so Airflow never gives up on it.
        if tally.state == NO_STATE and task and task.has_limit:
            return False
        is_exact = is_a_deadlock and (is_in_doubt or tally.state == "skipped")
        if _is_written_after(run.decided_at if is_exact else ended_at + CLOCK_SKEW, tally):
            return False
    return True


def _follows_from_a_request(
    ending: Ending, dag: Structure, stuck: Tally, blocker: Blocker | None
) -> bool:
    """Its parent had failed and was cleared or marked since, or was marked and gave no result."""
    if stuck.state != UPSTREAM_FAILED:
        return False
    task, since = dag.tasks[stuck.task_id], stuck.last_update or ending.ended_at
    if task.is_mapped and stuck.lowest == UNMAPPED and not blocker:
        return True
    return any(
        _is_written_after(since + CLOCK_SKEW, each) for each in ending.of_tasks(task.upstream)
    )


def _lacks_an_index(ending: Ending, dag: Structure, name: str) -> bool:
    """Whether a task upstream has lost a row that this one may have waited for."""
    task = dag.tasks[name]
    for parent in set(task.upstream) & ending.by_task.keys():
        tallies = ending.by_task[parent]
        highest = max(tally.highest for tally in tallies)
        if task.mapped_group and task.mapped_group == dag.tasks[parent].mapped_group:
            highest = max(highest, *(tally.highest for tally in ending.by_task[name]))
        if sum(tally.rows for tally in tallies) <= highest:
            return True
    return False


def _blocker(ending: Ending, task: Task, absent: Mapping[str, Obstacle]) -> Blocker | None:
    for name in sorted(absent.keys() & task.upstream):
        return Blocker(task_id=name, map_index=None, obstacle=absent[name].value)
    for tally in ending.of_tasks(task.upstream):
        if tally.state == REMOVED:
            return Blocker(
                task_id=tally.task_id, map_index=tally.lowest, obstacle=Obstacle.REMOVED.value
            )
    for tally in ending.of_tasks(producers(task.length)):
        if (tally.state, tally.highest) == ("skipped", UNMAPPED):
            return Blocker(task_id=tally.task_id, map_index=None, obstacle=Obstacle.NO_RESULT.value)
    return None


def count_states(tallies: Iterable[Tally]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for tally in tallies:
        counts[tally.state] += tally.rows
    return dict(sorted(counts.items()))


def _is_written_after(moment: datetime, tally: Tally) -> bool:
    return tally.last_update is not None and tally.last_update > moment


def _undone(tally: Tally) -> UndoneTask:
    return UndoneTask(
        task_id=tally.task_id,
        map_index=tally.lowest,
        rows=tally.rows,
        state=tally.state,
        had_begun=tally.first_start is not None or tally.tries > 1,
        started_at=iso(tally.first_start),
    )


def _by_task(entries: Iterable[UndoneTask]) -> list[UndoneTask]:
    """One entry for each task, that of its lowest index, with the rows of all."""
    merged: dict[str, UndoneTask] = {}
    for entry in sorted(entries, key=lambda each: (each["task_id"], each["map_index"] or 0)):
        if (first := merged.setdefault(entry["task_id"], entry)) is not entry:
            first["rows"] += entry["rows"]
    return list(merged.values())
