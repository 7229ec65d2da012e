"""One run to recover, and what a fresh look at the database makes of it."""

import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

from ti_watchdog.errors import LockedError, OverLimitError, UnreachableError
from ti_watchdog.incident import Work
from ti_watchdog.metadb.batches import finish
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.recovery.notes import Note, UnderWay
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.detect.case import NOT_STARTED, Case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.planner import plan_run
from ti_watchdog.vanished.plan.steps import Decisions, Plan, ToMend, as_meant, left_alone
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.reconcile import Changes, Missing, Reported, reconcile
from ti_watchdog.vanished.report.aftermath import Aftermath
from ti_watchdog.vanished.report.incidents import damage_of
from ti_watchdog.vanished.report.work import Works, WorkState

RETRY_PAUSES_SECONDS = (1, 5)
NEVER = timedelta.max


@dataclass(frozen=True)
class Look:
    """The run as one read of the database shows it, and the plan that follows from that."""

    aftermath: Aftermath
    back: Mapping[Key, WorkState]
    only_marked: Set[Key]
    """Successful only because the run was marked so."""
    damage: ToMend

    @property
    def case(self) -> Case:
        return self.aftermath.case

    @property
    def lost(self) -> Set[Key]:
        return self.damage.lost

    @property
    def is_settled(self) -> bool:
        is_done = all(state.work is Work.DONE for state in self.back.values())
        has_steps_left = self.damage.is_under_way and self.plan.steps
        return is_done and not (self.lost or self.only_marked or has_steps_left)

    @cached_property
    def plan(self) -> Plan:
        return plan_run(self.damage)


@dataclass(frozen=True, slots=True)
class RunToRecover:
    run: RunRef
    reported: Reported
    """What the daemon and the notes know, and the database may no longer show."""
    keys: frozenset[Key]
    """The rows to bring back. Other missing rows are acknowledged, or only suspected."""
    decisions: Decisions
    is_marked_successful: bool = False
    under_way: UnderWay | None = None

    @property
    def note(self) -> Note:
        return Note(self.run, self.keys, self.is_marked_successful, self.under_way)

    def look_at(self, case: Case, announced: Set[Key] = frozenset()) -> Look:
        changes, decisions = changes_in(case, self.reported), self.decisions
        under_way = self.under_way or UnderWay({}, {})
        has_paused = _is_still_paused(case, under_way)
        waiting = {key.task_id for key in self.keys if _waits(case, key)}
        # A choice is for one start. It is known to be unspent only while nothing can have run.
        earlier = {
            (self.run.dag_id, task): each
            for task, each in under_way.decisions.items()
            if has_paused or task in waiting
        }
        decisions = replace(decisions, answers={**earlier, **decisions.answers})
        records = {key for key, each in changes.missing.items() if each.is_record_only}
        owed = {key: state for key, state in under_way.marks.items() if _waits(case, key)}
        put_back = {key: owed[key] for key in owed.keys() - self.keys}
        works = Works(as_meant(case, put_back), left_alone(case, decisions))
        returned = sorted(self.keys & changes.back.keys())
        back = {key: works.of(key, changes.back[key]) for key in returned}
        marked = case.rows.items() if self.is_marked_successful else ()
        only_marked = {key for key, row in marked if row.state == "success" and not row.try_number}
        only_marked -= under_way.marks.keys()
        aftermath = Aftermath(case, changes.missing, changes.undone)
        damage = damage_of(aftermath, (self.keys & changes.missing.keys()) - records, records, back)
        damage = replace(
            damage,
            back=damage.back | only_marked,
            to_redo=damage.to_redo | only_marked,
            decisions=decisions,
            announced=announced,
            is_under_way=self.under_way is not None,
            owed=owed,
            put_back=put_back,
            has_paused=has_paused,
        )
        return Look(aftermath, back, only_marked, damage)

    def with_note(self, note: Note | None) -> "RunToRecover":
        is_marked = bool(note and note.is_marked_successful)
        return replace(self, is_marked_successful=is_marked, under_way=note and note.under_way)

    def remembering(self, case: Case) -> "RunToRecover":
        """With its rows known, so that each is followed when it is back, or is lost once more."""
        changes = changes_in(case, self.reported)
        back = {key: Missing(None, had_finished) for key, had_finished in changes.back.items()}
        missing = {**back, **changes.missing}
        return replace(self, reported=replace(self.reported, missing=missing))


def _is_still_paused(case: Case, under_way: UnderWay) -> bool:
    """If the run has started since we may have unpaused the DAG, a pause is someone else's."""
    has_not_started = under_way.start_at_unpause in (None, iso(case.run.start_date) or "")
    return under_way.has_paused and case.dag.is_paused and has_not_started


def _waits(case: Case, key: Key) -> bool:
    return key in case.rows and case.rows[key].state in NOT_STARTED


def changes_in(case: Case, reported: Reported) -> Changes:
    """The daemon's own reasoning, so that the two agree on what is lost."""
    return reconcile(case, reported.judge(case), reported, (), NEVER, case.now)


def read_case(database: MetadataDatabase, reader: CaseReader, run: RunRef) -> Case | None:
    """None if the run has been deleted. One hiccup of the database must not end a long command."""
    for pause in RETRY_PAUSES_SECONDS:
        try:
            return _read_case(database, reader, run)
        except (LockedError, OverLimitError, UnreachableError):
            time.sleep(pause)
    return _read_case(database, reader, run)


def _read_case(database: MetadataDatabase, reader: CaseReader, run: RunRef) -> Case | None:
    with database.reading() as source:
        return finish(reader.read_case(source, run))
