"""Chooses the rows that run, and those that are only marked, and notes what a person must decide.

Only a lost row and what follows it run unasked. A row that has begun is never the planner's to
repeat, unless it followed the lost one.
"""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

from ti_watchdog.metadb.dag_runs import FAILED, FINISHED, IN_FLIGHT, UNMAPPED
from ti_watchdog.metadb.structure import descendants
from ti_watchdog.vanished.model import NO_WORK_LEFT, Key
from ti_watchdog.vanished.plan import refusals
from ti_watchdog.vanished.plan.graph import Clears, RowGraph, Scope
from ti_watchdog.vanished.plan.refusals import NEW_RUN, Way
from ti_watchdog.vanished.plan.steps import (
    CannotPlanError,
    Choice,
    Decision,
    ToMend,
    as_meant,
    is_covered,
)

BEGUN = "It had begun, so its job may be running or done."
MAY_HAVE_BEGUN = "Nothing shows that it had not begun, so its job may be running or done."
HAS_FAILED = "It has failed since its row came back, and may have done part of its work."
UNASKED = "Its row is missing too, and Airflow creates all of a run's missing rows at once."
NEW_TASK = "The run has no row for it, and would get one from the newer DAG that it goes on with."
SIBLING = "Airflow creates a missing index only as it starts another, so this one must run again."
WHOLE_TASK = "This release cannot clear the other index alone."
TORN_DOWN = "The resource has been torn down, and the lost work needs it."
TRIGGERS_AGAIN = "It went on without the lost work, but {run} exists, so it fails unless it resets."
LEVER = "Airflow creates the missing row only when another is cleared, and this one serves best."
LEFT_CLEARED = "It has run before and was cleared since, so it would start with the run."
ADDED = "Airflow clears it along with a task that must run again."
BELOW_A_LEVER = "It has used the results of {lever}, which would run again."
HIDES_XCOMS = (
    "Airflow 3.4 hides the XComs of a cleared task, so with --done later tasks cannot read them."
)
CANNOT_PAUSE = (
    "To keep it from running the DAG would have to be paused, which drops its asset events. "
    "If you pause the DAG yourself, at a time when none is due, it does not run again."
)


@dataclass(frozen=True, slots=True)
class Approach:
    """How the run is taken hold of."""

    way: Way
    created: Set[str]
    """The tasks that get a row on that way."""
    needs_end: bool
    can_hold: bool
    """The run can be kept from starting anything while its rows are marked."""


