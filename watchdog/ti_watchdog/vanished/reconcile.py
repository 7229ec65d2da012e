"""Compares a verdict with what is already reported of its run. Plain values in and out."""

from collections import Counter
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from ti_watchdog.incident import Confidence
from ti_watchdog.timestamps import as_utc, iso
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.judge import Loss, Verdict, lacks_row
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.terms import Removal, Resolution

# Only the memory witness can tie these to a row, so the verdict has to be kept for later audits.
FLEETING = (Removal.UI_DELETE, Removal.TASK_REMOVED, Removal.SUBDAG_DELETED)


class Missing(NamedTuple):
    """A row that has an unresolved incident."""

    suspected_since: str | None
    """None once it is confirmed."""
    had_succeeded: bool


@dataclass(frozen=True, slots=True)
class Reported:
    """What earlier polls concluded about a run."""

    missing: Mapping[Key, Missing]
    excused: Set[Key]
    """Rows that were removed on purpose, in a way that the database no longer shows."""
    digest: str
    """Of what its incidents say about the run, to leave them alone while that holds."""

    def still_excused(self, case: Case) -> set[Key]:
        return {key for key in self.excused if lacks_row(key, case.indexes)}

    def known_absent(self, case: Case) -> set[Key]:
        return {*self.missing, *self.still_excused(case)}


@dataclass(frozen=True, slots=True)
class Changes:
    """What a verdict changes in what is reported."""

    new: list[Loss]
    """Not reported before, or only as suspected."""
    made_anew: list[Loss]
    ended: dict[Key, Resolution]
    missing: dict[Key, Missing]
    """Every row that has an unresolved incident from now on."""
    undone: set[str]
    """Tasks that lost a row before it had done its work."""
    excused: set[Key]
    removals: Counter[Removal]
    """Ordinary removals of rows that a poll had seen."""


def reconcile(
    case: Case,
    verdict: Verdict,
    reported: Reported,
    expired: Collection[Key],
    suspected_expiry: timedelta,
    now: datetime,
) -> Changes:
    """`expired` holds the rows whose suspicion has lapsed. Only proof opens one of them again."""
    excused = reported.still_excused(case)
    new = [
        loss
        for loss in verdict.losses
        if loss.key not in excused and _is_news(loss, reported.missing.get(loss.key), expired)
    ]
    missing = dict(reported.missing)
    for loss in new:
        since = None if loss.confidence is Confidence.CONFIRMED else iso(now)
        missing[loss.key] = Missing(since, case.had_succeeded(loss.key))

    ended: dict[Key, Resolution] = {}
    for key, (since, _) in missing.items():
        if not lacks_row(key, case.indexes):
            ended[key] = Resolution.ROW_BACK
        elif since and key in verdict.explained:
            ended[key] = Resolution.EXPLAINED
        elif since and now - as_utc(since) >= suspected_expiry:
            ended[key] = Resolution.EXPIRED

    return Changes(
        new=new,
        made_anew=verdict.made_anew,
        ended=ended,
        missing={key: each for key, each in missing.items() if key not in ended},
        undone={key.task_id for key, each in missing.items() if not each.had_succeeded}
        | {loss.key.task_id for loss in verdict.made_anew},
        excused=excused | {key for key, why in verdict.explained.items() if why in FLEETING},
        removals=Counter(why for key, why in verdict.explained.items() if case.remembered(key)),
    )


def _is_news(loss: Loss, known: Missing | None, expired: Collection[Key]) -> bool:
    if loss.confidence is Confidence.CONFIRMED:
        return known is None or known.suspected_since is not None
    return known is None and loss.key not in expired
