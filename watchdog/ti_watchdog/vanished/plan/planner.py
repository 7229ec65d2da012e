"""Makes the one plan of a run: its steps in order, and everything that they set running."""

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import cache

from ti_watchdog.metadb.dag_runs import FINISHED, IN_FLIGHT
from ti_watchdog.metadb.schema import Release, named_release
from ti_watchdog.metadb.structure import descendants
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan import refusals
from ti_watchdog.vanished.plan.graph import Clears, RowGraph
from ti_watchdog.vanished.plan.refusals import NEW_RUN, Way, make_room, row_for_a_dry_run, way_back
from ti_watchdog.vanished.plan.selection import Approach, Selection
from ti_watchdog.vanished.plan.steps import (
    AwaitEnd,
    AwaitRows,
    AwaitScheduler,
    CannotPlanError,
    Clear,
    CreateRows,
    Decision,
    ForgetState,
    MarkRow,
    MarkRun,
    Pause,
    Plan,
    Step,
    ToMend,
    Unpause,
    Why,
    is_covered,
    left_alone,
    named,
    named_with,
)

# The releases on which `make e2e` takes these steps.
TRIED_ON = ("2.11.2", "3.0.6", "3.1.7", "3.3.2", "3.4.1")


def plan_run(damage: ToMend) -> Plan:
    case = damage.case
    plan = Plan(run=case.run.ref, release=case.release, lost=tuple(sorted(damage.lost)))
    may_be_shut_out = bool(damage.back) and case.run.state == "queued"
    if not (damage.lost or damage.to_redo or damage.is_under_way or may_be_shut_out):
        return plan
    try:
        planner = _Planner(damage)
        if planner.lacks_a_setup_or_teardown:
            planner = _Planner(damage, creates_rows=True)
        if planner.must_let_the_run_end:
            planner = _Planner(damage, planner.creates_rows, needs_end=True)
        return planner.complete(plan)
    except CannotPlanError as reason:
        return replace(plan, refused=str(reason))


