"""What a verdict changes in what is reported, with neither a database nor a store."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from ti_watchdog.incident import Confidence
from ti_watchdog.metadb.dag_runs import Run, RunRef
from ti_watchdog.metadb.schema import named_release
from ti_watchdog.metadb.structure import RunStructure
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.expected import Expectation
from ti_watchdog.vanished.detect.judge import Loss, Verdict
from ti_watchdog.vanished.detect.memory import Recollection
from ti_watchdog.vanished.evidence import Cause, Removal, Resolution, Witness
from ti_watchdog.vanished.model import Key, Row, indexes_of
from ti_watchdog.vanished.reconcile import Changes, Missing, Reported, reconcile

NOW, EXPIRY = datetime(2026, 1, 5, tzinfo=UTC), timedelta(days=1)
WAIT, ROW = Key("wait"), Row("deferred", 1, "", None)
CONFIRMED = Loss(WAIT, Confidence.CONFIRMED, Cause.UNKNOWN, (Witness.STRUCTURE,), ())
SUSPECTED = replace(CONFIRMED, confidence=Confidence.SUSPECTED)
KNOWN, DOUBTED = Missing(None, False), Missing(iso(NOW), False)
NOTHING = Changes([], [], {}, {}, set(), set(), Counter())


def changes(
    verdict, *, rows=(), seen=None, missing=None, excused=(), expired=(), now=NOW, state="running"
):
    run = Run(RunRef(1, "etl", "nightly"), state, "manual", *[NOW] * 6, False, None)
    case = Case(
        now=now,
        release=named_release("2.11.2"),
        run=run,
        born_at=NOW,
        rows=dict.fromkeys(rows, ROW),
        indexes=indexes_of(rows),
        fingerprint="",
        newest_update=None,
        first_start=None,
        structure=RunStructure(),
        expectation=Expectation(),
        recollection=seen and Recollection({WAIT: seen}, frozenset(), NOW, NOW, NOW, None),
    )
    reported = Reported({WAIT: missing} if missing else {}, set(excused), "")
    return reconcile(case, verdict, reported, expired, EXPIRY, now)


def still(missing, **more):
    return replace(NOTHING, missing={WAIT: missing}, undone={"wait"}, **more)


@pytest.mark.parametrize(
    ("loss", "before", "after"),
    [
        (CONFIRMED, None, still(KNOWN, new=[CONFIRMED])),
        (CONFIRMED, DOUBTED, still(KNOWN, new=[CONFIRMED])),
        (CONFIRMED, KNOWN, still(KNOWN)),
        (SUSPECTED, None, still(DOUBTED, new=[SUSPECTED])),
        (SUSPECTED, DOUBTED, still(DOUBTED)),
        (SUSPECTED, KNOWN, still(KNOWN)),
    ],
)
def test_a_loss_is_news_once_and_once_more_when_it_is_confirmed(loss, before, after):
    assert changes(Verdict([loss]), missing=before) == after


def test_only_proof_opens_an_expired_suspicion_again():
    assert changes(Verdict([SUSPECTED]), expired={WAIT}) == NOTHING
    assert changes(Verdict([CONFIRMED]), expired={WAIT}).new == [CONFIRMED]


@pytest.mark.parametrize(
    ("verdict", "circumstances", "resolution"),
    [
        (Verdict(), {"rows": [WAIT]}, Resolution.ROW_BACK),
        (Verdict(explained={WAIT: Removal.DB_CLEAN}), {}, Resolution.EXPLAINED),
        (Verdict([SUSPECTED]), {"now": NOW + EXPIRY}, Resolution.EXPIRED),
    ],
)
def test_a_suspicion_ends_in_three_ways_and_a_confirmed_loss_in_one(
    verdict, circumstances, resolution
):
    back = {WAIT: False} if resolution is Resolution.ROW_BACK else {}
    ended = replace(NOTHING, ended={WAIT: resolution}, undone={"wait"}, back=back)

    assert changes(verdict, missing=DOUBTED, **circumstances) == ended
    assert changes(verdict, missing=KNOWN, **circumstances) == (
        ended if resolution is Resolution.ROW_BACK else still(KNOWN)
    )


def test_a_delete_that_only_memory_ties_to_the_row_excuses_it_until_it_is_back():
    deleted = changes(Verdict(explained={WAIT: Removal.UI_DELETE}), seen=ROW)

    assert deleted == replace(NOTHING, excused={WAIT}, removals=Counter([Removal.UI_DELETE]))
    assert changes(Verdict([CONFIRMED]), excused={WAIT}) == replace(NOTHING, excused={WAIT})
    assert changes(Verdict(), excused={WAIT}, rows=[WAIT]) == NOTHING


def test_a_row_that_had_succeeded_leaves_no_work_undone():
    lost = changes(Verdict([CONFIRMED]), seen=ROW._replace(state="success"), state="success")

    assert lost == replace(NOTHING, new=[CONFIRMED], missing={WAIT: Missing(None, True)})
