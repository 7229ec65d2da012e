"""Takes runs from their plans to their ends: a few at a time, and those of one DAG in turn.

Each method that waits is a generator, which yields whenever there is nothing to do for a while.
One thread can thus recover several runs, and an interrupt finds every one at a known step.
While it has its DAG paused, a recovery neither yields nor takes an interrupt.
"""

import contextlib
import shlex
import signal
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from ti_watchdog.errors import WatchdogError, describe_bug
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.recovery.api import ROLLED_BACK, AirflowApi, RequestRefusedError
from ti_watchdog.recovery.damaged_run import Look
from ti_watchdog.recovery.notes import Notes, UnderWay
from ti_watchdog.recovery.progress import (
    Ending,
    Result,
    cools_down_at,
    ending_of,
    has_failed_since,
    has_rows,
    scheduler_beats,
    shows_effect,
)
from ti_watchdog.recovery.sender import (
    Sender,
    StepError,
    beyond_what_was_shown,
    recovery_note,
    step_aside_note,
    was_overtaken,
)
from ti_watchdog.recovery.survey import Found
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.steps import (
    AwaitEnd,
    AwaitRows,
    AwaitScheduler,
    Decision,
    MarkRow,
    MarkRun,
    Pause,
    StepAside,
    Unpause,
    Why,
    Write,
    restarts,
)
from ti_watchdog.words import sentence

# Each look costs the database a dozen queries, so they grow rare while runs take their time.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 3.0

# A wait between two steps is not cut short by --wait, as that would leave the run half mended.
BETWEEN_STEPS = timedelta(minutes=2)
REPLICA_LAG = timedelta(seconds=10)
# How long another `recover` may be expected to keep a DAG paused.
OTHERS_PAUSE = timedelta(seconds=30)
PAUSE_SECONDS = 0.2
MOST_PLANS = 20
MOST_ROLLBACKS = 2
INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
STILL_PAUSED = (
    "THE DAG IS STILL PAUSED, so that nothing runs twice or out of order. "
    "Do not unpause it by hand: the same command does that."
)

Waiting = Generator[None, None, None]


@dataclass(frozen=True, slots=True)
class Context:
    api: AirflowApi
    read_case: Callable[[RunRef], Case | None]
    notes: Notes
    wait: timedelta
    on_step: Callable[[RunRef, str], None]