class _Planner:
    def __init__(self, damage: ToMend, creates_rows: bool = False, needs_end: bool = False) -> None:
        self._damage = damage
        self._case = case = damage.case
        self._graph = graph = RowGraph(case, left_alone(case, damage.decisions))
        self._clears = Clears(graph, case.release)
        lost_tasks = {key.task_id for key in damage.lost}
        self.creates_rows = creates_rows or not all(map(graph.has_rows, lost_tasks))
        marks_new_rows = bool(graph.left_alone or damage.records or self._is_any_new_task_done())
        self._way = way = way_back(case, marks_new_rows) if self.creates_rows else Way.NOT_NEEDED
        self._changes_code = case.dag.has_newer_version and (
            way is Way.ON_LATEST_VERSION or not case.run.is_pinned
        )
        undone = {key.task_id for key in damage.back} & {key.task_id for key in damage.to_redo}
        refusals.require_a_way(case, lost_tasks | undone, self._changes_code)
        has_work = bool(damage.lost or damage.to_redo)
        creates = self.creates_rows or (self._changes_code and has_work)
        self._created = self._tasks_that_get_rows() if creates else set()
        if way is Way.NOT_NEEDED and self._created:
            self._way = way = way_back(case, marks_new_rows)
        # Before 3.4, only the clear of a finished run looks for missing rows. It starts the run.
        self._starts_as_it_creates = way is Way.ON_LATEST_VERSION and case.release.first < (3, 4, 0)
        self._needs_end = needs_end or self._starts_as_it_creates or way is Way.BY_MARKING_THE_RUN
        self._can_pause = case.dag.is_paused or not refusals.why_not_paused(case)
        can_hold = self._can_pause or not self._starts_as_it_creates
        approach = Approach(way, self._created, self._needs_end, can_hold)
        self._chosen = Selection(damage, graph, self._clears, approach)

    @property
    def lacks_a_setup_or_teardown(self) -> bool:
        """One that has to run again, though it has no row and would get none."""
        needed = self._chosen.setups_and_teardowns - self._created
        return not all(map(self._graph.has_rows, needed))

    @property
    def must_let_the_run_end(self) -> bool:
        chosen, case = self._chosen, self._case
        if self._needs_end or not case.run.is_active:
            return False
        is_at_work = any(case.rows[key].state in IN_FLIGHT for key in chosen.cleared)
        # While the run goes on, a teardown can start at any moment.
        races_a_teardown = bool(chosen.scopes) and not self._damage.is_stranded
        return is_at_work or races_a_teardown or (self._must_hold_still and not self._can_pause)

    def complete(self, plan: Plan) -> Plan:
        steps = tuple(self._steps())
        graph, chosen, case = self._graph, self._chosen, self._case
        affected = {*self._damage.lost, *chosen.starting, *chosen.cleared, *chosen.following}
        affected |= {key for key in case.rows if case.rows[key].state not in FINISHED}
        room = tuple(make_room(case, {key.task_id for key in affected}, steps))
        # Before any wait for the restarted run, which could not begin otherwise.
        waits = (n for n, step in enumerate(steps) if n and isinstance(step, AwaitEnd | AwaitRows))
        place = next(waits, len(steps))
        steps = (*steps[:place], *room, *steps[place:])
        if not steps:
            return plan
        refusals.require_no_side_effects(case, {key.task_id for key in plan.lost}, chosen.cleared)
        running = {key.task_id for key in affected - chosen.marks.keys()}
        refusals.require_teardowns_to_wait(graph, running)
        reruns = {
            key
            for key in chosen.rows | chosen.idle
            if graph.has_run(key)
            or (key in chosen.rows and graph.waits(key) and chosen.may_move(key))
        }
        reruns |= {key for key in chosen.choices.keys() - chosen.marks.keys() if key in case.rows}
        begun = {key for key in chosen.starting if self._may_have_begun(key)}
        waiting = set() if case.run.is_active else set(filter(graph.waits, case.rows))
        first_runs = {*chosen.rows, *chosen.following, *waiting} - reruns - chosen.marks.keys()
        unasked = chosen.starting - begun - self._damage.lost
        plan = replace(
            plan,
            steps=steps,
            reruns=tuple(sorted({*self._clears.shortened(reruns), *begun})),
            first_runs=tuple(sorted({*self._clears.shortened(first_runs), *unasked})),
            choices=tuple(choice for _, choice in sorted(chosen.choices.items())),
            changes_code=self._changes_code,
        )
        return replace(plan, cautions=tuple(cautions(case, plan, chosen, self._damage.has_paused)))

    def _is_any_new_task_done(self) -> bool:
        case, decisions = self._case, self._damage.decisions
        new = case.dag.newer.tasks.keys() - self._graph.tasks.keys() if case.dag.newer else ()
        return any(decisions.of(case.run.ref.dag_id, name, True) is Decision.DONE for name in new)

    def _may_have_begun(self, key: Key) -> bool:
        return not (self._chosen.is_new(key) or key in self._case.surroundings.never_began)

    @property
    def _must_hold_still(self) -> bool:
        """Whether a task could start too soon between two of the requests."""
        chosen = self._chosen
        # Airflow 2 needs a request of its own to create a row, and a mark to clear an index.
        takes_two = chosen.siblings or (self._way is not Way.NOT_NEEDED and chosen.rows)
        return bool(chosen.marks or (takes_two and self._case.is_airflow_2))

    def _steps(self) -> Iterator[Step]:
        chosen, is_active = self._chosen, self._case.run.is_active
        if is_active and self._needs_end and not chosen.marks_failed:
            yield AwaitEnd()
            is_active = False
        must_pause = self._must_pause(is_active) and not self._case.dag.is_paused
        if must_pause:
            yield Pause()
        if self._must_pause(is_active) and (self._keeps_order or self._is_examined(is_active)):
            yield AwaitScheduler()
        yield from self._forget_stored_state()
        if chosen.marks_failed:
            yield from self._end_the_stranded_run()
            is_active = False
        release = [Unpause()] if must_pause or self._damage.has_paused else []
        rows, gaps, way = chosen.cleared, set(chosen.gaps), self._way
        unfinished = {key for key, row in self._case.rows.items() if row.state not in FINISHED}
        unfinished |= set(map(Key, self._created))
        is_first = True
        while postponed := self._below_partners(gaps, {*gaps, *rows, *unfinished}):
            held = self._graph.of_tasks(key.task_id for key in postponed)
            held |= self._graph.dependants({*postponed, *held})
            self._require_nothing_between(held, "two tasks of a mapped group have lost an index")
            yield from self._round(rows - held, gaps - postponed, way, is_active, is_first, release)
            yield AwaitEnd()
            rows, gaps, way, is_active = rows & held, postponed, Way.NOT_NEEDED, False
            unfinished, is_first, release = set(), False, []
        yield from self._round(rows, gaps, way, is_active, is_first, release)

    def _must_pause(self, is_active: bool) -> bool:
        """A finished run holds still by itself, unless one of the steps starts it."""
        chosen = self._chosen
        clears_too = any(chosen.failed_below(key) - chosen.rows for key in chosen.marks)
        may_start = clears_too or self._starts_as_it_creates
        is_needed = self._keeps_order or (
            self._must_hold_still and (may_start or (is_active and not chosen.marks_failed))
        )
        if is_needed and not self._can_pause:
            raise CannotPlanError(refusals.needs_a_pause(self._case, self._keeps_order))
        return is_needed

    def _is_examined(self, is_active: bool) -> bool:
        """Whether the scheduler may be looking at the run as the DAG is paused."""
        return is_active and self._case.run.state == "running"

    @property
    def _keeps_order(self) -> bool:
        """For a moment the run looks finished, which must not let a later run pass it."""
        if not (self._chosen.marks_failed or self._way is Way.BY_MARKING_THE_RUN):
            return False
        limit = (self._case.surroundings.backfill or self._case.dag).max_active_runs
        has_past = any(task.depends_on_past for task in self._graph.tasks.values())
        return has_past or (limit == 1 and self._chosen.marks_failed)

    def _forget_stored_state(self) -> Iterator[Step]:
        """A lost row keeps its own, and so finds its job again."""
        chosen = self._chosen
        anew = (chosen.following | self._graph.of_tasks(chosen.setups_and_teardowns)) & chosen.rows
        stored = anew & (self._case.surroundings.with_stored_state or set())
        return map(ForgetState, self._clears.shortened(stored))

    def _end_the_stranded_run(self) -> Iterator[Step]:
        """While a teardown waits, Airflow leaves the run's state as it is."""
        graph = self._graph
        for key in graph.parents_first(filter(graph.waits, self._case.rows)):
            if graph.tasks[key.task_id].is_teardown:
                if failed := self._chosen.failed_below(key):
                    raise CannotPlanError(
                        f"The run cannot end while the teardown {key} waits, and to skip that "
                        f"would clear {named(failed)} too. {refusals.BY_HAND}"
                    )
                yield MarkRow(key, "skipped", Why.TO_END_THE_RUN)
        yield MarkRun("failed")

    def _below_partners(self, gaps: Set[Key], unfinished: Set[Key]) -> set[Key]:
        """The scheduler starts an index that it creates without looking at its parents."""
        above = self._graph.partners_above
        return {key for key in gaps if any(is_covered(each, unfinished) for each in above(key))}

    def _round(
        self,
        rows: Set[Key],
        gaps: Set[Key],
        way: Way,
        is_active: bool,
        is_first: bool,
        release: list[Unpause],
    ) -> Iterator[Step]:
        graph, clears, chosen = self._graph, self._clears, self._chosen
        # In a mapped group a child does not wait for its own index while that is gone.
        awaited = {
            key
            for key in gaps
            if any(graph.standing_for(child) & rows for child in graph.partners_below(key))
        }
        late = clears.widened(rows & graph.dependants(awaited))
        self._require_nothing_between(late, "an index of a mapped group is lost")
        early = rows - late
        singled_out = {key for key in chosen.siblings if chosen.failed_below(key) <= early}
        early = clears.widened(early, singled_out)
        chosen.accept_wider(early | late)
        marks = self._marks() if is_first else []
        if late and any(chosen.failed_below(mark.key) & late for mark in marks):
            raise CannotPlanError(refusals.MARK_STARTS_TOO_SOON)
        if way is Way.ON_LATEST_VERSION and not early:
            raise CannotPlanError(refusals.NO_ROW_FOR_THE_FIRST_CLEAR)
        needs_no_call = way in (Way.NOT_NEEDED, Way.BY_SCHEDULER)
        if is_active and needs_no_call and all(map(graph.waits, early)):
            yield from marks
        else:
            yield from self._start_again(early, way, is_active, marks)
        yield from release
        if late:
            yield AwaitRows(tuple(sorted(awaited)))
            yield from clears.steps(late, is_active=True)
            # If the run ends while that clear is under way, Airflow does not start it again.
            yield MarkRun("queued")

    def _require_nothing_between(self, later: Set[Key], situation: str) -> None:
        """`later` is cleared while the run is going on again."""
        names = {key.task_id for key in later}
        setups = {
            scope.setup
            for scope in self._graph.scopes
            if (scope.users | scope.teardowns) & names
            and (self._clears.adds_setups or scope.teardowns or scope in self._chosen.scopes)
        }
        below = descendants(self._graph.tasks, names) & self._created if names else set()
        below &= {key.task_id for key in self._chosen.starting}
        if setups or below:
            early = named(below) if below else f"The setup {named(setups)} or its teardown"
            raise CannotPlanError(
                f"Here {situation}, which takes two clears. "
                f"{early} would run between them. {refusals.BY_HAND}"
            )

    def _marks(self) -> list[MarkRow]:
        """Parents first, because a mark clears the failed rows below it."""
        marks, kept = self._chosen.marks, {*self._chosen.put_back, *self._damage.put_back}
        return [
            MarkRow(key, marks[key], Why.TO_PUT_IT_BACK if key in kept else Why.IT_IS_DONE)
            for key in self._graph.parents_first(marks)
        ]

    def _start_again(
        self, rows: Set[Key], way: Way, is_active: bool, marks: list[MarkRow]
    ) -> Iterator[Step]:
        """The step that starts a finished run comes last, so a stop before it starts nothing."""
        chosen = self._chosen
        starting = self._created & {key.task_id for key in chosen.starting}
        # Marking the run reaches the rows that it creates, or that someone else restores first.
        is_marked = chosen.marks_failed or way is Way.BY_MARKING_THE_RUN
        also = starting if is_marked and way is not Way.NOT_NEEDED else ()
        on_latest = way is Way.ON_LATEST_VERSION
        is_staged = bool(marks) and not (is_active or self._starts_as_it_creates)
        with_gap = {key.task_id for key in chosen.gaps}
        steps: list[Step] = [
            replace(
                step,
                requeues=step.requeues and not is_staged,
                creates_indexes=any(key.task_id in with_gap for key in step.targets),
            )
            if isinstance(step, Clear)
            else step
            for step in self._clears.steps(
                rows, is_active=is_active, on_latest=on_latest, also=also
            )
        ]
        clears = [place for place, step in enumerate(steps) if isinstance(step, Clear)]
        if restore := self._restoring_step(way, rows if not is_active else frozenset()):
            is_first = way is Way.BY_MARKING_THE_RUN or (is_active and not chosen.scopes)
            before_last_clear = clears[-2] + 1 if len(clears) > 1 else 0
            steps.insert(0 if is_first else len(steps) if is_active else before_last_clear, restore)
        yield from steps
        yield from marks
        is_at_rest = not is_active and (is_staged or not clears)
        if is_at_rest and (self._has_work or chosen.marks_failed or way is Way.BY_SCHEDULER):
            yield MarkRun("queued")

    @property
    def _has_work(self) -> bool:
        """Else the run can keep its state, and its callbacks do not fire again."""
        chosen, case = self._chosen, self._case
        waiting = set(filter(self._graph.waits, case.rows)) - chosen.marks.keys()
        is_reconsidered = case.run.state != "success" and chosen.done
        return bool(chosen.starting or chosen.rows or chosen.idle or waiting or is_reconsidered)

    def _restoring_step(self, way: Way, cleared: Set[Key]) -> Step | None:
        graph = self._graph
        match way:
            case Way.BY_DRY_RUN if through := row_for_a_dry_run(self._case):
                return CreateRows(through)
            case Way.BY_MARKING_THE_RUN:
                return MarkRun("success")
            case Way.BY_MARKING_A_ROW:
                for key in sorted(graph.of_tasks(graph.tasks)):
                    is_untouched = graph.rows[key].state == "success" and key not in cleared
                    if is_untouched and not self._chosen.failed_below(key):
                        return MarkRow(key, "success", Why.TO_CREATE_ROWS)
                raise CannotPlanError(
                    "Airflow 2 creates a missing row only when another task is marked, "
                    f"and marking any task of this run would change it. {NEW_RUN}"
                )
        return None

    def _tasks_that_get_rows(self) -> set[str]:
        """Airflow creates a row for every task that has none, not only for the lost ones."""
        case = self._case
        structure = (case.dag.newer if self._changes_code else None) or case.structure.current
        if structure is None:
            return set()
        return {
            task_id
            for task_id in structure.tasks
            if not self._graph.has_rows(task_id)
            and structure.runs_on(task_id, case.run.logical_date)
        }


