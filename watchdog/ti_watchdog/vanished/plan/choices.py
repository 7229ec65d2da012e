"""What only a person can decide: whether a task that has begun may start again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import NamedTuple

from ti_watchdog.errors import WatchdogError
from ti_watchdog.vanished.model import Key, TaskName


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
