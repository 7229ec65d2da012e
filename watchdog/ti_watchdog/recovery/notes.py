"""Which rows `recover` has begun to bring back, so that it can finish after it was killed.

Once a row is back, the database no longer shows that it was ever lost. A note holds no steps.
"""

import contextlib
import errno
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ti_watchdog.errors import StateError
from ti_watchdog.vanished.model import Key, RunRef

FOLDER = "recover"


class Note(NamedTuple):
    run: RunRef
    keys: frozenset[Key]
    is_marked_successful: bool = False
    """The run was marked successful to get its rows back, and they are not cleared yet."""


class Notes:
    """One file for each run, so that two commands at once do not overwrite each other."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / FOLDER
        self._locks: IO[bytes] | None = None

    def __iter__(self) -> Iterator[Note]:
        for path in sorted(self._folder.glob("*.json")):
            try:
                saved = json.loads(path.read_bytes())
                keys = frozenset(Key(*key) for key in saved["keys"])
                yield Note(RunRef(*saved["run"]), keys, saved["is_marked_successful"])
            except FileNotFoundError:
                continue  # Another command has just finished that run.
            except (OSError, ValueError, TypeError, LookupError):
                raise StateError(f"cannot read the note {path}: mend or delete it") from None

    def claim(self, run: RunRef) -> bool:
        """False while another command has the run. The claim ends with `release` or the process."""
        with self._writing():
            self._locks = self._locks or (self._folder / "lock").open("ab")
            try:
                fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, run.id)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                return False
        return True

    def release(self, run: RunRef) -> None:
        if self._locks:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, run.id)

    def close(self) -> None:
        if self._locks:
            self._locks.close()
            self._locks = None

    def save(self, note: Note) -> None:
        path = self._path(note.run)
        draft = path.with_suffix(f".{os.getpid()}.draft")
        with self._writing():
            draft.write_text(json.dumps(note._asdict() | {"keys": sorted(note.keys)}))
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
