"""What a plan is asked to mend, what a person must decide, and the steps that it is made of."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, StrEnum
from fnmatch import fnmatchcase
from typing import ClassVar, Literal, NamedTuple

from ti_watchdog.errors import WatchdogError
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.metadb.schema import Release
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.model import Key, TaskName
from ti_watchdog.words import listed

MOST_NAMED_IN_A_STEP = 8
WHY_A_SIBLING = "Clearing one index makes the scheduler create those that are missing."


class Decision(StrEnum):
    RERUN = "rerun"
    DONE = "done"


class Choice(NamedTuple):
    """About one row."""

    key: Key
    operator: str
    started_at: datetime | None
    reason: str
    """Why it is asked, as a sentence about "it"."""
    decision: Decision | None
    options: tuple[Decision, ...] = tuple(Decision)
    """What this release can do with the row."""
    must_be_named: bool = False
    """It has nothing to do with the loss, so `*` does not stand for it."""


@dataclass(frozen=True, slots=True)
class Decisions:
    rerun: Sequence[str] = ()
    """Globs of the form `[DAG/]TASK`."""
    done: Sequence[str] = ()
    answers: Mapping[TaskName, Decision] = field(default_factory=dict)
    """Given at a prompt, or to a command that was interrupted. A glob comes first."""

    def of(self, dag_id: str, task_id: str, must_be_named: bool = False) -> Decision | None:
        matching = {
            decision: [glob for glob in globs if matches(glob, dag_id, task_id)]
            for decision, globs in ((Decision.RERUN, self.rerun), (Decision.DONE, self.done))
        }
        if all(matching.values()):
            raise WatchdogError(f"both --rerun and --done match {dag_id}/{task_id}")
        for decision, globs in matching.items():
            if any(not must_be_named or glob.rpartition("/")[2].strip("*") for glob in globs):
                return decision
        return self.answers.get((dag_id, task_id))

    def with_answers(self, answers: Mapping[TaskName, Decision]) -> "Decisions":
        return replace(self, answers={**self.answers, **answers})


def common_options(choices: Collection[Choice]) -> list[Decision]:
    """One answer holds for all the rows of a task."""
    return [each for each in Decision if all(each in choice.options for choice in choices)]


def matches(glob: str, dag_id: str, task_id: str) -> bool:
    dag_glob, _, task_glob = glob.rpartition("/")
    return fnmatchcase(dag_id, dag_glob or "*") and fnmatchcase(task_id, task_glob)


@dataclass(frozen=True, slots=True)
class ToMend:
    case: Case
    lost: Set[Key]
    """Missing rows whose work is to be done."""
    records: Set[Key] = frozenset()
    """Missing rows whose work was done."""
    back: Set[Key] = frozenset()
    """Rows that were lost, and exist again."""
    to_redo: Set[Key] = frozenset()
    """Rows that exist but will not come right by themselves, since a lost row came back."""
    blocked: Set[str] = frozenset()
    """Tasks that wait for a task with no row."""
    is_stranded: bool = False
    decisions: Decisions = field(default_factory=Decisions)
    announced: Set[Key] = frozenset()
    """What an earlier plan has shown. Where several rows would serve, this one keeps to that."""
    is_under_way: bool = False
    """Some steps of an earlier plan have been taken, and perhaps not all."""
    owed: Mapping[Key, str] = field(default_factory=dict)
    """Waiting rows that such a plan has yet to mark, and the state that each is to get."""
    put_back: Mapping[Key, str] = field(default_factory=dict)
    """Those of them that were not lost."""
    has_paused: bool = False
    """That plan has paused the DAG."""


def as_meant(case: Case, put_back: Mapping[Key, str]) -> Case:
    """What follows a row that is about to be put back is judged as if that had been done."""
    rows = {key: case.rows[key]._replace(state=state) for key, state in put_back.items()}
    return replace(case, rows=case.rows | rows) if rows else case


def left_alone(case: Case, decisions: Decisions) -> set[str]:
    """The tasks whose work a person has declared done."""
    if not (case.structure.current and (decisions.done or decisions.answers)):
        return set()
    dag_id, tasks = case.run.ref.dag_id, case.structure.current.tasks
    return {name for name in tasks if decisions.of(dag_id, name) is Decision.DONE}


def named(keys: Collection[Key | str]) -> str:
    return listed([str(key) for key in sorted(keys)[:MOST_NAMED_IN_A_STEP]], len(keys))


def named_with(keys: Collection[Key | str], verb_for_one: str, verb_for_more: str) -> str:
    return f"{named(keys)} {verb_for_one if len(keys) == 1 else verb_for_more}"


@dataclass(frozen=True, slots=True)
class AwaitEnd:
    action: ClassVar = "await_end"
    text: ClassVar = "Wait for the run to end."


@dataclass(frozen=True, slots=True)
class AwaitRows:
    action: ClassVar = "await_rows"
    keys: tuple[Key, ...]

    @property
    def text(self) -> str:
        return f"Wait until the scheduler has created {named(self.keys)}."


@dataclass(frozen=True, slots=True)
class AwaitScheduler:
    action: ClassVar = "await_scheduler"
    text: ClassVar = "Wait until the scheduler has finished the loop that it was in."


@dataclass(frozen=True, slots=True)
class Pause:
    action: ClassVar = "pause"
    text: ClassVar = "Pause the DAG, so that nothing starts before the run is in order."


@dataclass(frozen=True, slots=True)
class Unpause:
    action: ClassVar = "unpause"
    text: ClassVar = "Unpause the DAG."


@dataclass(frozen=True, slots=True)
class StepAside:
    action: ClassVar = "requeue_other_run"
    run: RunRef

    @property
    def text(self) -> str:
        return (
            f"Put the run {self.run.run_id} back in the queue, with its tasks as they are. "
            "It waits for this run, and holds the last max_active_runs slot."
        )


@dataclass(frozen=True, slots=True)
class ForgetState:
    action: ClassVar = "forget_state"
    key: Key
    """With no index it stands for every row of its task."""

    @property
    def text(self) -> str:
        return f"Delete the stored state of {self.key}, or it would skip its work as done."


@dataclass(frozen=True, slots=True)
class MarkRun:
    action: ClassVar = "mark_run"
    state: Literal["failed", "success", "queued"]

    @property
    def text(self) -> str:
        return {
            "failed": "The run cannot end, so mark it failed. That skips its waiting tasks.",
            "success": "Mark the run successful. That creates its rows, as if they had run.",
            "queued": "Queue the run again.",
        }[self.state]


@dataclass(frozen=True, slots=True)
class CreateRows:
    """Airflow 2 creates a run's missing rows whenever it is asked to mark one of its tasks."""

    action: ClassVar = "create_rows"
    through: Key

    @property
    def text(self) -> str:
        return (
            f"Ask for a dry run of marking {self.through}. "
            "That leaves it as it is, but makes Airflow create the missing rows."
        )


