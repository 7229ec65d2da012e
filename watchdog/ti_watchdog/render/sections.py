"""An incident as a sequence of plain sections, for the terminal and for Markdown."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ti_watchdog.incident import Incident, Json
from ti_watchdog.render import story, wording


class Section(NamedTuple):
    """An empty title continues the section before."""

    title: str
    facts: Sequence[story.Fact] = ()
    paragraphs: Sequence[str] = ()
    code: Sequence[str] = ()
    language: str = ""


def sections(incident: Incident) -> list[Section]:
    return [each for each in _all(incident) if each.facts or each.paragraphs or each.code]


def _all(incident: Incident) -> Iterator[Section]:
    found = incident.evidence
    yield Section("", [*story.identity(incident), *story.impact(incident)])
    yield Section("Evidence", story.evidence(incident))
    events = story.timeline(incident)
    yield Section("Timeline (UTC)", [(wording.moment(event.at), event.text) for event in events])
    for place, party in enumerate(found.get("transactions", ()), 1):
        fate = ", rolled back" if place == found.get("victim") else ""
        yield _party(f"Transaction {place}{fate}", party)
    for wait in found.get("lock_waits", ()):
        if blocker := wait["blocker"]:
            yield _party(f"Blocker of a {wait['waited_seconds']} s wait shortly before", blocker)
    yield Section("Lines that were not understood, redacted", code=found.get("unparsed_lines", ()))
    yield Section("What to do", paragraphs=found.get("advice", ()))
    recovery = found.get("recovery") or {}
    for number, step in enumerate(recovery.get("steps", ()), 1):
        yield Section(
            "Recovery" if number == 1 else "",
            paragraphs=[f"{number}. {step['text']}"],
            code=step["command"].split("\n") if step.get("command") else (),
            language="sh",
        )
    if reruns := recovery.get("reruns"):
        yield Section("", [("Runs again", wording.listed(reruns, recovery.get("reruns_total")))])


def _party(title: str, party: Json) -> Section:
    code = [party["statement"]] if party.get("statement") else []
    return Section(title, story.transaction(party), code=code, language="sql")
