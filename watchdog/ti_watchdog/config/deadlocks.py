"""Settings of the deadlock check."""

from datetime import timedelta

from ti_watchdog.config.base import Duration, FilePath, Section


class DeadlockSettings(Section):
    enabled: bool = True
    error_log: FilePath | None = None
    """The server's log file, if it can be mounted: the only source that explains every deadlock.
    For PostgreSQL it may also be the log's directory, or a pattern. Rotation is followed."""
    storm_interval: Duration = timedelta(milliseconds=50)
    """Without error_log, the shortest pause between two looks for deadlocks within one poll: on
    MySQL during a storm, and on PostgreSQL always. 0s switches these looks off."""
    long_lock_wait: Duration = timedelta(seconds=2)
    """A lock wait of this age is logged, with the statement that blocks it."""
