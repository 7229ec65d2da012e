"""A run's rows along the edges of its DAG: which depend on which, and how to clear just some."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from functools import cached_property
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import filterfalse, groupby, islice
from typing import NamedTuple

from ti_watchdog.metadb.dag_runs import FAILED, NO_STATE, UNMAPPED
from ti_watchdog.metadb.schema import Release
from ti_watchdog.metadb.structure import Task, ancestors, descendants
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import HAS_RUN, Key
from ti_watchdog.vanished.plan.steps import Clear, MarkRow, Why

# The states of which one parent is enough to start a task with this trigger rule.
SATISFIED_BY = {
    "one_success": {"success"},
    "one_failed": set(FAILED),
    "one_done": {"success", "failed"},
}
# The same for a task that ends without running, whatever its other parents do.
DECIDED_BY = {
    ("upstream_failed", "all_success"): set(FAILED),
    ("upstream_failed", "none_failed"): set(FAILED),
    ("upstream_failed", "none_failed_min_one_success"): set(FAILED),
    ("skipped", "all_success"): {"skipped"},
    ("skipped", "none_skipped"): {"skipped"},
    ("skipped", "all_done_min_one_success"): {"skipped"},
    ("skipped", "all_failed"): {"success", "skipped"},
    ("skipped", "all_skipped"): {"success", *FAILED},
}

WITHOUT_ADDED_SETUPS = Release((3, 1, 1), before=(3, 3, 0))
# Linux takes at most 128 KB in one argument, and a whole command can be one.
MOST_BYTES_IN_A_CLEAR = 30_000
# These keep a request short. To find its setups, Airflow walks the DAG for each task named.
MOST_TASKS_WALKED = 1_000_000
MOST_TASKS_READ_ON_LATEST = 20_000


class Scope(NamedTuple):
    """A setup, and the tasks that use what it sets up."""

    setup: str
    teardowns: frozenset[str]
    users: frozenset[str]


def scope_of(tasks: Mapping[str, Task], setup: str) -> Scope:
    children = tasks[setup].downstream
    teardowns = {name for name in children if name in tasks and tasks[name].is_teardown}
    users = descendants(tasks, [setup]) - teardowns
    if teardowns:
        users &= ancestors(tasks, teardowns)
    return Scope(setup, frozenset(teardowns), frozenset(users))


class Skip(NamedTuple):
    deciders: Set[Key]
    """The rows that may have done it."""
    is_sure: bool
    """It took several tasks. A single one may be its trigger rule's doing, while a branch ran."""


