"""Finds the runs to recover: by an audit, in the daemon's state, and in the notes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import NamedTuple

from ti_watchdog.errors import OverLimitError, WatchdogError
from ti_watchdog.incident import Confidence, Incident, Kind, Status
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.schema import release_of_schema
from ti_watchdog.recovery.damaged_run import Look, RunToRecover, changes_in, read_case
from ti_watchdog.recovery.notes import Note
from ti_watchdog.recovery.side_effects import SideEffectReader
from ti_watchdog.store import search
from ti_watchdog.store.damage import damaged_runs
from ti_watchdog.store.lifecycle import AcknowledgedList, Level
from ti_watchdog.store.store import Store
from ti_watchdog.vanished.audit import Scan
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.evidence import as_loss
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.plan.steps import Choice, Decisions, Plan, Unpause, named
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.read.rows import UNREAD, why_unread
from ti_watchdog.vanished.reconcile import Missing, Reported
from ti_watchdog.vanished.report.aftermath import StartedRun
from ti_watchdog.vanished.report.incidents import loss_id
from ti_watchdog.vanished.watch.run import load_reported, load_runs
from ti_watchdog.words import moment

ACKNOWLEDGED, SUSPECTED, OLDER, UNJUDGED = "acknowledged", "suspected", "older", "unjudged"
RUN_IS_GONE = "The run has been deleted, but an interrupted `recover` has left its DAG paused."
UNDATED = datetime.max.replace(tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Wanted:
    ids: Sequence[str]
    """Incident ids, or their starts. A named loss counts even if acknowledged or suspected."""
    since: datetime | None
    dag_glob: str
    run_id: str | None
    decisions: Decisions = field(default_factory=Decisions)
    has_stored_of_any_age: bool = False
    """`since` does not hold for the damaged runs that the daemon's state lists."""

    def has_dag(self, dag_id: str) -> bool:
        return fnmatchcase(dag_id, self.dag_glob)

    def has(self, run: RunRef) -> bool:
        return self.has_dag(run.dag_id) and self.run_id in (None, run.run_id)


class Found(NamedTuple):
    """A damaged run as it is shown. It keeps none of the run's rows, as there may be many runs."""

    damaged: RunToRecover
    plan: Plan
    seen_at: datetime
    incident_ids: Sequence[str] = ()
    records: Sequence[Key] = ()
    started_runs: Sequence[StartedRun] = ()
    later_runs: Sequence[str] = ()
    waited_for: Mapping[Key, str] = {}
    """By lost row that had begun, as far as it is known."""
    task_ids: Collection[str] = ()
    logical_date: datetime | None = None
    is_active: bool = False
    is_settled: bool = False
    is_noted: bool = True
    """An earlier `recover` began to mend it."""
    obstacle: str | None = None
    """Why this command may not carry the plan out."""
    lacks_permissions: bool = False

    @property
    def refused(self) -> str | None:
        return self.plan.refused or self.obstacle

    @property
    def has_steps(self) -> bool:
        return bool(self.plan.steps and not self.refused)


