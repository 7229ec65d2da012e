"""A plan and its steps. `recover` carries them out, and an incident shows them as curl lines."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

from ti_watchdog.metadb.release import Release
from ti_watchdog.vanished.model import Key, RunRef
from ti_watchdog.words import listed

MOST_NAMED_IN_A_STEP = 8
WHY_A_SIBLING = "Clearing one index makes the scheduler create those that are missing."


def named(keys: Collection[Key | str]) -> str:
    return listed([str(key) for key in sorted(keys)[:MOST_NAMED_IN_A_STEP]], len(keys))


@dataclass(frozen=True, slots=True)
class ChangeDag:
    """The one step that only a person can take."""

    action: ClassVar = "change_dag"
    text: ClassVar = (
        "Publish a changed DAG, and wait until Airflow shows its new version. "
        "A new description is change enough."
    )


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


@dataclass(frozen=True, slots=True)
class MarkRow:
    action: ClassVar = "mark_row"
    key: Key
    state: Literal["failed", "success"]

    @property
    def text(self) -> str:
        if self.state == "failed":
            return f"Mark {self.key} failed, as Airflow 2 cannot clear one index otherwise."
        return f"Mark {self.key} successful once more. That creates the missing rows."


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


Write = MarkRun | CreateRows | MarkRow | Clear
Step = ChangeDag | AwaitEnd | AwaitRows | Write


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """In the lists of keys, one with no index stands for every row of its task."""

    run: RunRef
    release: Release
    lost: tuple[Key, ...] = ()
    steps: tuple[Step, ...] = ()
    """With none, and no refusal, Airflow does by itself whatever is left."""
    reruns: tuple[Key, ...] = ()
    """What has run, or may run before the steps are taken, and will run again."""
    first_runs: tuple[Key, ...] = ()
    """What else the steps start: rows that never ran, and tasks of a newer version."""
    changes_code: bool = False
    cautions: tuple[str, ...] = ()
    refused: str | None = None
    """Why the run needs a person."""

    @property
    def is_airflow_2(self) -> bool:
        return self.release.first < (3, 0, 0)

    @property
    def announced(self) -> frozenset[Key]:
        return frozenset((*self.lost, *self.reruns, *self.first_runs))


def is_covered(key: Key, by: Collection[Key]) -> bool:
    return key in by or Key(key.task_id) in by


class CannotPlanError(Exception):
    """No safe steps exist. The message says what a person can do."""
