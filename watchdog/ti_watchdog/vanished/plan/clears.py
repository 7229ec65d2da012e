"""Turns a set of rows into requests that clear those rows and no others, by release."""

import json
from collections.abc import Iterable, Iterator, Set
from itertools import groupby, islice

from ti_watchdog.metadb.release import Release
from ti_watchdog.vanished.model import FAILED, UNMAPPED, Key
from ti_watchdog.vanished.plan.graph import RowGraph
from ti_watchdog.vanished.plan.steps import Clear, MarkRow, Why

WITHOUT_ADDED_SETUPS = Release((3, 1, 1), before=(3, 3, 0))
# Linux takes at most 128 KB in one argument, and a whole command can be one.
MOST_BYTES_IN_A_CLEAR = 30_000
# These keep a request short. To find its setups, Airflow walks the DAG for each task named.
MOST_TASKS_WALKED = 1_000_000
MOST_TASKS_READ_ON_LATEST = 20_000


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
