"""Adds to cases what has outlived their missing rows, and what may have removed them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import timedelta

from ti_watchdog.metadb.batches import Steps
from ti_watchdog.metadb.dag_runs import CLEARS, last_request
from ti_watchdog.metadb.jobs import live_jobs
from ti_watchdog.metadb.source import Source
from ti_watchdog.vanished.detect.case import Case, passed_over
from ti_watchdog.vanished.detect.expected import Timeline, expect
from ti_watchdog.vanished.model import Events, Key, tasks_run_again
from ti_watchdog.vanished.read import log
from ti_watchdog.vanished.read.events import Question, search_events
from ti_watchdog.vanished.read.rows import archived_tries, require_few_seeks, tries_in_history
from ti_watchdog.vanished.read.screening import without_a_row


def read_residue(
    source: Source, cases: Sequence[Case], heartbeat_limit: timedelta | None
) -> Steps[list[Case]]:
    """For runs of one DAG."""
    alike = defaultdict(list)  # The log is searched in other ways for these.
    for case in cases:
        alike[case.run.began_on_airflow_2, case.structure.names_every_task].append(case)
    found = []
    for group in alike.values():
        found += yield from _with_residue(source, group, heartbeat_limit)
    return [_in_the_light_of_its_events(source, case) for case in found]


def _with_residue(
    source: Source, cases: Sequence[Case], heartbeat_limit: timedelta | None
) -> Steps[list[Case]]:
    runs, refs = [case.run for case in cases], [case.run.ref for case in cases]
    questions = {
        case.run.ref.id: Question(case.indexes, _keys_in_question(case), case.structure.producers)
        for case in cases
    }
    may_be_old = not cases[0].structure.names_every_task
    search = search_events(source, runs, questions, min(c.born_at for c in cases), may_be_old)
    logged_tasks = (yield from search.tasks()) if may_be_old else set()
    in_question = [_tasks_in_question(case, logged_tasks) for case in cases]
    searched = [
        tasks | case.structure.producers_of(tasks)
        for case, tasks in zip(cases, in_question, strict=True)
    ]
    every_task = sorted(set[str]().union(*searched))
    require_few_seeks(runs, every_task)
    events = yield from search.events(every_task)
    tasks_of_any = sorted(set[str]().union(*in_question))
    marked = log.last_marked(source, refs, tasks_of_any)
    archived = archived_tries(source, refs, tasks_of_any)
    triggers = {
        row.trigger_id
        for case in cases
        for key in questions[case.run.ref.id].keys
        if (row := case.remembered(key)) and row.trigger_id
    }
    traces = log.read_traces(source, runs, min(case.born_after for case in cases), triggers)
    jobs = live_jobs(source, heartbeat_limit)
    found = []
    for case, tasks, with_producers in zip(cases, in_question, searched, strict=True):
        run, ref = case.run, case.run.ref
        own = _own_events(case, events[ref.id], with_producers)
        is_told_by_the_log = not (case.rows or search.unread_until)
        own_tries = {k: tries for k, tries in archived[ref.run_id].items() if k.task_id in tasks}
        subdags = [f"{ref.dag_id}.{n}" for n in tasks if (task := case.task(n)) and task.is_subdag]
        with_residue = replace(
            case,
            events=own,
            log_unread_until=search.unread_until,
            passed_over=passed_over(run, case.structure.current, own) if is_told_by_the_log else {},
            marked_at=marked[ref.run_id],
            archived=own_tries if source.schema.has_regions else None,
            history=tries_in_history(source, ref, {k.task_id for k in case.difference.replaced}),
            traces=log.traces_of_run(source, traces, run, case.born_after, subdags),
            jobs=jobs,
        )
        found.append(with_residue)
    return found


def _keys_in_question(case: Case) -> set[Key]:
    return {*case.expectation.claims, *case.difference.gone, *case.difference.replaced}


def _tasks_in_question(case: Case, logged_tasks: set[str]) -> set[str]:
    return {
        *(key.task_id for key in _keys_in_question(case)),
        *case.expectation.undecided,
        # After a shorter result, only the log knows of the indexes that a longer one made.
        *case.structure.consumers_of(tasks_run_again(case.rows)),
        *without_a_row(logged_tasks, [case.indexes]),
    }


def _own_events(case: Case, events: Events, tasks: Collection[str]) -> Events:
    """A search for several runs also finds their tasks', and those of a deleted namesake."""
    own = {}
    for key, each in events.items():
        if key.task_id in tasks and each[-1].at >= case.born_at:
            is_whole = each[0].at >= case.born_at
            own[key] = each if is_whole else [event for event in each if event.at >= case.born_at]
    return own


def _in_the_light_of_its_events(source: Source, case: Case) -> Case:
    run, missing = case.run, {*_keys_in_question(case), *case.events} - case.rows.keys()
    if any(map(case.last_success, missing)):
        case = replace(case, cleared_at=last_request(source, run.ref, CLEARS, case.born_at))
    is_short = any(key.map_index > 0 for key in case.expectation.claims)
    has_dates = source.schema.has("task_instance", "scheduled_dttm")
    requeued_at = log.last_requeued(source, run, case.born_at) if is_short and has_dates else {}
    if not (requeued_at or (case.sizes and any(key in case.rows for key in case.events))):
        return case
    timeline = Timeline(case.structure, case.rows, case.events, requeued_at)
    expectation = expect(run, case.indexes, case.structure, case.sizes, timeline, case.born_at)
    return replace(case, expectation=expectation)
