"""`ti-watchdog audit`, and what it prints for a person: a line for each finding, then totals."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TextIO

import click

from ti_watchdog.cli import EXIT_FINDINGS
from ti_watchdog.cli.options import (
    config_option,
    dag_option,
    db_url_option,
    output_option,
    since_option,
    start_of_window,
)
from ti_watchdog.cli.output import AuditProgress, format_for, opened
from ti_watchdog.config.load import load_settings
from ti_watchdog.errors import WatchdogError
from ti_watchdog.incident import Incident
from ti_watchdog.incomplete.examine import IncompleteAudit
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.schema import identify_release
from ti_watchdog.render.cover import Cover, period_in_words
from ti_watchdog.render.formats import write_csv, write_json
from ti_watchdog.triggers.check import OrphanAudit
from ti_watchdog.vanished.audit import LossAudit
from ti_watchdog.vanished.read.rows import require_all_read
from ti_watchdog.view import Fact
from ti_watchdog.words import aligned, counted, printable, sentence

FORMATS = ("table", "json", "csv", "html")

UNJUDGED_NAMED = 10
NOT_EXAMINED = "it is too large to be looked at for undone work"


class Audits(NamedTuple):
    losses: LossAudit
    orphans: OrphanAudit
    incomplete: IncompleteAudit

    @property
    def failures(self) -> list[str]:
        errors = {"the triggers": self.orphans.error, "incomplete runs": self.incomplete.error}
        return [f"{what} were not audited: {error}" for what, error in errors.items() if error]

    @property
    def unjudged(self) -> dict[str, list[RunRef]]:
        """By the reason. Each run is named once."""
        named = {run for runs in self.losses.unjudged.values() for run in runs}
        others = [run for run in self.incomplete.too_large if run not in named]
        return {**self.losses.unjudged, **({NOT_EXAMINED: others} if others else {})}


@click.command("audit")
@config_option
@db_url_option
@since_option
@dag_option
@click.option(
    "--format",
    "form",
    type=click.Choice(FORMATS),
    help="[default: by the output's suffix, else table]",
)
@output_option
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
    """Find lost rows and incomplete runs, past and present, and the triggers that are orphaned now.

    Exits with 1 if a loss or an orphan is confirmed. An incomplete run, and what is only suspected,
    does not set the exit code.
    """
    settings = load_settings(config_file, {"database.url": db_url})
    form = form or format_for(output, FORMATS, "table")
    with contextlib.closing(MetadataDatabase(settings.database)) as database:
        with database.reading() as source:
            start = start_of_window(since, source.now)
            release = identify_release(source.schema, settings.airflow.release)
        audits = Audits(LossAudit(form == "html"), OrphanAudit(), IncompleteAudit())
        losses, orphans, incomplete = audits
        progress = AuditProgress()

        def is_wanted(dag_id: str) -> bool:
            return fnmatchcase(dag_id, dag_glob)

        found = chain(
            losses.incidents(database, settings, start, is_wanted, progress.show),
            orphans.incidents(database, settings, is_wanted),
            incomplete.incidents(database, settings, start, is_wanted),
        )
        name = settings.airflow.name
        incidents = (replace(each, deployment=name) for each in progress.around(found))
        with opened(output) as out:
            if form == "html":
                from ti_watchdog.render.reports import write_html  # Its templates take memory.

                about = Cover(title="Audit report", deployment=name, scope=scope(start, dag_glob))
                write_html(
                    incidents,
                    out,
                    cover_of=lambda _: concluded(about, audits, all_unjudged),
                    graph_of=losses.graphs.get,
                    ui_url=settings.airflow.ui_url,
                    release=str(release),
                )
            else:
                {"table": write_lines, "json": write_json, "csv": write_csv}[form](incidents, out)
            below = out if form == "table" else sys.stderr
            below.writelines(f"{printable(line)}\n" for line in totals(audits, all_unjudged))
    if audits.failures:
        raise WatchdogError("; ".join(audits.failures))
    if losses.confirmed or orphans.confirmed:
        raise click.exceptions.Exit(EXIT_FINDINGS)
    require_all_read(losses.unjudged)


def write_lines(incidents: Iterable[Incident], out: TextIO) -> None:
    """Widths are fixed, so that each line can be written as soon as it is found."""
    has_header = False
    for incident in incidents:
        if not has_header:
            out.write(f"{'CONFIDENCE':10}  {'CAUSE':26}  FINDING\n")
            has_header = True
        out.write(f"{incident.confidence:10}  {incident.cause:26}  {printable(incident.summary)}\n")
    out.write("\n" * has_header)


def totals(audits: Audits, all_unjudged: bool) -> Iterator[str]:
    losses, orphans, incomplete = audits
    if losses.lost:
        rows: list[tuple[str, ...]] = [
            (*key, f"{losses.damaged_runs[key]:,}", f"{count:,}")
            for key, count in sorted(losses.lost.items())
        ]
        yield from aligned([("DAG", "OUTCOME", "CONFIDENCE", "RUNS", "LOST ROWS"), *rows])
        if losses.confirmed > losses.records_only:
            yield "`ti-watchdog recover` shows how to bring the lost work back."
        yield ""
    if orphans.found:
        rows = [(*key, f"{count:,}") for key, count in sorted(orphans.found.items())]
        yield from aligned([("CAUSE", "CONFIDENCE", "ORPHANS"), *rows])
        yield ""
    if incomplete.found:
        rows = [(*key, f"{count:,}") for key, count in sorted(incomplete.found.items())]
        yield from aligned([("DAG", "CAUSE", "INCOMPLETE RUNS"), *rows])
        yield "`ti-watchdog audit -o audit.html` says what to do about each."
        yield ""
    yield from notes(audits, all_unjudged)


def notes(audits: Audits, all_unjudged: bool) -> Iterator[str]:
    losses, orphans, incomplete = audits
    for reason, runs in audits.unjudged.items():
        yield f"{counted(len(runs), 'run')} could not be judged in full, each because {reason}:"
        named = runs if all_unjudged else runs[:UNJUDGED_NAMED]
        yield from (f"  {run.dag_id}  {run.run_id}" for run in named)
        if len(named) < len(runs):
            yield f"  and {len(runs) - len(named):,} more, which --all-unjudged names"
    for reason, count in sorted(losses.explained.items()):
        yield f"{counted(count, 'missing row')} explained by {reason}."
    if losses.records_only:
        yield (
            f"{counted(losses.records_only, 'lost row')} had finished first: "
            "only the record is lost, and nothing needs to run again."
        )
    yield from orphans.notes
    confirmed = losses.confirmed
    suspected = losses.lost.total() - confirmed
    incomplete_runs = counted(incomplete.runs, "incomplete run")
    yield (
        f"Audited {counted(losses.runs, 'run')} with {counted(losses.rows, 'task instance')}: "
        f"{counted(confirmed, 'lost row')}{f', {suspected:,} suspected' * bool(suspected)}, "
        f"{counted(orphans.found.total(), 'orphan')}"
        f"{f', {incomplete_runs}' * bool(incomplete.runs)}."
    )
    if not losses.runs:
        yield "No run matched: see --since and --dag."


def scope(since: datetime | None, dag_glob: str) -> list[Fact]:
    return [
        ("Filter", "None" if dag_glob == "*" else f"DAG {dag_glob}"),
        ("Period", f"Runs that are active, or ended {period_in_words(since)}"),
    ]


def concluded(cover: Cover, audits: Audits, all_unjudged: bool) -> Cover:
    lines = [*notes(audits, all_unjudged), *map(sentence, audits.failures)]
    if not audits.losses.runs:
        return replace(cover, notes=lines, if_empty="No run matches, so nothing was audited")
    if audits.unjudged or audits.failures or audits.orphans.notes:
        return replace(cover, notes=lines, if_empty="No incident in what could be audited")
    return replace(cover, notes=lines, if_empty="No incident", is_conclusive=True)
