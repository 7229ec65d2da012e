"""Shows how far an audit has come."""

import sys
import time
from collections.abc import Iterable, Iterator

import click

from ti_watchdog.incident import Incident

LOGGED_PROGRESS_SECONDS = 5


class AuditProgress:
    """One line on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._shown_at = time.monotonic()

    def show(self, done: int, total: int) -> None:
        text = f"Audited {done:,} of {total:,} runs" if total else "Listing runs"
        if self._is_terminal:
            click.echo(f"\r\x1b[K{text}", nl=False, err=True)
        elif time.monotonic() - self._shown_at > LOGGED_PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            click.echo(text, err=True)

    def around(self, incidents: Iterable[Incident]) -> Iterator[Incident]:
        """Clear the line before anything else is written."""
        try:
            for incident in incidents:
                self.clear()
                yield incident
        finally:
            self.clear()

    def clear(self) -> None:
        if self._is_terminal:
            click.echo("\r\x1b[K", nl=False, err=True)
