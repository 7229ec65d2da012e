"""Takes one run from its plan to its end.

Each method that waits is a generator, which yields whenever there is nothing to do for a while.
One thread can thus mend several runs, and an interrupt finds every one at a known step.
"""

import shlex
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from datetime import timedelta

from ti_watchdog.recovery.api import ROLLED_BACK, AirflowApi, RequestRefusedError
from ti_watchdog.recovery.consent import beyond_what_was_shown, was_overtaken
from ti_watchdog.recovery.damaged_run import Look
from ti_watchdog.recovery.notes import Note, Notes
from ti_watchdog.recovery.progress import (
    cools_down_at,
    ending_of,
    has_failed_since,
    has_rows,
    shows_effect,
)
from ti_watchdog.recovery.result import Ending, Result
from ti_watchdog.recovery.sender import Sender, StepError
from ti_watchdog.recovery.survey import Found
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key, RunRef
from ti_watchdog.vanished.plan.steps import (
    AwaitEnd,
    AwaitRows,
    ChangeDag,
    Clear,
    MarkRow,
    MarkRun,
    Step,
    Write,
)
from ti_watchdog.words import sentence

# A wait between two steps is not cut short by --wait, as that would leave the run half mended.
BETWEEN_STEPS = timedelta(minutes=2)
REPLICA_LAG = timedelta(seconds=10)
MOST_PLANS = 20
MOST_ROLLBACKS = 2

Waiting = Generator[None, None, None]


@dataclass(frozen=True, slots=True)
class Means:
    api: AirflowApi
    read_case: Callable[[RunRef], Case | None]
    notes: Notes
    wait: timedelta
    on_step: Callable[[RunRef, str], None]


