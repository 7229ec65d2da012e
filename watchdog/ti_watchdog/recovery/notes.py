"""Which rows `recover` has begun to bring back, so that it can finish after it was killed.

Once a row is back, the database no longer shows that it was ever lost, nor that a waiting row must
not run, nor who paused the DAG. A note holds no steps.
"""

import contextlib
import errno
import fcntl
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from ti_watchdog.errors import StateError
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.steps import Decision

FOLDER = "recover"


class UnderWay(NamedTuple):
    """What holds from a plan's first step to its last."""

    decisions: Mapping[str, Decision]
    """By task."""
    marks: Mapping[Key, str]
    """The rows that must not run, and the state that each is to get."""
    has_paused: bool = False
    start_at_unpause: str | None = None
    """Once the request to unpause may have been sent: the run's start date then, if it had one."""
    has_ended_run: bool = False
    """Until the run is cleared, it lets later runs pass that depend on it."""


class Note(NamedTuple):
    run: RunRef
    keys: frozenset[Key]
    is_marked_successful: bool = False
    """The run was marked successful to get its rows back, and they are not cleared yet."""
    under_way: UnderWay | None = None

    @property
    def has_paused(self) -> bool:
        return bool(self.under_way and self.under_way.has_paused)


class Notes:
    """One file for each run, so that two commands at once do not overwrite each other."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER
        self._locks: IO[bytes] | None = None

    def __iter__(self) -> Iterator[Note]:
        return filter(None, map(_read, sorted(self._folder.glob("*.json"))))

    def of(self, run: RunRef) -> Note | None:
        return _read(self._path(run))

    def claim(self, run: RunRef) -> bool:
        """False while another command has its DAG. The claim ends with `release` or the process."""
        with self._writing():
            self._locks = self._locks or (self._folder / "lock").open("ab")
            try:
                fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _lock_of(run))
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                return False
        return True

    def release(self, run: RunRef) -> None:
        if self._locks:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _lock_of(run))

    def close(self) -> None:
        if self._locks:
            self._locks.close()
            self._locks = None

    def save(self, note: Note) -> None:
        path = self._path(note.run)
        draft = path.with_suffix(f".{os.getpid()}.draft")
        saved: dict[str, Any] = note._asdict() | {"keys": sorted(note.keys)}
        if under_way := note.under_way:
            saved["under_way"] = under_way._asdict() | {"marks": list(under_way.marks.items())}
        with self._writing():
            with draft.open("w") as file:
                json.dump(saved, file)
                file.flush()
                os.fsync(file)  # The step that follows must not outlive its note.
            draft.replace(path)

    def discard(self, run: RunRef) -> None:
        self._path(run).unlink(missing_ok=True)

    def _path(self, run: RunRef) -> Path:
        return self._folder / f"{run.group.partition(':')[2]}.json"

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._folder.mkdir(mode=0o750, parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise StateError(
                f"cannot keep notes in {self._folder}: {error.strerror}. "
                "Give a --state-dir that can be written"
            ) from None


def _read(path: Path) -> Note | None:
    try:
        saved = json.loads(path.read_bytes())
        if under_way := saved.get("under_way"):
            decisions = {task: Decision(each) for task, each in under_way["decisions"].items()}
            marks = {Key(*key): state for key, state in under_way["marks"]}
            under_way = UnderWay(**under_way | {"decisions": decisions, "marks": marks})
        keys = frozenset(Key(*key) for key in saved["keys"])
        return Note(RunRef(*saved["run"]), keys, saved["is_marked_successful"], under_way)
    except FileNotFoundError:
        return None  # Another command may just have finished that run.
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        raise StateError(f"cannot read the note {path}: mend or delete it") from None


def _lock_of(run: RunRef) -> int:
    """One for each DAG, as a pause is the whole DAG's."""
    return zlib.crc32(run.dag_id.encode())
