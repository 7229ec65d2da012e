"""Settings of the deadlock check."""

from datetime import timedelta

from ti_watchdog.config.base import Duration, FilePath, Section


class DeadlockSettings(Section):
    enabled: bool = True
    error_log: FilePath | None = None
    """The server's error log file, if it can be mounted. With innodb_print_all_deadlocks = ON it
    is the only source that explains every deadlock. Rotation is followed."""
    storm_interval: Duration = timedelta(milliseconds=50)
    """Without error_log, how often to read the server's deadlock counter while deadlocks come
    faster than polls. 0s switches this off."""
    long_lock_wait: Duration = timedelta(seconds=2)
    """A lock wait of this age is logged, with the statement that blocks it."""