class _EndedError(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Mending:
    def __init__(self, found: Found, means: Means) -> None:
        self.found = found
        self.ending: Ending | None = None
        self._damaged, self._means = found.damaged, means
        self._deadline = 0.0
        self._last_sent: Write | None = None
        self._restarted_from: Case | None = None
        self._is_only_watching = self._has_cooled_down = False
        self._rollbacks = 0

    def run(self) -> Waiting:
        self._deadline = time.monotonic() + self._means.wait.total_seconds()
        try:
            self._require_something_to_do()
            look = yield from self._act_and_watch()
            # A run that ends while a clear is under way keeps the cleared rows waiting.
            if self.found.plan.steps and look.plan.steps == (MarkRun("queued"),) and not look.lost:
                look = yield from self._act_and_watch()
            is_unseen = self._is_outdated(look)
            self.ending = Ending(Result.RUNNING) if is_unseen else ending_of(look, self.found, True)
        except _EndedError as ended:
            self.ending = ended.ending
        except StepError as error:
            self.stop(str(error))
        except RequestRefusedError as error:
            self.stop(str(error), is_api_error=True)
        self._means.notes.release(self._damaged.run)
        if self.ending and not self.ending.leaves_work:
            self._means.notes.discard(self._damaged.run)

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
        self.ending = Ending(result, f"{_as_sentence(reason)} {more}", is_api_error)

    def _require_something_to_do(self) -> None:
        found = self.found
        if found.plan.refused:
            raise _EndedError(Ending(Result.REFUSED, found.plan.refused))
        if found.is_settled:
            raise _EndedError(Ending(Result.RECOVERED if found.is_noted else Result.NOTHING_TO_DO))

    def _act_and_watch(self) -> Generator[None, None, Look]:
        # With no steps shown nobody has said yes to any, whatever the run needs by now.
        if self.found.plan.steps:
            self._is_only_watching = False
            while not self._means.notes.claim(self._damaged.run):
                yield
            yield from self._take_the_steps()
            self._means.notes.release(self._damaged.run)
        self._is_only_watching = True

        def is_decided(look: Look) -> bool:
            return not self._is_outdated(look) and ending_of(look, self.found, False) is not None

        yield from self._until(is_decided, timedelta(0), at_least_to=self._deadline)
        return self._look()

    def _take_the_steps(self) -> Waiting:
        for _ in range(MOST_PLANS):
            look = self._look()
            if has_failed_since(look, self.found.seen_at):
                return  # Trying failed work once more takes a new plan, and a new yes.
            if look.plan.refused:
                raise StepError(look.plan.refused) if self._last_sent else self._refusal(look)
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
                yield
        raise StepError("the run keeps changing")

    def _follow(self, look: Look) -> Generator[None, None, bool]:
        """False if the plan has to be made again from a new look."""
        steps, sender = look.plan.steps, Sender(self._means.api, look.plan)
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
        marked: set[Key] = set()
        for place, step in enumerate(steps):
            match step:
                case AwaitEnd():
                    yield from self._await_the_end(step)
                    self._has_cooled_down = False
                    return False
                case AwaitRows(keys):
                    self._means.on_step(look.plan.run, step.text)
                    yield from self._await_rows(set(keys))
                case ChangeDag():
                    raise self._refusal(look)
                case _:
                    if place:
                        sender.rehearse([step])
                    now = self._look()
                    if was_overtaken(step, look, now, marked, is_first=not place):
                        yield
                        return False
                    self._send(sender, now, step, next(iter(steps[place + 1 :]), None))
                    marked |= {step.key} if isinstance(step, MarkRow) else set()
                    yield from self._await_the_effect(step, look)
        return True

    def _send(self, sender: Sender, look: Look, step: Write, next_step: Step | None) -> None:
        if step == MarkRun("success"):
            self._damaged = replace(self._damaged, is_marked_successful=True)
        self._save_note(look)
        self._means.on_step(look.plan.run, step.text)
        # Set first: a request that gets no answer may still take effect.
        before, self._last_sent = self._last_sent, step
        try:
            sender.send(step)
        except RequestRefusedError:
            self._last_sent = before
            raise
        if step == MarkRun("queued") or (isinstance(step, Clear) and step.requeues):
            self._restarted_from = look.case
        sender.read_back(step, look.case.run, next_step)
        if self._damaged.is_marked_successful and next_step is None:
            self._damaged = replace(self._damaged, is_marked_successful=False)
            self._save_note(look)

    def _save_note(self, look: Look) -> None:
        keys = frozenset({*look.lost, *look.back})
        self._means.notes.save(Note(look.plan.run, keys, self._damaged.is_marked_successful))

    def _await_agreement(self, sender: Sender) -> Waiting:
        if not (yield from self._until(lambda look: sender.sees(look.case.run), REPLICA_LAG)):
            raise StepError(
                "the API and the database disagree about the run. "
                "Do they belong to one Airflow, and is the database up to date?"
            )

    def _await_the_end(self, step: AwaitEnd) -> Waiting:
        self._means.on_step(self._damaged.run, step.text)

        def has_ended(look: Look) -> bool:
            return not look.case.run.is_active and not self._is_outdated(look)

        patience = BETWEEN_STEPS if self._last_sent else timedelta(0)
        if (yield from self._until(has_ended, patience, at_least_to=self._deadline)):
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
            yield
        return True

    def _look(self) -> Look:
        if (case := self._means.read_case(self._damaged.run)) is None:
            raise _EndedError(Ending(Result.NOTHING_TO_DO, "The run has been deleted."))
        return self._damaged.look_at(case, self.found.plan.announced)

    def _is_outdated(self, look: Look) -> bool:
        """Whether it still shows the end that the run had before our steps."""
        before, run = self._restarted_from, look.case.run
        return bool(before and not run.is_active and run.end_date == before.run.end_date)

    def _refusal(self, look: Look) -> _EndedError:
        return _EndedError(Ending(Result.REFUSED, look.plan.refused))


def _as_sentence(text: str) -> str:
    return sentence(text) + ("" if text.endswith((".", "?")) else ".")