def cautions(case: Case, plan: Plan, chosen: Selection, has_paused: bool) -> Iterator[str]:
    if chosen.scopes:
        tasks = chosen.setups_and_teardowns - {key.task_id for key in chosen.marks}
        yield f"Setup and teardown run again around the lost work: {named(tasks)}."
    if unasked := chosen.starting - set(plan.lost):
        yield f"Airflow creates all missing rows at once, so these run too: {named(unasked)}."
    yield from _stored_state(case, chosen)
    yield from _results(case, chosen)
    if failed := unrelated_failures(case, chosen.rows | chosen.done.keys()):
        yield f"{named(failed)} failed for another reason, and will stay failed."
    if plan.changes_code:
        yield "The run moves to the DAG's latest version, and so to its newer code."
    if has_paused:
        yield "An interrupted `recover` has left the DAG paused. Do not unpause it by hand."
    elif case.dag.is_paused:
        yield "The DAG is paused and stays so: nothing runs until someone unpauses it."
    if case.dag.is_stale:
        yield "Airflow no longer finds the DAG's file, so nothing runs until that is back."
    if untried := _untried(plan.release):
        yield untried


def unrelated_failures(case: Case, mended: set[Key]) -> list[Key]:
    return [key for key, row in case.rows.items() if row.state == "failed" and key not in mended]