class RowGraph:
    def __init__(self, case: Case, left_alone: Set[str] = frozenset()) -> None:
        """A person has said that the successful rows of the tasks `left_alone` are to stay."""
        self.run, self.rows = case.run, case.rows
        self.left_alone = left_alone
        self.skipped_by_hand = case.surroundings.skipped_by_hand
        self.tasks = case.tasks
        self._indexes = case.indexes
        self._passes = range(1 + max((iteration for _, iteration in case.indexes), default=0))

    def of_task(self, task_id: str) -> list[Key]:
        """Its rows, without the indexes that Airflow has dropped."""
        return self._by_task.get(task_id, [])

    def of_tasks(self, task_ids: Iterable[str]) -> set[Key]:
        return {key for task_id in task_ids for key in self.of_task(task_id)}

    def standing_for(self, key: Key) -> set[Key]:
        """The row itself, or the indexes of a placeholder, or the placeholder of an index."""
        if key in self.rows:
            return {key}
        held = [each for each in self.of_task(key.task_id) if each.iteration == key.iteration]
        return {each for each in held if UNMAPPED in (key.map_index, each.map_index)}

    def has_rows(self, task_id: str) -> bool:
        return any((task_id, iteration) in self._indexes for iteration in self._passes)

    def waits(self, key: Key) -> bool:
        return self.rows[key].state == NO_STATE

    def has_run(self, key: Key) -> bool:
        """A task that skips itself takes some time over it."""
        row = self.rows[key]
        return row.state in HAS_RUN or (row.state == "skipped" and row.started < row.ended)

    def dependants(self, keys: Iterable[Key]) -> set[Key]:
        """The rows that follow these keys, which need not have rows themselves.

        A row whose state owes nothing to them is left out, and so is all that follows only it.
        """
        sweep = _Sweep(self, set(keys))
        pending = {self.place(key) for key in sweep.keys if key.task_id in self.tasks}
        queue = sorted(
            {self._ranked(child) for place in pending for child in self._children(place)}
        )
        reached = set(queue)
        # Parents first, as a row is judged by what has become of its parents.
        while queue:
            _, place = heappop(queue)
            is_whole = place.map_index == UNMAPPED
            rows = self.of_task(place.task_id) if is_whole else self.standing_for(place)
            following = list(filterfalse(sweep.stands, rows))
            sweep.found.update(following)
            going_on = {place} if len(following) == len(rows) else set(map(self.place, following))
            for child in {self._ranked(c) for each in going_on for c in self._children(each)}:
                if child not in reached:
                    reached.add(child)
                    heappush(queue, child)
        return sweep.found

    def is_explained(self, key: Key) -> bool:
        """It has ended without running, and its parents or a person are the reason."""
        return not (self.has_run(key) or self.waits(key)) and _Sweep(self, set()).stands(key)

    def parents_first(self, keys: Iterable[Key]) -> list[Key]:
        return sorted(set(keys), key=self._ranked)

    def partner_or_all(self, parent: str, child: Key) -> Collection[Key]:
        """The rows of a parent that one row waits for."""
        if self.are_partners(parent, child):
            return self.standing_for(Key(parent, child.map_index))
        return self.of_task(parent)

    def are_partners(self, parent: str, child: Key) -> bool:
        group = self.tasks[child.task_id].mapped_group
        return (
            child.map_index != UNMAPPED and bool(group) and self.tasks[parent].mapped_group == group
        )

    @cached_property
    def failed(self) -> set[Key]:
        return {key for key, row in self.rows.items() if row.state in FAILED}

    @cached_property
    def skipped_by(self) -> dict[Key, Skip]:
        """For each row that a branch or a short circuit has skipped.

        Which rows it chose is in an XCom, which is never read. But it gives them all one end date.
        """
        together: dict[str, list[Key]] = {}
        for key, row in self.rows.items():
            if row.state == "skipped" and row.ended and key.task_id in self.tasks:
                together.setdefault(row.ended, []).append(key)
        result: dict[Key, Skip] = {}
        for moment, keys in together.items():
            if (skip := self._skip_of(keys, moment)).deciders:
                result |= dict.fromkeys(keys, skip)
        return result

    def _skip_of(self, keys: list[Key], moment: str) -> Skip:
        is_sure = len({key.task_id for key in keys}) > 1
        parents = {
            parent: self.rows[parent]
            for key in set(map(self.place, keys))
            for name in self.tasks[key.task_id].upstream
            if is_sure or self.tasks[name].can_skip
            for parent in self.partner_or_all(name, key)
            if self.rows[parent].state == "success"
        }
        running = {key for key, row in parents.items() if row.started <= moment <= row.ended}
        # Its clock may differ, and a mark gives it new dates. But it did not do its work later.
        able = {
            key
            for key, row in parents.items()
            if self.tasks[key.task_id].can_skip and not moment < row.started < row.ended
        }
        return Skip((running & able) or ((able or running) if is_sure else set()), is_sure)

    def _ranked(self, key: Key) -> tuple[int, Key]:
        return self._ranks.get(key.task_id, -1), key

    @cached_property
    def _ranks(self) -> dict[str, int]:
        parents = {name: task.upstream for name, task in self.tasks.items()}
        return {name: n for n, name in enumerate(TopologicalSorter(parents).static_order())}

    def partners_below(self, key: Key) -> list[Key]:
        """The same index of its children in its mapped group."""
        return [each for each in self._children(self.place(key)) if each.map_index != UNMAPPED]

    def partners_above(self, key: Key) -> list[Key]:
        task = self.tasks[key.task_id]
        return [
            Key(parent, key.map_index)
            for parent in task.upstream
            if task.mapped_group and self.tasks[parent].mapped_group == task.mapped_group
        ]

    @cached_property
    def scopes(self) -> list[Scope]:
        return [scope_of(self.tasks, name) for name, task in self.tasks.items() if task.is_setup]

    @cached_property
    def _by_task(self) -> dict[str, list[Key]]:
        by_task: dict[str, list[Key]] = {}
        for key in sorted(key for key, row in self.rows.items() if row.state != "removed"):
            by_task.setdefault(key.task_id, []).append(key)
        return by_task

    def place(self, key: Key) -> Key:
        """Outside a mapped group it makes no difference to a child which index is meant."""
        in_group = self.tasks[key.task_id].mapped_group
        return Key(key.task_id, key.map_index if in_group else UNMAPPED)

    def _children(self, place: Key) -> Iterator[Key]:
        task = self.tasks[place.task_id]
        for name in task.downstream:
            if child := self.tasks.get(name):
                is_partner = child.mapped_group == task.mapped_group
                yield Key(name, place.map_index if is_partner else UNMAPPED)


