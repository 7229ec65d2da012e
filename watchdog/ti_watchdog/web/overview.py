"""The overview's headline and tiles: what is wrong now, as far as the daemon can vouch for it."""

from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from ti_watchdog import words
from ti_watchdog.checks import CheckState, StatusBoard
from ti_watchdog.deadlocks.check import NO_DEADLOCKS_IN_SQLITE
from ti_watchdog.incident import Confidence, Damage, Incident, Kind, ShownStatus, Status
from ti_watchdog.render.kinds import TITLES, view_class
from ti_watchdog.store import search
from ti_watchdog.store.damage import damaged_runs, sum_of
from ti_watchdog.store.search import Filter
from ti_watchdog.store.store import Store
from ti_watchdog.vanished.audit import Unjudged, load_unjudged
from ti_watchdog.vanished.watch.run import load_unread

LOOKS_FOR = {view_class(kind).check: f"{title.lower()}s" for kind, title in TITLES.items()}
LOOKS_FOR["audit"] = "older losses"
WHY_NOT = {
    CheckState.FAILING: "is failing",
    CheckState.DISABLED: "is switched off",
    CheckState.UNPERMITTED: "lacks a grant",
    CheckState.UNSUPPORTED: "does not work on this database",
}


class Coverage:
    """How much the daemon can vouch for at this moment.

    Take it before incidents are read: the store then holds all that it vouches for.
    """

    def __init__(self, board: StatusBoard, store: Store) -> None:
        self.checks = board.checks()
        self.states = {check.name: check.state for check in self.checks}
        self.has_caught_up = board.has_caught_up()
        self.unread = load_unread(store)
        self._store = store

    @cached_property
    def unjudged(self) -> Unjudged:
        return load_unjudged(self._store, self.has_audit)

    @property
    def failing(self) -> list[str]:
        return [name for name, state in self.states.items() if state is CheckState.FAILING]

    @property
    def has_audit(self) -> bool:
        return self.states["audit"] is not CheckState.DISABLED

    @property
    def knows_every_loss(self) -> bool:
        is_audited = self.states["audit"] is CheckState.OK or not self.has_audit
        return self.sees(Kind.VANISHED) and is_audited and self.has_caught_up and not self.unread

    @property
    def has_judged_every_run(self) -> bool:
        return self.knows_every_loss and not self.unjudged.total

    def sees(self, kind: Kind) -> bool:
        return self.states[view_class(kind).check] is CheckState.OK

    def why_not(self, kind: Kind) -> str | None:
        check = next(each for each in self.checks if each.name == view_class(kind).check)
        # Where none can happen, none is missed.
        return None if check.detail == NO_DEADLOCKS_IN_SQLITE else WHY_NOT.get(check.state)

    def notice(self) -> str | None:
        """Why a page about all incidents may be stale."""
        if not (checks := self.failing):
            return None
        subjects = words.enumerated([LOOKS_FOR[name] for name in checks])
        noun, verb = words.plural(len(checks), "check"), words.is_or_are(len(checks))
        return f"The {noun} for {subjects} {verb} failing."

    def notice_for(self, incident: Incident) -> str | None:
        if incident.kind.is_event:  # It is over, and no poll could change it.
            return None
        if why := self.why_not(incident.kind):
            return f"The check for {LOOKS_FOR[view_class(incident.kind).check]} {why}."
        unread = {(run["dag_id"], run["run_id"]) for run in self.unread}
        if incident.kind is Kind.VANISHED and (incident.dag_id, incident.run_id) in unread:
            return "The run is not judged."
        return None

    def remark(self) -> str | None:
        """What limits a statement about losses."""
        if not self.sees(Kind.VANISHED):
            return "The check for lost rows is not current."
        if self.has_audit and self.states["audit"] is not CheckState.OK:
            return "The audit, which finds older losses, is not current."
        return None if self.has_caught_up else "The watchdog is still looking for older losses."


