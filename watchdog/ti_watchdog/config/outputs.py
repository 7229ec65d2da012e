"""Settings of what the daemon serves, writes and sends."""

from ti_watchdog.config.base import Address, ListenAddress, Section


class HttpSettings(Section):
    listen: ListenAddress = Address("127.0.0.1", 9742)
    """Where to serve metrics, probes, pages and the API (--listen)."""


class ExportSettings(Section):
    """Where incidents go besides stdout."""


class RetentionSettings(Section):
    """How long resolved incidents are kept."""