class _Sweep:
    """One walk down from some keys."""

    def __init__(self, graph: RowGraph, keys: Set[Key]) -> None:
        self._graph = graph
        self.keys = keys
        self.found: set[Key] = set()
        self._of_whole_tasks: dict[str, set[tuple[str, bool]]] = {}

    def stands(self, key: Key) -> bool:
        """Whether the row would be as it is, whatever those above it had done."""
        graph = self._graph
        state, task = graph.rows[key].state, graph.tasks[key.task_id]
        if state == "success" and key.task_id in graph.left_alone:
            return True
        enough = SATISFIED_BY.get(task.trigger_rule)
        if graph.has_run(key) and (
            task.trigger_rule == "always" or self._has_other_parent(key, enough)
        ):
            return True
        if state in HAS_RUN:
            return False
        # A teardown is skipped only to end a run, and is still owed.
        if key in graph.skipped_by_hand and not task.is_teardown:
            return True
        if state == "skipped" and self._was_chosen_to_be_skipped(key):
            return True
        endings = ("skipped", "upstream_failed") if state == NO_STATE else (state,)
        reasons = (DECIDED_BY.get((ending, task.trigger_rule)) for ending in endings)
        return any(self._has_other_parent(key, states) for states in reasons)

    def _was_chosen_to_be_skipped(self, key: Key) -> bool:
        skip = self._graph.skipped_by.get(key)
        if not skip or any(map(self._is_affected, skip.deciders)):
            return False
        # In doubt it is cleared, which is safe: Airflow skips a branch's own child anew.
        return skip.is_sure or not self._may_follow_a_skip(key)

    def _may_follow_a_skip(self, key: Key) -> bool:
        graph, skipped_at = self._graph, self._graph.rows[key].updated
        return ("skipped", True) in self._parents(key) and any(
            graph.rows[parent].state == "skipped" and graph.rows[parent].ended <= skipped_at
            for name in graph.tasks[key.task_id].upstream
            for parent in filter(self._is_affected, graph.partner_or_all(name, key))
        )

    def _has_other_parent(self, key: Key, states: Set[str] | None) -> bool:
        return any((state, False) in self._parents(key) for state in states or ())

    def _parents(self, key: Key) -> set[tuple[str, bool]]:
        """Their states, each with whether the walk has reached that row."""
        graph, result = self._graph, set()
        for name in graph.tasks[key.task_id].upstream:
            if graph.are_partners(name, key):
                result |= self._described(graph.partner_or_all(name, key))
                continue
            if name not in self._of_whole_tasks:
                self._of_whole_tasks[name] = self._described(graph.of_task(name))
            result |= self._of_whole_tasks[name]
        return result

    def _described(self, keys: Iterable[Key]) -> set[tuple[str, bool]]:
        return {(self._graph.rows[key].state, self._is_affected(key)) for key in keys}

    def _is_affected(self, key: Key) -> bool:
        return key in self.keys or key in self.found


