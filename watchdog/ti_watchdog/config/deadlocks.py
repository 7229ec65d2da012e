"""Settings of the deadlock check."""

from ti_watchdog.config.base import Section


class DeadlockSettings(Section):
    enabled: bool = True
