"""An incident as a sequence of plain sections, for the terminal and for Markdown."""

from collections.abc import Iterator

from ti_watchdog import words
from ti_watchdog.incident import Incident
from ti_watchdog.render.kinds import view_of
from ti_watchdog.view import Section


def sections(incident: Incident) -> list[Section]:
    return [each for each in _all(incident) if each.facts or each.paragraphs or each.code]


def _all(incident: Incident) -> Iterator[Section]:
    view = view_of(incident)
    yield Section("", [*view.identity(), *view.impact()])
    yield Section("Evidence", view.facts())
    yield Section("Timeline (UTC)", [(words.moment(at), text) for at, text, _ in view.timeline()])
    yield from view.details()
    yield Section("What to do", paragraphs=view.advice())
    for number, step in enumerate(view.steps(), 1):
        yield Section(
            "Recovery" if number == 1 else "",
            paragraphs=[f"{number}. {step.text}"],
            code=step.command.split("\n") if step.command else (),
            language="sh",
        )
    yield Section("", view.reruns())