class Survey:
    def __init__(
        self,
        database: MetadataDatabase,
        reader: CaseReader,
        store: Store | None,
        notes: Iterable[Note],
        acknowledged: Collection[str],
        wanted: Wanted,
    ) -> None:
        self._database, self._reader, self._store = database, reader, store
        self._notes = {note.run: note for note in notes}
        self._listed = AcknowledgedList(acknowledged)
        self._wanted = wanted
        self._matches: dict[str, set[str]] = {each.strip().lower(): set() for each in wanted.ids}
        self._side_effects = SideEffectReader(database)
        self._gone: list[Note] = []
        stored = damaged_runs(store) if store and wanted.has_stored_of_any_age else ()
        self._of_any_age = {run.group for run in stored}
        self.left_out: Counter[str] = Counter()
        """Losses that are `ACKNOWLEDGED` or `SUSPECTED`, and runs for any other reason."""

    def run(
        self, on_progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[Found]:
        found = [each for case in self._cases(on_progress) if (each := self._consider(case))]
        for prefix, ids in self._matches.items():
            if len(ids) > 1:
                raise WatchdogError(f"more than one loss starts with {prefix}: give more of the id")
            if not ids:
                self._require_a_stored_loss(prefix)
        found += map(self._only_to_unpause, self._gone)
        # A DAG that was left paused comes first. One with a run that may have to be waited for
        # comes last, so as not to hold up the rest. A DAG's runs go in the order of their dates.
        busy = {each.plan.run.dag_id for each in found if each.is_active}
        return sorted(
            found,
            key=lambda each: (
                not each.damaged.note.has_paused,
                each.plan.run.dag_id in busy,
                each.plan.run.dag_id,
                each.logical_date or UNDATED,
                each.plan.run.id,
            ),
        )

    def again(self, found: Found, decisions: Decisions) -> Found:
        """Its plan under other decisions."""
        case = read_case(self._database, self._reader, found.plan.run)
        damaged = replace(found.damaged, decisions=decisions)
        return self._described(damaged, damaged.look_at(case), found.is_noted) if case else found

    def left_paused(self, found: Iterable[Found]) -> list[RunRef]:
        """The runs for which a `recover` has paused a DAG, and that this one does not take."""
        taken = {each.plan.run for each in found}
        return [run for run, note in self._notes.items() if note.has_paused and run not in taken]

    def _only_to_unpause(self, note: Note) -> Found:
        damaged = RunToRecover(note.run, Reported({}, set(), ""), note.keys, self._wanted.decisions)
        with self._database.reading() as source:
            release, now = release_of_schema(source.schema), source.now
        plan = Plan(run=note.run, release=release, steps=(Unpause(),), cautions=(RUN_IS_GONE,))
        return Found(damaged.with_note(note), plan, now)

    def _cases(self, on_progress: Callable[[int, int], None]) -> Iterator[Case]:
        wanted, done = self._wanted, 0
        followed = load_runs(self._store) if self._store else ()
        known = {*self._notes, *(run.ref for run in followed if run.is_followed)}
        for step in Scan(self._database, self._reader, wanted.since, wanted.has_dag).steps():
            done += step.runs
            on_progress(done, step.runs_in_all)
            for run, reason in step.unjudged:
                self.left_out[reason if reason in UNREAD else UNJUDGED] += wanted.has(run)
            if step.judged and wanted.has((case := step.judged[0]).run.ref):
                known.discard(case.run.ref)
                yield case
        for run in sorted(filter(wanted.has, known)):
            try:
                if other := read_case(self._database, self._reader, run):
                    yield other
                elif (note := self._notes.get(run)) and note.has_paused:
                    self._gone.append(note)
            except OverLimitError as error:
                self.left_out[why_unread(error)] += 1

    def _consider(self, case: Case) -> Found | None:
        run, note = case.run.ref, self._notes.get(case.run.ref)
        reported = self._reported(run, note)
        changes = changes_in(case, reported)
        ids = {key: loss_id(run, key) for key in (*changes.missing, *changes.back)}
        chosen = {key for key, each in ids.items() if self._is_named(each)}
        if self._wanted.ids and not chosen:
            return None
        suspected = {key for key, each in changes.missing.items() if each.suspected_since}
        unnoted = changes.back.keys() - (note.keys if note else ())
        suspected |= {key for key in unnoted if self._was_never_confirmed(ids[key])}
        suspected -= chosen
        acknowledged = {
            key
            for key in ids.keys() - chosen
            if self._listed.would_be_acknowledged(
                ids[key], self._stored(ids[key]), _level(changes.missing.get(key))
            )
        }
        keys = frozenset(ids.keys() - suspected - acknowledged)
        damaged = RunToRecover(run, reported, keys, self._wanted.decisions)
        damaged = damaged.with_note(note).remembering(case)
        look = damaged.look_at(case)
        if not (chosen or damaged.under_way) and self._is_older(case):
            self.left_out[OLDER] += not look.is_settled
            return None
        self.left_out[ACKNOWLEDGED] += len(acknowledged & changes.missing.keys())
        self.left_out[SUSPECTED] += len((suspected - acknowledged) & changes.missing.keys())
        if look.is_settled and not (look.damage.records & keys or chosen or note):
            return None
        return self._described(damaged, look, note is not None)

    def _described(self, damaged: RunToRecover, look: Look, is_noted: bool) -> Found:
        case, plan = look.case, self._with_doubts(look)
        later_runs, cautions = self._side_effects.read(case, plan)
        return Found(
            damaged,
            replace(plan, cautions=(*cautions, *plan.cautions)),
            case.now,
            incident_ids=sorted(loss_id(damaged.run, key) for key in damaged.keys),
            records=sorted(look.damage.records & damaged.keys),
            started_runs=look.aftermath.started_runs(),
            later_runs=later_runs,
            waited_for={
                each.key: self._what_it_waited_for(case, each)
                for each in plan.choices
                if each.key in look.lost
            },
            task_ids=(case.dag.newer.tasks if case.dag.newer else case.tasks).keys(),
            logical_date=case.run.logical_date,
            is_active=case.run.is_active,
            is_settled=look.is_settled,
            is_noted=is_noted,
        )

    def _what_it_waited_for(self, case: Case, choice: Choice) -> str:
        """Its trigger went with its row, so this is pieced together from what is left."""
        run, key = case.run.ref, choice.key
        stored = self._stored(loss_id(run, key))
        evidence = as_loss(stored).evidence if stored else None
        last_try, seen = case.surroundings.last_tries.get(key), evidence and evidence["last_seen"]
        if last_try and last_try.deferred_at:
            parts = [f"It deferred at {moment(last_try.deferred_at)} UTC."]
        elif seen and seen["state"]:
            parts = [f"It was last seen {seen['state']} at {moment(seen['at'])} UTC."]
        else:
            parts = []
        remembered = evidence.get("trigger_class") if evidence else None
        if other := case.surroundings.triggered.get(key.task_id):
            parts.append(f"It triggered {other}, whose state is {other.state}.")
        elif trigger := remembered or self._side_effects.trigger_class(run.dag_id, key.task_id):
            parts.append(f"This task defers on {trigger}.")
        else:
            parts.append("What it waited for was deleted with it.")
        return " ".join([*parts, "Its log file names the job."])

    def _with_doubts(self, look: Look) -> Plan:
        """The daemon may have seen how far a row had come, though the database does not show it."""
        plan = look.plan

        def may_have_finished(key: Key) -> bool:
            if stored := self._stored(loss_id(plan.run, key)):
                return as_loss(stored).evidence.get("had_finished", False) is None
            return look.case.may_have_succeeded(key)

        if not (unknown := list(filter(may_have_finished, plan.lost))):
            return plan
        doubt = (
            f"Airflow has logged too little to show whether {named(unknown)} had finished. "
            "Look at the task's own log first, if it must not run twice."
        )
        return replace(plan, cautions=(doubt, *plan.cautions))

    def _reported(self, run: RunRef, note: Note | None) -> Reported:
        reported = load_reported(self._store, run) if self._store else Reported({}, set(), "")
        noted = dict.fromkeys(note.keys if note else (), Missing(None, False))
        return replace(reported, missing={**reported.missing, **noted})

    def _is_older(self, case: Case) -> bool:
        since, ended = self._wanted.since, case.run.ended_at
        is_older = bool(since and ended and ended < since)
        return is_older and case.run.ref.group not in self._of_any_age

    def _was_never_confirmed(self, incident_id: str) -> bool:
        stored = self._stored(incident_id)
        return stored is not None and stored.confidence is Confidence.SUSPECTED

    def _is_named(self, incident_id: str) -> bool:
        prefixes = [each for each in self._matches if each and incident_id.startswith(each)]
        for prefix in prefixes:
            self._matches[prefix].add(incident_id)
        return bool(prefixes)

    def _stored(self, incident_id: str) -> Incident | None:
        return self._store.get(incident_id) if self._store else None

    def _require_a_stored_loss(self, prefix: str) -> None:
        """A loss that is mended, or whose run is gone, leaves nothing to do."""
        if not self._store:
            raise WatchdogError(
                f"no lost row of these runs has the id {prefix}: "
                "give the daemon's --state-dir, or an earlier --since"
            )
        incident = search.by_prefix(self._store, prefix)
        if incident.kind is not Kind.VANISHED:
            raise WatchdogError(f"{incident.id} is not a lost task instance")
        if incident.status is not Status.RESOLVED:
            raise WatchdogError(
                f"the run of {incident.id} is not in this database, or --dag or --run leaves it out"
            )


def _level(missing: Missing | None) -> Level | None:
    if missing is None:
        return None
    return Level.when(
        is_suspected=bool(missing.suspected_since), is_record_only=missing.is_record_only
    )