class _EndedError(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class RunRecovery:
    def __init__(self, found: Found, context: Context) -> None:
        self.found = found
        self.ending: Ending | None = None
        self._damaged, self._context = found.damaged, context
        self._deadline = 0.0
        self._last_sent: Write | None = None
        self._restarted_from: Case | None = None
        self._is_only_watching = self._has_cooled_down = self._has_claim = False
        self._rollbacks = 0

    def run(self) -> Waiting:
        self._deadline = time.monotonic() + self._context.wait.total_seconds()
        try:
            try:
                self.ending = yield from self._recover()
            except (_EndedError, StepError, RequestRefusedError):
                self._unpause_if_safe()
                raise
        except _EndedError as ended:
            self.ending = self._with_warning(ended.ending)
        except StepError as error:
            self.stop(str(error))
        except RequestRefusedError as error:
            self.stop(str(error), is_api_error=True)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
        self._give_up_claim()
        is_over = self.ending and (self.ending.is_final or not self.ending.leaves_work)
        if is_over and not self._damaged.note.has_paused:
            self._context.notes.discard(self._damaged.run)

    def stop(self, reason: str, *, is_api_error: bool = False) -> None:
        """End it before its time, and say how to finish."""
        run = self._damaged.run
        again = shlex.join(
            ["ti-watchdog", "recover", "--apply", f"--dag={run.dag_id}", f"--run={run.run_id}"]
        )
        if self._is_only_watching:
            result, more = Result.RUNNING, "Its steps are all taken, but its end was not seen."
        elif self._last_sent:
            result = Result.FAILED
            more = (
                f'The run is half mended. The last step sent was: "{self._last_sent.text}" '
                "To finish, run the same command again. "
                f"For this run alone, add your other options to: {again}"
            )
        else:
            result, more = Result.REFUSED, "Nothing was changed in this run."
        ending = Ending(result, f"{_as_sentence(reason)} {more}", is_api_error)
        self.ending = self._with_warning(ending)

    def _with_warning(self, ending: Ending) -> Ending:
        if not self._damaged.note.has_paused:
            return ending
        result = ending.result if ending.leaves_work else Result.FAILED
        return ending._replace(
            result=result, detail=f"{STILL_PAUSED} {ending.detail or ''}".strip()
        )

    def _recover(self) -> Generator[None, None, Ending]:
        found = self.found
        if found.refused and not self._damaged.note.has_paused:
            return Ending(Result.REFUSED, found.refused, found.lacks_permissions)
        if found.is_settled and not found.is_noted:
            return Ending(Result.NOTHING_TO_DO)
        look = yield from self._act_and_watch()
        # A run that ends while a clear is under way keeps the cleared rows waiting.
        if found.plan.steps and look.plan.steps == (MarkRun("queued"),) and not look.lost:
            look = yield from self._act_and_watch()
        ending = None if self._is_outdated(look) else ending_of(look, found, True)
        return ending or Ending(Result.RUNNING)

    def _act_and_watch(self) -> Generator[None, None, Look]:
        # With no steps shown nobody has said yes to any, whatever the run needs by now.
        if self.found.plan.steps or self._damaged.under_way:
            self._is_only_watching = False
            yield from self._claim()
            yield from self._take_the_steps()
            self._unpause_if_safe()
            if self._damaged.note.has_paused:
                raise StepError("the steps could not be finished")
            if self._damaged.under_way:
                self._save_note(None)
            self._give_up_claim()
        self._is_only_watching = True

        def is_decided(look: Look) -> bool:
            return not self._is_outdated(look) and ending_of(look, self.found, False) is not None

        yield from self._until(is_decided, timedelta(0), at_least_to=self._deadline)
        return self._look()

    def _claim(self) -> Waiting:
        notes, run = self._context.notes, self._damaged.run
        # Until the DAG is ours, a note may be that of a command which is still at work.
        self._damaged = replace(self._damaged, under_way=None)
        while not notes.claim(run):
            if time.monotonic() >= self._deadline:
                detail = "Another `recover` is at work on this DAG, and this one sent nothing."
                raise _EndedError(Ending(Result.RUNNING, detail))
            yield
        self._has_claim, self._damaged = True, self._damaged.with_note(notes.of(run))
        if self._damaged.note.has_paused:
            signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
        elif Pause() in self.found.plan.steps:
            yield from self._until(lambda look: not look.case.dag.is_paused, OTHERS_PAUSE)

    def _give_up_claim(self) -> None:
        if self._has_claim:
            self._context.notes.release(self._damaged.run)
            self._has_claim = False

    def _take_the_steps(self) -> Waiting:
        for _ in range(MOST_PLANS):
            look = self._look()
            if has_failed_since(look, self.found.seen_at):
                return  # Trying failed work once more takes a new plan, and a new yes.
            if refused := look.plan.refused or self.found.refused:
                raise StepError(refused) if self._last_sent else _refusal(refused)
            if not look.plan.steps:
                return
            if more := beyond_what_was_shown(look.plan, self.found.plan):
                raise StepError(f"the run has changed since its plan was shown: {more}")
            try:
                if (yield from self._follow(look)):
                    return
            except RequestRefusedError as error:
                self._rollbacks += 1
                if error.status not in ROLLED_BACK or self._rollbacks > MOST_ROLLBACKS:
                    raise
                yield from self._idle()
        raise StepError("the run keeps changing")

    def _follow(self, look: Look) -> Generator[None, None, bool]:
        """False if the plan has to be made again from a new look."""
        steps, sender = look.plan.steps, Sender(self._context.api, look.plan)
        if not isinstance(steps[0], AwaitEnd):
            if (cool := cools_down_at(look)) and cool > look.case.now and not self._has_cooled_down:
                yield from self._until(lambda now: now.case.now >= cool)
                self._has_cooled_down = True  # Once: in a busy run something has always just ended.
                return False
            if not sender.sees(look.case.run):
                yield from self._await_agreement(sender)
                return False
            # All of them first, so that a refusal leaves the run as it was.
            sender.rehearse(steps)
        sent: list[Write] = []
        for step in steps:
            match step:
                case AwaitEnd():
                    yield from self._await_the_end(step, is_first=not sent)
                    self._has_cooled_down = False
                    return False
                case AwaitRows(keys):
                    self._context.on_step(look.plan.run, step.text)
                    yield from self._await_rows(set(keys))
                case AwaitScheduler():
                    self._context.on_step(look.plan.run, step.text)
                    yield from self._await_the_schedulers()
                case _:
                    if sent:
                        sender.rehearse([step])
                    else:
                        self._begin(sender, look)
                    now = self._look()
                    if was_overtaken(step, look, now, sent):
                        yield from self._idle()
                        return False
                    self._send(sender, now, step)
                    sent.append(step)
                    yield from self._await_the_effect(step, look)
        if self._damaged.is_marked_successful:
            self._damaged = replace(self._damaged, is_marked_successful=False)
        return True

    def _begin(self, sender: Sender, look: Look) -> None:
        """Both notes come before the first step, so that they are there whatever stops it."""
        plan, earlier = look.plan, self._damaged.under_way
        under_way = earlier or UnderWay({}, {})
        decisions = {key.task_id: Decision.RERUN for key in (*look.lost, *look.damage.back)}
        decisions |= {each.key.task_id: each.decision for each in plan.choices if each.decision}
        marks = {mark.key: mark.state for mark in plan.owed_marks}
        self._damaged = replace(self._damaged, keys=self._damaged.keys | look.lost)
        self._save_note(
            under_way._replace(
                decisions={**under_way.decisions, **decisions}, marks={**under_way.marks, **marks}
            )
        )
        if not earlier and not sender.add_to_note(recovery_note(plan, look.case.now)):
            self._context.on_step(
                plan.run, "The run's note in Airflow is full, and is left as it is."
            )

    def _send(self, sender: Sender, look: Look, step: Write) -> None:
        if isinstance(step, MarkRow) and step.is_owed and step.key in look.case.rows:
            state = look.case.rows[step.key].state
            if state in ("running", "deferred"):
                raise StepError(f"{step.key} has started: has someone unpaused the DAG?")
        if isinstance(step, StepAside):
            sender.add_to_note(step_aside_note(look.plan, look.case.now), step.run)
        self._note_beforehand(step, look)
        self._context.on_step(look.plan.run, step.text)
        # Set first: a request that gets no answer may still take effect.
        before, self._last_sent = self._last_sent, step
        try:
            sender.send(step)
        except RequestRefusedError:
            self._last_sent = before
            raise
        if isinstance(step, Unpause):
            self._note_the_unpause()
        if restarts([step]):
            self._restarted_from = look.case
        sender.read_back(step, look.case.run)

    def _note_beforehand(self, step: Write, look: Look) -> None:
        under_way = self._damaged.under_way
        assert under_way
        if isinstance(step, Pause):
            signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
            self._save_note(under_way._replace(has_paused=True, start_at_unpause=None))
        elif isinstance(step, Unpause):
            start = iso(look.case.run.start_date) or ""
            self._save_note(under_way._replace(start_at_unpause=start))
        elif isinstance(step, MarkRun) and step.state != "queued":
            if step.state == "success":
                self._damaged = replace(self._damaged, is_marked_successful=True)
            self._save_note(under_way._replace(has_ended_run=True))

    def _note_the_unpause(self) -> None:
        assert self._damaged.under_way
        self._save_note(self._damaged.under_way._replace(has_paused=False, marks={}))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)

    def _save_note(self, under_way: UnderWay | None) -> None:
        self._damaged = replace(self._damaged, under_way=under_way)
        self._context.notes.save(self._damaged.note)

    def _unpause_if_safe(self) -> None:
        """The plan has come to an end with the DAG paused. It stays so only if that is safer."""
        under_way = self._damaged.under_way
        if not (self._has_claim and under_way and under_way.has_paused):
            return
        sender = Sender(self._context.api, self.found.plan)
        with contextlib.suppress(StepError, WatchdogError):
            case = self._context.read_case(self._damaged.run)
            damage = self._damaged.look_at(case).damage if case else None
            if damage and damage.has_paused:
                has_past = any(task.depends_on_past for task in damage.case.tasks.values())
                if has_past and under_way.has_ended_run and not damage.case.run.is_active:
                    return
                for key, state in damage.owed.items():
                    sender.send(mark := MarkRow(key, state, Why.TO_PUT_IT_BACK))
                    sender.read_back(mark, damage.case.run)
            if damage is None or damage.has_paused:
                self._context.on_step(self._damaged.run, Unpause.text)
                sender.send(Unpause())
            self._note_the_unpause()

    def _await_agreement(self, sender: Sender) -> Waiting:
        if not (yield from self._until(lambda look: sender.sees(look.case.run), REPLICA_LAG)):
            raise StepError(
                "the API and the database disagree about the run. "
                "Do they belong to one Airflow, and is the database up to date?"
            )

    def _await_the_end(self, step: AwaitEnd, is_first: bool) -> Waiting:
        self._context.on_step(self._damaged.run, step.text)

        def is_over(look: Look) -> bool:
            # It may turn out that the run cannot end, or need not.
            has_another_way = is_first and look.plan.steps[:1] != (step,)
            return has_another_way or not (look.case.run.is_active or self._is_outdated(look))

        self._unpause_if_safe()
        patience = BETWEEN_STEPS if self._last_sent else timedelta(0)
        if (yield from self._until(is_over, patience, at_least_to=self._deadline)):
            return
        if self._last_sent:
            raise StepError("the run has not ended within --wait")
        detail = "The run is still at work, and nothing was sent. Recover it when it has ended."
        raise _EndedError(Ending(Result.RUNNING, detail))

    def _await_rows(self, keys: set[Key]) -> Waiting:
        def is_over(look: Look) -> bool:
            has_ended = not look.case.run.is_active and not self._is_outdated(look)
            return has_rows(look, keys) or has_ended

        yield from self._until(is_over, at_least_to=self._deadline)
        if not has_rows(self._look(), keys):
            raise StepError("Airflow has not created the missing rows")

    def _await_the_schedulers(self) -> Waiting:
        before = scheduler_beats(self._look())

        def have_moved_on(look: Look) -> bool:
            return all(before.get(job) != at for job, at in scheduler_beats(look).items())

        if not (yield from self._until(have_moved_on)):
            raise StepError("a scheduler has not finished its loop")

    def _await_the_effect(self, step: Write, before: Look) -> Waiting:
        """It has taken place already, so only a replica keeps us waiting."""
        if not (yield from self._until(lambda now: shows_effect(step, before, now), REPLICA_LAG)):
            raise StepError("the database does not show the effect of the last step")

    def _until(
        self,
        condition: Callable[[Look], bool],
        patience: timedelta = BETWEEN_STEPS,
        at_least_to: float = 0.0,
    ) -> Generator[None, None, bool]:
        deadline = max(at_least_to, time.monotonic() + patience.total_seconds())
        while not condition(self._look()):
            if time.monotonic() >= deadline:
                return False
            yield from self._idle()
        return True

    def _idle(self) -> Waiting:
        if self._damaged.note.has_paused:
            time.sleep(PAUSE_SECONDS)
        else:
            yield

    def _look(self) -> Look:
        if (case := self._context.read_case(self._damaged.run)) is None:
            raise _EndedError(Ending(Result.NOTHING_TO_DO, "The run has been deleted."))
        return self._damaged.look_at(case, self.found.plan.announced)

    def _is_outdated(self, look: Look) -> bool:
        """Whether it still shows the end that the run had before our steps."""
        before, run = self._restarted_from, look.case.run
        return bool(before and not run.is_active and run.end_date == before.run.end_date)