class Clears:
    def __init__(self, graph: RowGraph, release: Release) -> None:
        self._graph = graph
        self.takes_indexes = release.first >= (3, 0, 0)
        self._keeps_indexes = release.first >= (3, 1, 1)
        """Before, an index stands for its whole task if the clear takes any other task too."""
        self.adds_setups = not release.is_within(WITHOUT_ADDED_SETUPS)
        """And their teardowns. A plan names them, so it holds even if the release is in doubt."""

    def added_to(self, task_ids: Set[str]) -> set[Key]:
        """The setups and teardowns that Airflow clears along with these tasks."""
        graph, names = self._graph, set()
        for scope in graph.scopes if self.adds_setups else ():
            if scope.setup in task_ids or not scope.users.isdisjoint(task_ids):
                names |= {scope.setup, *scope.teardowns}
        return graph.of_tasks(names)

    def widened(self, rows: Set[Key], singled_out: Set[Key] = frozenset()) -> set[Key]:
        """What has to be cleared to get at `rows`. Airflow 2 may fail a row of `singled_out`."""
        graph, result = self._graph, set(rows)
        in_scopes = {name for scope in graph.scopes for name in (scope.setup, *scope.users)}
        for task_id, keys in _by_task(rows).items():
            every = graph.of_task(task_id)
            failed = {key for key in every if graph.rows[key].state in FAILED}
            if self.takes_indexes and not self._keeps_indexes and task_id in in_scopes:
                result.update(every)
            elif not self.takes_indexes:
                result.update(failed if set(keys) <= failed | singled_out else every)
        return result

    def steps(
        self, rows: Set[Key], *, is_active: bool, on_latest: bool = False, also: Iterable[str] = ()
    ) -> list[Clear | MarkRow]:
        """`also` names tasks that have no row yet.

        In an active run the parents come first, or a child would start before they do.
        In a finished one only the last clear starts the run. There a setup comes first, because
        once its teardown is cleared, nothing shows that the resource is gone.
        """
        graph = self._graph

        def is_setup(key: Key) -> bool:
            return key.task_id in graph.tasks and graph.tasks[key.task_id].is_setup

        # On the latest version, Airflow reads the whole DAG anew for each row that it clears.
        is_costly = on_latest and len(rows) * len(graph.tasks) > MOST_TASKS_READ_ON_LATEST
        usable = (key for key in graph.parents_first(rows) if is_active or not is_setup(key))
        alone = list(islice(usable, 1)) if is_costly else []
        targets = graph.parents_first(self.shortened(rows - set(alone)))
        pieces = [(key,) for key in alone] + [
            piece
            for _, together in groupby([*targets, *map(Key, sorted(also))], self._request_of)
            for piece in self._in_pieces(together)
        ]
        if not is_active:
            pieces.reverse()
            pieces.sort(key=lambda piece: not any(map(is_setup, piece)))
        steps: list[Clear | MarkRow] = []
        for piece in pieces:
            is_decisive = piece is pieces[0 if is_active else -1]
            only_failed = not self.takes_indexes and piece[0].map_index != UNMAPPED
            if only_failed:
                healthy = (key for key in piece if graph.rows[key].state not in FAILED)
                steps += (MarkRow(key, "failed", Why.TO_CLEAR_AN_INDEX) for key in healthy)
            steps.append(
                Clear(
                    piece,
                    only_failed,
                    requeues=is_active or is_decisive,
                    on_latest_version=on_latest and is_decisive,
                    nothing_runs=not is_active,
                )
            )
        return steps

    def shortened(self, rows: Set[Key]) -> tuple[Key, ...]:
        """With one key for all the rows of a task."""
        return tuple(
            key
            for task_id, keys in _by_task(rows).items()
            for key in ([Key(task_id)] if keys == self._graph.of_task(task_id) else keys)
        )

    def _request_of(self, key: Key) -> str | None:
        return None if self._keeps_indexes or key.map_index == UNMAPPED else key.task_id

    def _in_pieces(self, keys: Iterable[Key]) -> Iterator[tuple[Key, ...]]:
        most_tasks = max(1, MOST_TASKS_WALKED // len(self._graph.tasks))
        piece: list[Key] = []
        tasks: set[str] = set()
        size = 0
        for key in keys:
            # Airflow 2 takes all of a task's failed rows at once, and is not told their indexes.
            is_named = self.takes_indexes or key.task_id not in tasks
            if is_named and (size > MOST_BYTES_IN_A_CLEAR or len(tasks) >= most_tasks):
                yield tuple(piece)
                piece, tasks, size = [], set(), 0
            piece.append(key)
            tasks.add(key.task_id)
            size += len(json.dumps(key[:2]))
        yield tuple(piece)


def _by_task(rows: Set[Key]) -> dict[str, list[Key]]:
    return {name: list(keys) for name, keys in groupby(sorted(rows), lambda key: key.task_id)}