def _stored_state(case: Case, chosen: Selection) -> Iterator[str]:
    """From Airflow 3.3, that decides what a durable operator does when it starts again."""
    asked = chosen.choices.keys() - chosen.marks.keys() - chosen.following
    again = {key for key in asked if (task := case.task(key.task_id)) and not task.is_setup}
    stored = case.surroundings.with_stored_state
    if case.release.first < (3, 3, 0):
        return
    if stored is None:
        yield (
            "The account may not read task_state_store, so it is not known "
            "whether a task that starts again attaches to its job or submits anew."
        )
        return
    if attaching := again & stored:
        yield (
            f"{named_with(attaching, 'keeps its', 'keep their')} stored state, so a durable "
            "operator attaches to its job, or skips the work if that job has succeeded."
        )
    if anew := again - stored:
        lack = named_with(anew, "has", "have")
        yield f"{lack} no stored state to attach to a job by, and will submit anew."


def _results(case: Case, chosen: Selection) -> Iterator[str]:
    def has_children(key: Key) -> bool:
        task = case.task(key.task_id)
        return bool(task and task.downstream)

    if done := [key for key in chosen.done if has_children(key)]:
        yield f"{named(done)} will have no XCom, so a later task that pulls one finds nothing."
    for key in chosen.done:
        if (run := case.surroundings.triggered.get(key.task_id)) and run.state == "failed":
            yield f"{key} is marked successful although {run}, which it triggered, has failed."
    if case.release.first >= (3, 4, 0):
        kept = {key for key, state in chosen.put_back.items() if state == "success"}
        if hidden := kept - case.surroundings.without_xcoms:
            yield f"The XComs of {named(hidden)} stay with its earlier try, hidden from tasks."


@cache
def _untried(release: Release) -> str | None:
    tried = next((name for name in TRIED_ON if named_release(name).is_within(release)), None)
    if tried is None:
        return f"These steps have not been run on Airflow {release}."
    if release.is_exact:
        return None
    return (
        f"These steps have been run on Airflow {tried}. Yours may be another with the same schema."
    )