def _refusal(reason: str) -> _EndedError:
    return _EndedError(Ending(Result.REFUSED, reason))


def _as_sentence(text: str) -> str:
    return sentence(text) + ("" if text.endswith((".", "?")) else ".")


def recover_all(
    recoveries: Sequence[RunRecovery], most_at_once: int, on_end: Callable[[RunRecovery], None]
) -> str | None:
    """Every one has an ending afterwards. Returns why the work stopped early, if it did."""
    try:
        _take_turns(list(recoveries), most_at_once, on_end)
    except KeyboardInterrupt:
        reason = "interrupted"
    except WatchdogError as error:
        reason = str(error)
    except Exception as error:
        reason = describe_bug(error)
    else:
        return None
    for recovery in recoveries:
        if recovery.ending is None:
            recovery.stop("the command stopped early")
    return reason


def _take_turns(
    queue: list[RunRecovery], most_at_once: int, on_end: Callable[[RunRecovery], None]
) -> None:
    under_way: dict[RunRecovery, Waiting] = {}
    pause = SHORTEST_PAUSE_SECONDS
    while queue or under_way:
        while len(under_way) < most_at_once and (recovery := _next_in(queue, under_way)):
            under_way[recovery] = recovery.run()
            queue.remove(recovery)
            pause = SHORTEST_PAUSE_SECONDS
        at_first = len(under_way)
        for recovery, steps in list(under_way.items()):
            next(steps, None)
            if recovery.ending:
                del under_way[recovery]
                on_end(recovery)
        if len(under_way) == at_first:
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def _next_in(queue: Iterable[RunRecovery], under_way: Iterable[RunRecovery]) -> RunRecovery | None:
    busy = {each.found.plan.run.dag_id for each in under_way}
    return next((each for each in queue if each.found.plan.run.dag_id not in busy), None)
