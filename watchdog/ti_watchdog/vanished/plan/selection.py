"""Chooses the rows that a plan clears."""

from collections.abc import Set

from ti_watchdog.vanished.model import FAILED, FINISHED, UNMAPPED, Key
from ti_watchdog.vanished.plan.clears import Clears
from ti_watchdog.vanished.plan.damage import Damage
from ti_watchdog.vanished.plan.graph import RowGraph, Scope
from ti_watchdog.vanished.plan.restoring import NEW_RUN, Way
from ti_watchdog.vanished.plan.steps import CannotPlanError, is_covered
from ti_watchdog.vanished.structure import descendants


class Selection:
    """`rows` is what must be cleared for the `starting` tasks to run, and to count."""

    def __init__(
        self, damage: Damage, graph: RowGraph, clears: Clears, way: Way, starting: Set[str]
    ) -> None:
        self._damage, self._graph, self._clears = damage, graph, clears
        self._case = case = damage.case
        self.gaps = {key for key in damage.lost if graph.has_rows(key.task_id)}
        """Lost indexes. The scheduler creates them when a sibling is ready to run."""
        # Before 3.4, only the clear of a finished run looks for missing rows.
        self.needs_end = way is Way.BY_MARKING_THE_RUN or (
            way is Way.ON_LATEST_VERSION and case.release.first < (3, 4, 0)
        )
        self.marks_failed = damage.is_stranded and self.needs_end
        self.below = damage.to_redo | graph.dependants({*damage.lost, *damage.to_redo})
        self.rows = {key for key in self.below if not self.stays_waiting(key)}
        if self.marks_failed:
            self.rows.update(filter(graph.waits, case.rows))
        self.siblings = self._siblings()
        self.rows |= self.siblings
        if way is Way.ON_LATEST_VERSION and not self.rows:
            self.rows.add(self._cheapest_row())
        self.scopes: set[Scope] = set()
        """Those whose setup has to run again."""
        self._add_setups_and_teardowns(starting)

    def may_move(self, key: Key) -> bool:
        """Between now and the moment that the steps are taken."""
        if self.marks_failed:
            # From 3.2 a teardown waits for the missing task too, and so does not start.
            return self._is_teardown(key) and self._case.release.first < (3, 2, 0)
        is_going_on = self._case.run.is_active and not self._damage.is_stranded
        return is_going_on and key.task_id not in self._damage.blocked

    def stays_waiting(self, key: Key) -> bool:
        return self._graph.waits(key) and not self.may_move(key)

    def failed_below(self, key: Key) -> set[Key]:
        """Marking a row also clears these, and so starts the run again."""
        graph = self._graph
        tasks = descendants(graph.tasks, [key.task_id])
        for scope in graph.scopes:
            if scope.users & {key.task_id, *tasks}:
                tasks |= {scope.setup, *scope.teardowns}
        return {each for each in graph.of_tasks(tasks) if graph.rows[each].state in FAILED}

    def _siblings(self) -> set[Key]:
        def cost(key: Key) -> tuple[bool, bool, bool, Key]:
            state = self._graph.rows[key].state
            return not self._is_announced(key), state != "failed", state != "success", key

        chosen = set()
        for task_id in {key.task_id for key in self.gaps}:
            rows = self._graph.of_task(task_id)
            if not rows:
                raise CannotPlanError(f"Every other index of {task_id} is removed. {NEW_RUN}")
            if not any(key in self.rows or self._graph.waits(key) for key in rows):
                chosen.add(min(rows, key=cost))
        return chosen

    def _cheapest_row(self) -> Key:
        """Some row must be cleared. For choice it has never run, or does nothing when it does."""
        graph, newer = self._graph, self._case.dag.newer
        users = {name for scope in graph.scopes for name in scope.users}
        lost = filter(None, (graph.tasks.get(key.task_id) for key in self._damage.lost))
        parents = {name for task in lost for name in task.upstream}

        def cost(key: Key) -> tuple[object, ...]:
            task, state = graph.tasks[key.task_id], graph.rows[key].state
            is_free = self.stays_waiting(key) if self.needs_end else graph.waits(key)
            needs_setup = key.task_id in users and (self._clears.adds_setups or not is_free)
            return (
                needs_setup or (task.is_teardown and not is_free),
                not self._is_announced(key),
                not is_free,
                not task.is_empty,
                task.is_setup,
                state not in FINISHED,
                state != "success",
                key.map_index != UNMAPPED,
                key.task_id not in parents,  # The lost task waits for a parent, as it once did.
                key,
            )

        usable = (
            name
            for name, task in graph.tasks.items()
            if not task.loop and (newer is None or name in newer.tasks)
        )
        if not (candidates := graph.of_tasks(usable)):
            raise CannotPlanError(f"The run has no row that could be cleared. {NEW_RUN}")
        return min(candidates, key=cost)

    def _add_setups_and_teardowns(self, starting: Set[str]) -> None:
        """No task may run against a resource that has been torn down."""
        graph, size = self._graph, -1
        lost_tasks = {key.task_id for key in self._damage.lost}
        while size != len(self.rows):
            size = len(self.rows)
            named = {key.task_id for key in self.rows}
            if self.marks_failed:
                named |= starting
            running = named | starting | {key.task_id for key in self.below}
            for scope in graph.scopes:
                teardowns = graph.of_tasks(scope.teardowns)
                # A teardown that has no row, and whose work is not lost, has done it.
                is_torn_down = not all(map(self.stays_waiting, teardowns)) or any(
                    not graph.has_rows(name) for name in scope.teardowns - lost_tasks
                )
                is_added_by_airflow = self._clears.adds_setups and bool(scope.users & named)
                is_used = bool(scope.users & running) or scope.setup in running
                if is_used and (is_torn_down or is_added_by_airflow or scope.setup in named):
                    self.scopes.add(scope)
                    self.rows.update(teardowns, graph.of_task(scope.setup))
                    self.rows |= self._on_the_way_to_teardown(scope, starting)

    def _on_the_way_to_teardown(self, scope: Scope, starting: Set[str]) -> set[Key]:
        """A teardown waits only for its parents, so they must wait for whatever runs again."""
        graph = self._graph
        if not scope.teardowns:
            return set()
        holes = (Key(name) for name in starting if not graph.has_rows(name))
        inside = [key for key in (*self.rows, *holes) if key.task_id in scope.users]
        return {key for key in graph.dependants(inside) if key.task_id in scope.users}

    def _is_announced(self, key: Key) -> bool:
        return is_covered(key, self._damage.announced)

    def _is_teardown(self, key: Key) -> bool:
        task = self._graph.tasks.get(key.task_id)
        return bool(task and task.is_teardown)