class Selection:
    def __init__(self, damage: ToMend, graph: RowGraph, clears: Clears, approach: Approach) -> None:
        self._damage, self._graph, self._clears = damage, graph, clears
        self._case, self._approach = damage.case, approach
        meant = as_meant(damage.case, damage.put_back)
        judged = RowGraph(meant, graph.left_alone) if damage.put_back else graph
        self._dependants = judged.dependants
        self.marks_failed = damage.is_stranded and approach.needs_end
        self.choices: dict[Key, Choice] = {}
        self.done: dict[Key, str] = dict(damage.owed)
        """Rows that get this state without running, though they do not have it now."""
        self.put_back: dict[Key, str] = {}
        """Rows that are cleared only because Airflow insists, and then get this state again."""
        self.starting: set[Key] = set()
        """Missing rows that will run."""
        self.rows: set[Key] = set()
        """Those that are cleared in order to run."""
        self.idle: set[Key] = set()
        """Those that are cleared too, and lose nothing by it."""
        self.scopes: set[Scope] = set()
        """Those whose setup runs again."""
        self.gaps = {key for key in damage.lost if graph.has_rows(key.task_id)}
        """Lost indexes. The scheduler creates them when a sibling is ready to run."""
        self.own = {row for key in damage.back for row in graph.standing_for(key)} & damage.to_redo
        """Lost rows that are back, and whose work is not done."""
        self._decide_on_lost_rows()
        self.following = damage.to_redo - self.own - self.done.keys()
        returning = {*damage.lost, *self.starting, *self.done} - damage.records
        self.following |= self._dependants((returning | damage.to_redo) - damage.put_back.keys())
        self.following -= {*self.own, *self.done}
        self._clear(self.following)
        if self.marks_failed:
            self.rows.update(key for key in self._case.rows if graph.waits(key))
            self.rows -= self.done.keys()
        self.siblings = self._siblings()
        self._ask_about_rows_left_cleared()
        self._add_setups_and_teardowns()
        self._put_back_what_is_added()
        if approach.way is Way.ON_LATEST_VERSION and not self.rows:
            self._add_a_lever()
        self._ask_about_fixed_runs()

    @property
    def marks(self) -> dict[Key, str]:
        return self.put_back | self.done

    @property
    def cleared(self) -> set[Key]:
        return self.rows | self.idle | self.put_back.keys()

    @property
    def setups_and_teardowns(self) -> set[str]:
        """Those that run again."""
        return {name for scope in self.scopes for name in (scope.setup, *scope.teardowns)}

    def may_move(self, key: Key) -> bool:
        """Between now and the moment that the steps are taken."""
        is_going_on = self._case.run.is_active and not self._damage.is_stranded
        is_held_up = key.task_id in self._damage.blocked or self._case.dag.is_paused
        return is_going_on and not is_held_up

    def stays_waiting(self, key: Key) -> bool:
        return self._graph.waits(key) and not self.may_move(key)

    def failed_below(self, key: Key) -> set[Key]:
        """Marking a row also clears these, and so starts the run again."""
        graph = self._graph
        if not graph.failed:
            return set()
        tasks = descendants(graph.tasks, [key.task_id])
        for scope in graph.scopes:
            if scope.users & {key.task_id, *tasks}:
                tasks |= {scope.setup, *scope.teardowns}
        return {each for each in graph.failed if each.task_id in tasks - {key.task_id}}

    def is_new(self, key: Key) -> bool:
        """Airflow 2 keeps only today's DAG, so there any other task without a row may be."""
        case, damage = self._case, self._damage
        if key in damage.lost or key in damage.records or self._graph.has_rows(key.task_id):
            return False
        return case.task(key.task_id) is None or (case.is_airflow_2 and case.dag.has_newer_version)

    def accept_wider(self, rows: Iterable[Key]) -> None:
        """A clear takes these too, as the release cannot tell them from a row that must run."""
        wider = set(rows) - self.cleared
        outdated = set(filter(self._follows_a_restarted_sibling, wider))
        outdated |= self._dependants(outdated)
        for key in wider:
            self.rows.add(key)
            if not (self._graph.waits(key) or key in outdated):
                self._ask(key, WHOLE_TASK, why_not_done=WHOLE_TASK)

    def _follows_a_restarted_sibling(self, key: Key) -> bool:
        """As when a plan was cut off between its two clears."""
        rows, lost_tasks = self._case.rows, {each.task_id for each in self._damage.back}
        parents = (each for each in self._graph.partners_above(key) if each.task_id in lost_tasks)
        return any(
            row.state not in FINISHED or row.ended > rows[key].ended
            for row in filter(None, map(rows.get, parents))
        )

    def _decide_on_lost_rows(self) -> None:
        case, damage = self._case, self._damage
        lost_tasks = {key.task_id for key in damage.lost}
        with_gap = {key.task_id for key in self.gaps}
        missing = (*case.expectation.claims, *case.expectation.unproven, *damage.records)
        unasked = {key for key in missing if key.task_id in with_gap} - damage.lost
        unasked |= set(map(Key, self._approach.created - lost_tasks))
        for key in sorted(damage.lost):
            self._restore(key, self._why_it_needs_a_choice(key))
        for key in sorted(unasked):
            last_try = case.surroundings.last_tries.get(key)
            state = last_try.last_event if last_try else None
            if key in damage.records and state in NO_WORK_LEFT and not self._why_not_done(key):
                self.done[key] = state
            elif not self.is_new(key):
                self._restore(key, UNASKED)
            else:
                self._restore(key, NEW_TASK, must_be_named=True)
        for key in sorted(self.own - self.done.keys()):
            has_failed = case.rows[key].state == "failed" and not self._is_sensor(key)
            self._restore(key, HAS_FAILED if has_failed else self._why_it_needs_a_choice(key))

    def _why_it_needs_a_choice(self, key: Key) -> str | None:
        surroundings = self._case.surroundings
        if self._is_sensor(key) or key in surroundings.never_began:
            return None
        return BEGUN if key in surroundings.last_tries else MAY_HAVE_BEGUN

    def _restore(self, key: Key, reason: str | None, must_be_named: bool = False) -> None:
        run = self._case.surroundings.triggered.get(key.task_id)
        task, why_not_done = self._case.task(key.task_id), self._why_not_done(key)
        why_not_again = refusals.why_not_again(task, run)
        decision = Decision.RERUN
        if reason or why_not_again or self._decided(key) is Decision.DONE:
            decision = self._ask(key, reason or "", must_be_named, why_not_done, why_not_again)
        if decision is Decision.DONE:
            self.done[key] = "success"
        elif key in self._case.rows:
            self._clear([key])
        else:
            self.starting.add(key)

    def _why_not_done(self, key: Key) -> str | None:
        approach = self._approach
        return refusals.why_not_done(self._case, key, approach.way, approach.can_hold)

    def _siblings(self) -> set[Key]:
        graph = self._graph

        def cost(key: Key) -> tuple[object, ...]:
            state = graph.rows[key].state
            return not self._is_announced(key), state != "failed", state != "success", key

        chosen = set()
        # A parent's sibling brings its partners along, and one of those serves in turn.
        for task_id, *_ in graph.parents_first(Key(key.task_id) for key in self.gaps):
            rows = graph.of_task(task_id)
            if not rows:
                raise CannotPlanError(f"Every other index of {task_id} is removed. {NEW_RUN}")
            if not any(key in self.rows or graph.waits(key) for key in rows):
                chosen.add(sibling := min(rows, key=cost))
                self._ask(sibling, SIBLING, why_not_done=SIBLING)
                along = self._clears.widened({sibling}, singled_out={sibling})
                repeated = {sibling, *(key for key in along if graph.rows[key].state == "success")}
                below = self._dependants(repeated) - self.done.keys()
                self.following |= below - self.own
                self._clear([sibling, *below])
        return chosen

    def _ask_about_rows_left_cleared(self) -> None:
        """Such as the lever of a plan whose note is gone. To start the run would start them."""
        case, damage = self._case, self._damage
        if case.run.is_active or damage.is_under_way:
            return
        ours = {key.task_id for key in (*damage.lost, *self.own, *self.following)}
        for key, row in sorted(case.rows.items()):
            is_left = self._graph.waits(key) and row.try_number and key.task_id not in ours
            if is_left and self._ask(key, LEFT_CLEARED, must_be_named=True) is Decision.DONE:
                self.done[key] = "success"

    def _add_setups_and_teardowns(self) -> None:
        """No task may run against a resource that has been torn down."""
        graph, size = self._graph, -1
        while size != len(self.rows):
            size = len(self.rows)
            running = {key.task_id for key in (*self.rows, *self.starting, *self.following)}
            for scope in graph.scopes:
                is_used = not running.isdisjoint({scope.setup, *scope.users}) or any(
                    map(graph.has_run, graph.of_tasks(scope.teardowns) & self.following)
                )
                if is_used and scope not in self.scopes and self._is_torn_down(scope):
                    self._set_up_again(scope)

    def _is_torn_down(self, scope: Scope) -> bool:
        graph, never_began = self._graph, self._case.surroundings.never_began
        if any(graph.rows[key].state in FAILED for key in graph.of_task(scope.setup)):
            return False
        is_missing = (not graph.has_rows(n) and Key(n) not in never_began for n in scope.teardowns)
        return any(is_missing) or any(
            key in self.own or graph.has_run(key) or (graph.waits(key) and self.may_move(key))
            for key in graph.of_tasks(scope.teardowns)
        )

    def _set_up_again(self, scope: Scope) -> None:
        graph = self._graph
        self.scopes.add(scope)
        running = {key.task_id for key in (*self.rows, *self.starting, *self.following)}
        refusals.require_to_wait_for(scope.setup, running, graph.tasks)
        for key in graph.of_task(scope.setup):
            if key not in self.rows and not self.stays_waiting(key):
                self._ask(key, TORN_DOWN, why_not_done=TORN_DOWN)
                self.rows.add(key)
        self._clear(graph.of_tasks(scope.teardowns) - self.done.keys())
        # What they did for the earlier resource does not count for the new one.
        for key in self.done.keys() & set(map(Key, (scope.setup, *scope.teardowns))):
            del self.done[key]
            self._ask(key, TORN_DOWN, why_not_done=TORN_DOWN)
            self._clear([key]) if key in graph.rows else self.starting.add(key)

    def _add_a_lever(self) -> None:
        """Some row must be cleared. For choice that costs nothing, or it can be put back."""
        graph, newer = self._graph, self._case.dag.newer
        usable = (
            name
            for name, task in graph.tasks.items()
            if not task.loop and (newer is None or name in newer.tasks)
        )
        # While one of its rows waits, Airflow takes a mapped producer's consumers for removed.
        structure = self._case.structure
        candidates = [
            key
            for key in graph.of_tasks(usable)
            if not (key.map_index != UNMAPPED and key.task_id in structure.producers)
        ]
        if not candidates:
            raise CannotPlanError(f"The run has no row that could be cleared. {NEW_RUN}")
        lever = min(candidates, key=self._cost_of_a_lever())
        for key in sorted(self._clears.widened({lever})):
            self._keep(key, LEVER)
        self._add_setups_and_teardowns()
        self._put_back_what_is_added()

    def _cost_of_a_lever(self) -> Callable[[Key], tuple[object, ...]]:
        graph = self._graph
        users = {name for scope in graph.scopes for name in (scope.setup, *scope.users)}

        def cost(key: Key) -> tuple[object, ...]:
            task, state = graph.tasks[key.task_id], graph.rows[key].state
            is_free = self._loses_nothing(key)
            return (
                state in IN_FLIGHT,
                not (is_free or task.is_empty or not self._why_not_back(key)),
                key.task_id in users and self._clears.adds_setups,
                not is_free,
                self._decided(key, must_be_named=True) is None,
                task.is_setup or task.is_teardown,
                state not in FINISHED,
                bool(graph.failed) and bool(self.failed_below(key)),
                bool(self._why_not_back(key)),
                # What is skipped or failed lets a later run pass, or fails another DAG's sensor.
                state != "success",
                key.map_index != UNMAPPED,
                bool(task.downstream),
                key,
            )

        return cost

    def _put_back_what_is_added(self) -> None:
        graph, size = self._graph, -1
        while size != len(self.cleared):
            size = len(self.cleared)
            named = self.cleared | (self.starting if self.marks_failed else set())
            added = self._clears.added_to({key.task_id for key in named})
            # A mark clears the failed rows below it, which must then be marked in turn.
            for key in {each for mark in self.marks for each in self.failed_below(mark)}:
                if graph.rows[key].state == "failed" and not (
                    key in self.rows or key in self.marks
                ):
                    refusals.require_no_failed_setup(graph.tasks[key.task_id], key)
                    added.add(key)
            for key in sorted(added - self.cleared):
                self._keep(key, ADDED)

    def _keep(self, key: Key, reason: str) -> None:
        """The row is cleared, though nothing calls for its work."""
        graph = self._graph
        row, task = graph.rows[key], graph.tasks[key.task_id]
        why_not_back = self._why_not_back(key)
        if self._loses_nothing(key) or (why_not_back and task.is_empty):
            self.idle.add(key)
            return
        if why_not_back:
            why_not_done = None if self._approach.can_hold else CANNOT_PAUSE
            decision = self._ask(key, f"{reason} {why_not_back}", True, why_not_done)
            if decision is Decision.RERUN:
                self.rows.add(key)
                if not task.is_setup:
                    self._rerun_what_follows(key)
                return
        # A row that has yet to end is seen again before any step is taken.
        self.put_back[key] = row.state if row.state in FINISHED else "success"

    def _rerun_what_follows(self, lever: Key) -> None:
        graph, reason = self._graph, BELOW_A_LEVER.format(lever=lever)
        for key in sorted(self._dependants([lever]) - self.cleared - self.done.keys()):
            if not graph.has_run(key):
                self._clear([key])
            elif self._ask(key, reason, must_be_named=True) is Decision.RERUN:
                self.rows.add(key)

    def _loses_nothing(self, key: Key) -> bool:
        if key in self.done:
            return True
        if self._graph.waits(key):
            return not (self._approach.needs_end and self.may_move(key))
        # The scheduler gives it that state again.
        return self._graph.rows[key].state == "upstream_failed" and self._graph.is_explained(key)

    def _why_not_back(self, key: Key) -> str | None:
        """Why a mark would not leave the row as it is."""
        case, task = self._case, self._graph.tasks[key.task_id]
        if not self._approach.can_hold:
            return CANNOT_PAUSE
        has_readers = bool(task.downstream) and case.rows[key].state not in (*FAILED, "skipped")
        may_have_xcoms = key not in case.surroundings.without_xcoms
        is_hidden = case.release.first >= (3, 4, 0) and has_readers and may_have_xcoms
        return HIDES_XCOMS if is_hidden else None

    def _ask_about_fixed_runs(self) -> None:
        for task_id, run in self._case.surroundings.triggered.items():
            key, triggers = Key(task_id), self._graph.tasks[task_id].triggers
            if triggers and triggers.is_fixed and key in self.rows & self.following:
                has_succeeded = self._graph.rows[key].state == "success"
                why_not_done = None if has_succeeded else "It has not succeeded."
                self._ask(key, TRIGGERS_AGAIN.format(run=run), True, why_not_done)

    def _ask(
        self,
        key: Key,
        reason: str,
        must_be_named: bool = False,
        why_not_done: str | None = None,
        why_not_again: str | None = None,
    ) -> Decision:
        """What the person has said. Until they have, the plan is drawn up for the first option."""
        case = self._case
        obstacles = {Decision.RERUN: why_not_again, Decision.DONE: why_not_done}
        options = tuple(each for each, obstacle in obstacles.items() if not obstacle)
        decision = self._decided(key, must_be_named)
        if decision not in (None, *options) or not options:
            raise CannotPlanError(refusals.not_an_option(key, obstacles))
        row, last_try = case.rows.get(key), case.surroundings.last_tries.get(key)
        started_at = last_try.started_at if last_try else row.start_date if row else None
        task = case.task(key.task_id) or (case.dag.newer and case.dag.newer.tasks.get(key.task_id))
        if why_not_again:
            reason = why_not_again
        self.choices[key] = Choice(
            key, task.operator if task else "", started_at, reason, decision, options, must_be_named
        )
        return decision or options[0]

    def _decided(self, key: Key, must_be_named: bool = False) -> Decision | None:
        return self._damage.decisions.of(self._case.run.ref.dag_id, key.task_id, must_be_named)

    def _clear(self, keys: Iterable[Key]) -> None:
        self.rows.update(key for key in keys if not self.stays_waiting(key))

    def _is_announced(self, key: Key) -> bool:
        return is_covered(key, self._damage.announced)

    def _is_sensor(self, key: Key) -> bool:
        task = self._case.task(key.task_id)
        return bool(task and task.is_sensor)
