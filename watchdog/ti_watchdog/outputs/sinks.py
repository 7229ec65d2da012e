"""The sinks that the settings ask for besides stdout."""

from ti_watchdog.config.settings import Settings
from ti_watchdog.outputs.delivery import Sink


def export_sinks(settings: Settings) -> list[Sink]:
    return []
