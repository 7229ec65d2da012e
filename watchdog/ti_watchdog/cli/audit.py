"""`ti-watchdog audit`"""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import TextIO

import click

from ti_watchdog.cli import EXIT_FINDINGS
from ti_watchdog.cli.options import config_option, db_url_option
from ti_watchdog.cli.output import opened
from ti_watchdog.config.load import load_settings
from ti_watchdog.errors import WatchdogError
from ti_watchdog.incident import Confidence, Incident
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.render.formats import write_csv, write_json
from ti_watchdog.render.html_report import write_html
from ti_watchdog.render.terminal import aligned, printable
from ti_watchdog.render.wording import counted
from ti_watchdog.timestamps import parse_moment
from ti_watchdog.vanished.audit.report import AuditReport
from ti_watchdog.vanished.audit.scan import TOO_LARGE

FORMATS = ("table", "json", "csv", "html")
UNJUDGED_NAMED = 10
LOGGED_PROGRESS_SECONDS = 5


@click.command("audit")
@config_option
@db_url_option
@click.option(
    "--since",
    default="7d",
    show_default=True,
    metavar="48h|DATE|all",
    help="Active runs, and those that ended after this. A date without a zone is UTC.",
)
@click.option("--dag", "dag_glob", default="*", metavar="GLOB", help="Only DAG ids that match.")
@click.option(
    "--format",
    "form",
    type=click.Choice(FORMATS),
    help="[default: by the output's suffix, else table]",
)
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE")
@click.option("--all-unjudged", is_flag=True, help="Name every run that could not be judged.")
def command(
    config_file: Path | None,
    db_url: str | None,
    since: str,
    dag_glob: str,
    form: str | None,
    output: Path | None,
    all_unjudged: bool,
) -> None:
    """Find lost rows in past and present runs, and the triggers that are orphaned now.

    Exits with 1 if something is confirmed. What is only suspected does not set the exit code.
    """
    settings = load_settings(config_file, {"database.url": db_url})
    suffix = output.suffix.lower().removeprefix(".") if output else ""
    form = form or (suffix if suffix in FORMATS else "table")
    with contextlib.closing(MetadataDatabase(settings.database)) as database:
        with database.snapshot() as snapshot:
            start = _start_of_window(since, snapshot.now)
        report = AuditReport(database, settings, dag_glob)
        progress = _Progress()
        incidents = progress.around(report.incidents(start, progress.show, form == "html"))
        with opened(output) as out:
            notes: list[str] = []
            if form == "html":
                write_html(
                    _then(incidents, _notes(report, all_unjudged), notes),
                    out,
                    graph_of=report.graphs.get,
                    title="Audit report",
                    notes=notes,
                    ui_url=settings.airflow.ui_url,
                )
            else:
                {"table": _write_lines, "json": write_json, "csv": write_csv}[form](incidents, out)
            totals = out if form == "table" else sys.stderr
            totals.writelines(f"{printable(line)}\n" for line in _totals(report, all_unjudged))
    if report.trigger_error:
        raise WatchdogError(f"the triggers were not audited: {report.trigger_error}")
    if report.has_confirmed:
        raise click.exceptions.Exit(EXIT_FINDINGS)
    if TOO_LARGE in report.unjudged:
        raise WatchdogError("some runs could not be read: raise database.transaction_timeout")


class _Progress:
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
                self._clear()
                yield incident
        finally:
            self._clear()

    def _clear(self) -> None:
        if self._is_terminal:
            click.echo("\r\x1b[K", nl=False, err=True)


def _start_of_window(since: str, now: datetime) -> datetime | None:
    try:
        return None if since.strip().lower() == "all" else parse_moment(since, now)
    except ValueError as error:
        raise WatchdogError(f"bad value for --since: {error}, or all") from None


def _then(
    incidents: Iterable[Incident], lines: Iterable[str], notes: list[str]
) -> Iterator[Incident]:
    """The notes are known only once the last incident has been read."""
    yield from incidents
    notes += lines


def _write_lines(incidents: Iterable[Incident], out: TextIO) -> None:
    """Widths are fixed, so that each line can be written as soon as it is found."""
    has_header = False
    for incident in incidents:
        if not has_header:
            out.write(f"{'CONFIDENCE':10}  {'CAUSE':24}  FINDING\n")
            has_header = True
        out.write(f"{incident.confidence:10}  {incident.cause:24}  {printable(incident.summary)}\n")
    out.write("\n" * has_header)


def _totals(report: AuditReport, all_unjudged: bool) -> Iterator[str]:
    if report.lost:
        rows = [
            (*key, f"{report.damaged_runs[key]:,}", f"{count:,}")
            for key, count in sorted(report.lost.items())
        ]
        yield from aligned([("DAG", "OUTCOME", "CONFIDENCE", "RUNS", "LOST ROWS"), *rows])
        yield ""
    if report.orphans:
        orphans = [(*key, f"{count:,}") for key, count in sorted(report.orphans.items())]
        yield from aligned([("CAUSE", "CONFIDENCE", "ORPHANS"), *orphans])
        yield ""
    yield from _notes(report, all_unjudged)


def _notes(report: AuditReport, all_unjudged: bool) -> Iterator[str]:
    for reason, runs in report.unjudged.items():
        yield f"{counted(len(runs), 'run')} could not be judged in full, each because {reason}:"
        named = runs if all_unjudged else runs[:UNJUDGED_NAMED]
        yield from (f"  {run.dag_id}  {run.run_id}" for run in named)
        if len(named) < len(runs):
            yield f"  and {len(runs) - len(named):,} more, which --all-unjudged names"
    for reason, count in sorted(report.explained.items()):
        yield f"{counted(count, 'missing row')} explained by {reason}."
    confirmed = sum(n for key, n in report.lost.items() if key[-1] is Confidence.CONFIRMED)
    suspected = report.lost.total() - confirmed
    yield (
        f"Audited {counted(report.runs, 'run')} with {counted(report.rows, 'task instance')}: "
        f"{counted(confirmed, 'lost row')}{f', {suspected:,} suspected' * bool(suspected)}, "
        f"{counted(report.orphans.total(), 'orphan')}."
    )
    if not report.runs:
        yield "No run matched: see --since and --dag."
