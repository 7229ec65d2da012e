"""Drops old resolved incidents."""

from ti_watchdog.config.outputs import RetentionSettings
from ti_watchdog.store.store import Store


def apply_retention(store: Store, settings: RetentionSettings) -> None:
    return
