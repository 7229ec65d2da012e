"""Explains the deadlocks in a text, with no database at hand."""

import re
from collections.abc import Collection, Iterator
from itertools import chain

from ti_watchdog.deadlocks.evidence import DeadlockEvidence
from ti_watchdog.deadlocks.explain.incidents import explain
from ti_watchdog.deadlocks.identity import report_id
from ti_watchdog.deadlocks.innodb.parser import parse_positioned
from ti_watchdog.deadlocks.pasted.decoding import Warn
from ti_watchdog.deadlocks.pasted.lines import pasted_lines
from ti_watchdog.deadlocks.postgresql.parser import parse_log
from ti_watchdog.deadlocks.report import Report
from ti_watchdog.deadlocks.tracebacks import parse_tracebacks
from ti_watchdog.incident import Incident
from ti_watchdog.timestamps import utc_now

_FORMS = (
    "Expected the output of SHOW ENGINE INNODB STATUS, a log of MySQL, MariaDB or PostgreSQL, "
    "or a traceback with error 1213 or `deadlock detected`."
)
# What a text that has no report may be instead. The first match wins.
_INSTEAD = {
    r"\A\s*\Z": "It is empty.",
    r"INNODB MONITOR OUTPUT": (
        "It is InnoDB's status text without the part LATEST DETECTED DEADLOCK: the server has had "
        "no deadlock since it started, or that part was not copied."
    ),
    r"Process \d+ waits for \w+Lock": (
        "It has a part of PostgreSQL's report, or one whose columns a spreadsheet has changed. "
        "Pass the log as the server wrote it."
    ),
    r"detected deadlock while waiting": (
        "It has the line that log_lock_waits adds. The report itself is the next message of that "
        "process, `ERROR:  deadlock detected`."
    ),
    r"Lock wait timeout exceeded|still waiting for \w+Lock|due to lock timeout": (
        "It shows a long wait for a lock, of which the server keeps no report. "
        "`ti-watchdog run` logs such waits with their blockers."
    ),
    r"Task deadlock|[Dd]eadlock; marking run|tasks (?:are )?deadlocked": (
        "Airflow's own word `deadlock` means that no task of a run can start, which a lost task "
        "instance can cause. `ti-watchdog audit` finds those."
    ),
    r"(?i:deadlock)": f"It mentions a deadlock, but in another form. {_FORMS}",
}


def explain_text(text: str, warn: Warn = lambda _: None) -> list[Incident[DeadlockEvidence]]:
    """One incident for each deadlock, from the fullest of its reports."""
    lines = pasted_lines(text, warn)
    found = chain(
        parse_positioned(enumerate(lines)),
        parse_log((number, f"{line}\n") for number, line in enumerate(lines)),
        parse_tracebacks(lines),
    )
    reports: dict[str, Report] = {}
    for report in sorted(found, key=lambda each: each.position):
        identity = report_id(report)
        reports[identity] = max(reports.get(identity, report), report, key=_fullness)
    now = utc_now()
    return [explain(each, each.moment(None) or now, "text") for each in _whole(reports.values())]


def why_none(text: str) -> str:
    """For a text in which `explain_text` finds nothing."""
    return next((cause for sign, cause in _INSTEAD.items() if re.search(sign, text)), _FORMS)


def _fullness(report: Report) -> tuple[bool, int, bool, int]:
    statements = sum(bool(each.statement) for each in report.transactions)
    return report.victim is not None, statements, report.occurred_at is not None, len(report.locks)


def _whole(reports: Collection[Report]) -> Iterator[Report]:
    """An export can put another process's line between PostgreSQL's first line and its detail."""
    detailed = {
        (each.occurred_at, each.transactions[0].thread_id)
        for each in reports
        if each.locks and each.engine == "postgresql"
    }
    for report in reports:
        is_bare = report.engine == "postgresql" and not report.locks
        if not is_bare or (report.occurred_at, report.transactions[0].thread_id) not in detailed:
            yield report
