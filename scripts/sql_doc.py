"""Writes docs/sql.md from what the watchdog sends to real servers, with each release's schema."""

import re
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from scripts.sql_statements import Statement, named_statements, recording
from scripts.sql_tour import tour, tour_of_another_database
from tests.support.airflow_release import RELEASES
from tests.support.servers import start_server
from ti_watchdog.words import enumerated

FILE = Path(__file__).parents[1] / "docs" / "sql.md"
SERVERS = {
    "MySQL": ("mysql-8.0", ["--innodb-print-all-deadlocks", "--log-error-verbosity=3"]),
    "MariaDB": ("mariadb-10.11", ["--performance-schema"]),
    "PostgreSQL": ("postgresql", []),
    "SQLite": ("sqlite", []),
}
SHOWN_FIRST = ("MySQL", "3.3.1")
CHAPTERS = {
    "metadb": "The schema, runs, DAGs, heartbeats and exposure",
    "daemon": "Which database it is",
    "vanished": "Lost task instances",
    "triggers": "Orphaned triggers",
    "incomplete": "Incomplete runs",
    "deadlocks": "Deadlocks and lock waits",
    "doctor": "Only `doctor`",
    "recovery": "Only `recover`",
}
# SET SESSION max_execution_time = 2000, wait_timeout = 3
TIME_LIMIT = re.compile(r"\b(max_\w+_time|\w+ment_timeout|wait_timeout|net_write_timeout) = [\d.]+")
CLAUSE = re.compile(r"(?<!LEFT) (?=(?:FROM|WHERE|GROUP BY|ORDER BY|(?:LEFT |STRAIGHT_)?JOIN) )")
WRAPPER = textwrap.TextWrapper(
    100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
)
INTRODUCTION = Path(__file__).with_name("sql_doc_introduction.md")

Site = tuple[str, str]
"""A server and a release."""
Forms = dict[str, set[Site]]


def record() -> tuple[dict[Statement, Forms], dict[str, list[str]]]:
    """Where each form of each statement was sent, and each server's statements of the session."""
    forms: dict[Statement, Forms] = {each: defaultdict(set) for each in named_statements()}
    of_sessions: dict[str, list[str]] = {name: [] for name in SERVERS}
    sites: list[Site] = []

    def note(statement: Statement | None, text: str) -> None:
        if statement:
            forms[statement][_tidy(text)].update(sites)
        else:
            parts = TIME_LIMIT.sub(r"\1 = <limit>", text).split(";")
            of_sessions[sites[0][0]] += filter(None, map(_tidy, parts))

    with recording(note), tempfile.TemporaryDirectory() as states:
        for name, (flavor, options) in SERVERS.items():
            with start_server(flavor, options) as server:
                # First, so that the order of a session's statements does not depend on timing.
                sites[:] = [(name, release) for release in RELEASES]
                tour_of_another_database(server.create_database(None), Path(states, name))
                for release in RELEASES:
                    sites[:] = [(name, release)]
                    tour(server.create_database(release), Path(states, name + release))
    unsent = [f"{each.module}.{each.name}" for each, sent in forms.items() if not sent]
    assert not unsent, f"scripts/sql_tour.py must lead the watchdog to send {unsent}"
    return forms, of_sessions


def render_page() -> str:
    forms, of_sessions = record()
    lines = [INTRODUCTION.read_text("utf-8").format(releases=enumerated(RELEASES))]
    for name, texts in of_sessions.items():
        lines += [f"**{name}**\n", _code("\n".join(f"{text};" for text in dict.fromkeys(texts)))]
    chapters = {package: [f"## {title}\n"] for package, title in CHAPTERS.items()}
    for statement, sent in forms.items():
        chapters[statement.module.split(".")[1]] += _entry(statement, sent)
    return "\n".join([*lines, *(line for chapter in chapters.values() for line in chapter)])


def _entry(statement: Statement, forms: Forms) -> Iterator[str]:
    def order(text: str) -> tuple[bool, int, int, str]:
        server, release = min(
            (list(SERVERS).index(name), RELEASES.index(release)) for name, release in forms[text]
        )
        return SHOWN_FIRST not in forms[text], server, release, text

    first, *others = sorted(forms, key=order)
    yield f"**{statement.purpose}**\n"
    yield _code(f"-- {_where(forms[first])}\n{first}")
    if others:
        yield f"<details><summary>Other forms: {len(others)}</summary>\n"
        yield _code("\n\n".join(f"-- {_where(forms[text])}\n{text}" for text in others))
        yield "</details>\n"


def _where(sites: set[Site]) -> str:
    servers_by_releases = defaultdict(list)
    for name in SERVERS:
        if releases := tuple(each for each in RELEASES if (name, each) in sites):
            servers_by_releases[releases].append(name)
    return "; ".join(
        ("Every server" if len(names) == len(SERVERS) else enumerated(names))
        + ("" if releases == RELEASES else f", Airflow {_span(releases)}")
        for releases, names in servers_by_releases.items()
    )


def _span(releases: tuple[str, ...]) -> str:
    first, last = RELEASES.index(releases[0]), RELEASES.index(releases[-1])
    is_unbroken = len(releases) > 2 and releases == RELEASES[first : last + 1]
    return f"{releases[0]} to {releases[-1]}" if is_unbroken else enumerated(releases)


def _tidy(text: str) -> str:
    visible = re.sub("[\x1c-\x1f]", lambda match: f"<{ord(match[0]):X}>", text)
    clauses = CLAUSE.split(" ".join(visible.split()).replace(" ,", ","))
    return "\n".join(map(WRAPPER.fill, clauses))


def _code(text: str) -> str:
    return f"```sql\n{text}\n```\n"


if __name__ == "__main__":
    FILE.write_text(render_page(), encoding="utf-8")
