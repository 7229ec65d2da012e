"""`ti-watchdog deadlocks`"""

import sys
from pathlib import Path

import click

from ti_watchdog.cli.options import PathType
from ti_watchdog.cli.output import tell
from ti_watchdog.deadlocks.pasted import GARBLED, MAX_INPUT_BYTES, decode, explain_text, why_none
from ti_watchdog.render.formats import write_json, write_text


@click.command("deadlocks")
@click.argument(
    "file", type=PathType(exists=True, dir_okay=False, allow_dash=True), metavar="FILE|-"
)
@click.option(
    "--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True
)
def command(file: Path, form: str) -> None:
    """Explain the deadlocks in a saved or pasted text, with secrets masked.

    The text is the output of SHOW ENGINE INNODB STATUS, a part of the log of MySQL, MariaDB or
    PostgreSQL, or a traceback. It may be exported as JSON or CSV, or compressed with gzip, and may
    be 32 MiB long. No database is needed.
    """
    with click.open_file(str(file), "rb") as saved:
        text = decode(saved.read(MAX_INPUT_BYTES + 1), tell)
    warnings: list[str] = []
    incidents = explain_text(text, warnings.append)
    for warning in dict.fromkeys(warnings):
        tell(warning)
    if not incidents and not any(GARBLED in each for each in warnings):
        tell(f"no deadlock report in this text. {why_none(text)}")
    (write_json if form == "json" else write_text)(incidents, sys.stdout)