class Why(Enum):
    """What a mark is for."""

    TO_CLEAR_AN_INDEX = ", as Airflow 2 cannot clear one index otherwise."
    TO_CREATE_ROWS = " once more. That creates the missing rows."
    TO_END_THE_RUN = " for now, so that the run can end."
    TO_PUT_IT_BACK = " again, so that it does not run."
    IT_IS_DONE = " without running it."


@dataclass(frozen=True, slots=True)
class MarkRow:
    action: ClassVar = "mark_row"
    key: Key
    state: str
    why: Why

    @property
    def text(self) -> str:
        state = "successful" if self.state == "success" else self.state
        return f"Mark {self.key} {state}{self.why.value}"

    @property
    def is_owed(self) -> bool:
        """Without it, a row that must not run would."""
        return self.why in (Why.TO_PUT_IT_BACK, Why.IT_IS_DONE)


@dataclass(frozen=True, slots=True)
class Clear:
    action: ClassVar = "clear"
    targets: tuple[Key, ...]
    """A key with no index stands for every row of its task."""
    only_failed: bool = False
    """Airflow 2 takes no index. It is asked for the failed rows of the targets' tasks instead."""
    requeues: bool = True
    """Without this a finished run stays finished, so that nothing starts half cleared."""
    on_latest_version: bool = False
    nothing_runs: bool = False
    """The run has ended. If a task is running all the same, someone else was quicker."""
    creates_indexes: bool = False

    @property
    def text(self) -> str:
        latest = " on the DAG's latest version, which creates the missing rows"
        return (
            f"Clear {named(self.targets)}"
            + (latest if self.on_latest_version else "")
            + ("." if self.requeues else ", but leave the run as it is for now.")
            + (f" {WHY_A_SIBLING}" if self.creates_indexes else "")
        )


Write = Pause | Unpause | StepAside | ForgetState | MarkRun | CreateRows | MarkRow | Clear
Step = AwaitEnd | AwaitRows | AwaitScheduler | Write


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """In the lists of keys, one with no index stands for every row of its task."""

    run: RunRef
    release: Release
    lost: tuple[Key, ...] = ()
    steps: tuple[Step, ...] = ()
    """With none, and no refusal, Airflow does by itself whatever is left."""
    reruns: tuple[Key, ...] = ()
    """What has begun, or may begin before the steps are taken, and will start again."""
    first_runs: tuple[Key, ...] = ()
    """What else the steps start: rows that never ran, and tasks of a newer version."""
    choices: tuple[Choice, ...] = ()
    """The steps take each that is still open in the way that it names first."""
    changes_code: bool = False
    cautions: tuple[str, ...] = ()
    refused: str | None = None
    """Why the run needs a person."""

    @property
    def is_airflow_2(self) -> bool:
        return self.release.first < (3, 0, 0)

    @property
    def needs_choice(self) -> list[Choice]:
        return [each for each in self.choices if each.decision is None]

    @property
    def owed_marks(self) -> list[MarkRow]:
        return [step for step in self.steps if isinstance(step, MarkRow) and step.is_owed]

    @property
    def announced(self) -> frozenset[Key]:
        return frozenset((*self.lost, *self.reruns, *self.first_runs))


def restarts(steps: Iterable[Step]) -> bool:
    return any(
        step == MarkRun("queued") or (isinstance(step, Clear) and step.requeues) for step in steps
    )


def is_covered(key: Key, by: Collection[Key]) -> bool:
    return key in by or Key(key.task_id) in by


class CannotPlanError(Exception):
    """No safe steps exist. The message says what a person can do."""
