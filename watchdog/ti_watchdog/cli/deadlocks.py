"""`ti-watchdog deadlocks`"""

import sys
from typing import BinaryIO

import click

from ti_watchdog.deadlocks.offline import explain_text
from ti_watchdog.deadlocks.sources.saved_text import MAX_INPUT_BYTES, decode
from ti_watchdog.render.formats import write_json
from ti_watchdog.render.plain import write_text

NOTHING_FOUND = (
    "ti-watchdog: no deadlock report in this text. Expected the output of SHOW ENGINE INNODB "
    "STATUS, or an error log written with innodb_print_all_deadlocks = ON."
)


@click.command("deadlocks")
@click.argument("file", type=click.File("rb"), metavar="FILE|-")
@click.option(
    "--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True
)
def command(file: BinaryIO, form: str) -> None:
    """Explain the deadlocks in a saved or pasted text, with secrets masked.

    The text is the output of SHOW ENGINE INNODB STATUS or a part of the server's error log, of
    at most 32 MiB. No database is needed.
    """
    incidents = explain_text(decode(file.read(MAX_INPUT_BYTES + 1)))
    if not incidents:
        click.echo(NOTHING_FOUND, err=True)
    (write_json if form == "json" else write_text)(incidents, sys.stdout)
