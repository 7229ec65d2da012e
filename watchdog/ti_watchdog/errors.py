"""What can go wrong, split by what the caller should do about it.

Every message is one line, names the cause and is safe to show: no password, no row data.
"""

import traceback
from pathlib import Path


class WatchdogError(Exception):
    """The job could not be done. Commands print the message and exit with code 2."""


class ConfigError(WatchdogError):
    """The settings are invalid. The only error that ends the daemon."""


class StateError(WatchdogError):
    """The state directory cannot be used for now."""


class DamagedStateError(StateError):
    """The state file is not a sound SQLite database."""


class UnsupportedError(WatchdogError):
    """This kind of database cannot answer the question, so trying again is no use."""


class DatabaseError(WatchdogError):
    """A read of the metadata database failed. Its result is unknown, not empty."""

    def __init__(self, message: str, code: int | str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """MySQL's error number or PostgreSQL's SQLSTATE, if the server gave one."""


class UnreachableError(DatabaseError):
    """No connection could be made, or it broke."""


class UnpermittedError(DatabaseError):
    """The account lacks a grant."""


class OverLimitError(DatabaseError):
    """The read was stopped at a limit, and a smaller one may succeed."""


class ReadTimeoutError(OverLimitError):
    """That limit was the time."""


class UnreadRunError(OverLimitError):
    """That limit was one of our own, and the message says why a run is not judged."""


class InterruptedReadError(DatabaseError):
    """The rest of a long read would have come from another connection, so it must start again."""


class LockedError(DatabaseError):
    """A table is locked, as in a migration. Asking again at once would only add to the queue."""


class NotAirflowError(DatabaseError):
    """The database lacks Airflow's tables or columns."""


class EmptyDatabaseError(DatabaseError):
    """An empty database stands where the one that was watched did."""


def describe_bug(error: Exception) -> str:
    """Say where it happened. The message is left out, because it may quote a row."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[::-1])
    return f"internal error: {type(error).__name__} at {places}"