class Tile(NamedTuple):
    stored: int
    noun: str
    query: str
    doubt: str | None
    """Why the count is only that of the stored incidents."""
    period: str = ""


class Summary:
    def __init__(self, store: Store, coverage: Coverage, now: datetime) -> None:
        def count(kind: Kind, status: str, *confidence: Confidence) -> int:
            return search.count(store, Filter(kind=[kind], status=[status], confidence=confidence))

        self._coverage = coverage
        self.runs = {damage: damaged_runs(store, damage) for damage in Damage}
        self.rows = {damage: sum_of(runs).rows for damage, runs in self.runs.items()}
        self.suspected = count(Kind.VANISHED, Status.OPEN, Confidence.SUSPECTED)
        self.undone = count(Kind.VANISHED, ShownStatus.UNDONE)
        self.acknowledged = count(Kind.VANISHED, Status.ACKNOWLEDGED)
        self.orphaned = count(Kind.ORPHANED, Status.OPEN)
        self.incomplete = count(Kind.INCOMPLETE, Status.OPEN)
        last_day = Filter(kind=[Kind.DEADLOCK], since=now - timedelta(days=1))
        self.deadlocks = search.count(store, last_day)

    @property
    def tone(self) -> str:
        if self.rows[Damage.LOST_WORK]:
            return "open"
        has_lost_records = self.rows[Damage.LOST_RECORD]
        others = self.undone, self.suspected, self.orphaned, self.incomplete
        wants_a_look = has_lost_records or any(others)
        is_partly_blind = self._coverage.failing or not self._coverage.has_judged_every_run
        return "warn" if wants_a_look or is_partly_blind else "resolved"

    @property
    def headline(self) -> str:
        if lost := self.rows[Damage.LOST_WORK]:
            runs = words.counted(sum_of(self.runs[Damage.LOST_WORK]).runs, "run")
            return f"{words.counted(lost, 'task instance')} {words.is_or_are(lost)} lost, in {runs}"
        if self.undone:
            return "Some lost work is still not done"
        if not self._coverage.knows_every_loss:
            return "Whether anything is lost is not known"
        if self.orphaned:
            return f"{words.counted(self.orphaned, 'orphaned trigger')} may be holding up work"
        if count := self.incomplete:
            return f"{words.counted(count, 'run')} {words.is_or_are(count)} incomplete"
        if unjudged := self._coverage.unjudged.total:
            runs = words.counted(unjudged, "run")
            return f"No loss of work is known, but {runs} could not be judged"
        return self._without_a_loss()

    def tiles(self) -> list[Tile]:
        def doubt(kind: Kind) -> str | None:
            why = self._coverage.why_not(kind)
            return why and f"the check {why}"

        of_losses = None if self._coverage.knows_every_loss else "not every run is judged yet"
        return [
            Tile(
                self.suspected,
                "suspected loss",
                "kind=vanished&status=open&confidence=suspected",
                doubt(Kind.VANISHED) or of_losses,
            ),
            Tile(self.acknowledged, "acknowledged loss", "kind=vanished&status=acknowledged", None),
            Tile(
                self.orphaned, "orphaned trigger", "kind=orphaned&status=open", doubt(Kind.ORPHANED)
            ),
            Tile(
                self.incomplete,
                "incomplete run",
                "kind=incomplete&status=open",
                doubt(Kind.INCOMPLETE),
            ),
            Tile(
                self.deadlocks,
                "deadlock",
                "kind=deadlock&since=24h",
                doubt(Kind.DEADLOCK),
                " seen in 24 hours",
            ),
        ]

    def _without_a_loss(self) -> str:
        has_lost_records = self.rows[Damage.LOST_RECORD]
        if self.suspected:
            return f"No loss {'of work ' if has_lost_records else ''}is confirmed"
        if not self._coverage.has_audit:
            if self.acknowledged:
                return "Every loss that was seen is dealt with"
            return "No work is lost in the watched runs"
        if has_lost_records:
            return "No work is lost now"
        return "Every loss is dealt with" if self.acknowledged else "Nothing is lost now"
