"""Weighs the witnesses against Airflow's deliberate deletes, and names what removed a lost row."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from ti_watchdog.incident import Confidence
from ti_watchdog.metadb.dag_runs import UNMAPPED
from ti_watchdog.vanished.detect.case import Case
from ti_watchdog.vanished.detect.excuses import doubt_of_a_new_id, find_excuse
from ti_watchdog.vanished.detect.expected import Claim, Claims, Doubt, Unjudged
from ti_watchdog.vanished.detect.memory import was_made_anew
from ti_watchdog.vanished.evidence import Cause, Removal, Witness
from ti_watchdog.vanished.model import Indexes, Key, indexes_of

SEEN = Claim(Witness.MEMORY, "The row was there at the last poll.")
SEEN_EARLIER = Claim(Witness.MEMORY, "The row was there at a recent poll.")
MADE_ANEW = Claim(Witness.MEMORY, "The row has a new id, and no retry or clear accounts for it.")
LOGGED = Claim(Witness.RESIDUE, "The log has events of this row.")
ARCHIVED = Claim(Witness.RESIDUE, "Earlier tries of this row survive.")
TRIGGER_GONE = Claim(Witness.RESIDUE, "The trigger that it was deferred on is gone too.")
VERSION_DELETED = "The run's DAG version was deleted. On Airflow 3.0 that deletes its rows too."
CLEANED_SINCE = "A db clean ran after the row deferred, and may have deleted its trigger."
LOG_TOO_LONG = "its DAG logged too much during the run to search it all, before Airflow 2.10"

# A clean-up that began longer than this before a loss is at most a possible cause.
CLEAN_UP_REACH = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Loss:
    key: Key
    confidence: Confidence
    cause: Cause
    witnesses: tuple[Witness, ...]
    reasons: tuple[str, ...]
    possible_clean_up: datetime | None = None


@dataclass(slots=True)
class Verdict:
    losses: list[Loss] = field(default_factory=list)
    made_anew: list[Loss] = field(default_factory=list)
    """Lost, and created again by the scheduler, between two polls."""
    explained: dict[Key, Removal] = field(default_factory=dict)
    unjudged: str | None = None


def judge(case: Case, reported: Collection[Key] = (), suspected: Collection[Key] = ()) -> Verdict:
    """`reported` holds the keys under which missing rows are known, the `suspected` among them."""
    verdict = Verdict(unjudged=case.expectation.unjudged)
    if case.log_unread_until and _depends_on_the_log(case):
        verdict.unjudged = LOG_TOO_LONG
    verdict.explained = dict.fromkeys(case.difference.expanded, Removal.EXPANSION)
    verdict.explained |= dict.fromkeys(case.difference.collapsed, Removal.SUPERSEDED)
    for key, claims in sorted(_gather_claims(case, reported, suspected).items()):
        match find_excuse(case, key):
            case Removal() as removal:
                verdict.explained[key] = removal
            case Unjudged(reason):
                verdict.unjudged = reason
            case doubt:
                verdict.losses.append(_loss(case, key, claims, doubt))
    for key in case.difference.replaced:
        archived = None if case.archived is None else case.archived.get(key, ())
        if (old := case.remembered(key)) and was_made_anew(old, case.history.get(key, 0), archived):
            verdict.made_anew.append(_loss(case, key, [MADE_ANEW], doubt_of_a_new_id(case, key)))
    return verdict


def lacks_row(key: Key, indexes: Indexes) -> bool:
    """A placeholder and map indexes stand in for each other."""
    held = indexes.get((key.task_id, key.iteration))
    return not held or not (
        key.map_index in held or key.map_index == UNMAPPED or held == {UNMAPPED}
    )


def _depends_on_the_log(case: Case) -> bool:
    claimed = {key.task_id for key in case.expectation.claims}
    return not case.structure.names_every_task or not case.expectation.undecided <= claimed


def _gather_claims(case: Case, reported: Collection[Key], suspected: Collection[Key]) -> Claims:
    indexes = case.indexes
    loops = {key.task_id for key in case.rows if key.iteration}
    loops |= {key.task_id for key in case.expectation.claims if key.iteration}
    claims: Claims = {}
    logged = {key: each[-1].at for key, each in case.events.items() if key.task_id not in loops}
    archived = {key: each[-1].archived_at for key, each in (case.archived or {}).items()}
    for key in case.difference.gone:
        is_fresh = not case.recollection or case.seen_at(key) == case.recollection.seen_at
        claims[key] = [SEEN if is_fresh else SEEN_EARLIER]
    for traces, claim in ((logged, LOGGED), (archived, ARCHIVED)):
        for key, trace_at in traces.items():
            if lacks_row(key, indexes) and not _is_outdated(case, key, trace_at):
                claims.setdefault(key, []).append(claim)
    # A suspected index may never have existed, so it stands for its task only if no other does.
    sure = set(reported) - set(suspected)
    witnessed = indexes_of(suspected) | indexes_of((*claims, *sure))
    for key, structural in case.expectation.claims.items():
        claims.setdefault(key, []).extend(structural)
    seen = (key for key in case.difference.gone if key.map_index != UNMAPPED)
    known = indexes_of(suspected) | indexes_of(seen) | indexes_of(sure)
    for task, claimed in indexes_of(claims).items():
        if task not in indexes:
            had = _indexes_it_had(claimed, witnessed.get(task, set()), known.get(task, set()))
            _move_claims(claims, task, claimed - had, had)
    return claims


def _is_outdated(case: Case, key: Key, trace_at: datetime | None) -> bool:
    """Whether the index had given way to a new placeholder by the time we saw the task."""
    if not case.recollection or case.remembered(key) or not trace_at:
        return False
    was_placeholder = case.remembered(key._replace(map_index=UNMAPPED)) is not None
    return was_placeholder and trace_at < case.recollection.keys_read_at


def _indexes_it_had(claimed: set[int], witnessed: set[int], known: set[int]) -> set[int]:
    """A task with no row left lost either its placeholder or its indexes, never both."""
    if known:  # It has not grown since it was seen or reported, whatever its producer returns.
        return known if known == {UNMAPPED} else witnessed - {UNMAPPED}
    if claimed == {UNMAPPED, 0}:
        return {0}  # An expansion to one row only renames it, which no fingerprint shows.
    return {UNMAPPED} if {UNMAPPED} in (claimed, witnessed) else claimed - {UNMAPPED}


def _move_claims(claims: Claims, task: tuple[str, int], wrong: set[int], right: set[int]) -> None:
    task_id, iteration = task
    moved = {claim for index in wrong for claim in claims.pop(Key(task_id, index, iteration))}
    for index in right if moved else ():
        claims.setdefault(Key(task_id, index, iteration), []).extend(sorted(moved))


def _loss(case: Case, key: Key, claims: list[Claim], doubt: Doubt | None) -> Loss:
    if case.lost_trigger(key):
        claims = [*claims, TRIGGER_GONE]
    is_confirmed = doubt is None and any(claim.is_certain for claim in claims)
    reasons = [claim.reason for claim in claims] + ([doubt.reason] if doubt else [])
    cause, possible_clean_up = _causes(case, key)
    if possible_clean_up:
        reasons.append(CLEANED_SINCE)
    if cause is Cause.UNKNOWN and case.run.has_lost_its_version:
        reasons.append(VERSION_DELETED)
    return Loss(
        key,
        Confidence.CONFIRMED if is_confirmed else Confidence.SUSPECTED,
        cause,
        tuple(each for each in Witness if any(claim.witness is each for claim in claims)),
        tuple(dict.fromkeys(reasons)),
        possible_clean_up,
    )


def _causes(case: Case, key: Key) -> tuple[Cause, datetime | None]:
    """The likely one, and when a `db clean` began that may have deleted the trigger instead."""
    deferred_at = _deferred_since(case, key)
    if deferred_at is None:
        return Cause.UNKNOWN, None
    since, lost_by = deferred_at, case.run.ended_at
    if seen_at := case.seen_at(key):
        since, lost_by = max(since, seen_at - CLEAN_UP_REACH), case.now
    clean_ups = [at for at in case.traces.clean_ups if since <= at <= (lost_by or case.now)]
    if not clean_ups or _older_trigger_survives(case, key, deferred_at):
        return Cause.TRIGGER_CASCADE, None
    if lost_by and lost_by - max(clean_ups) <= CLEAN_UP_REACH:
        return Cause.DB_CLEAN_CASCADE, None
    # Nothing dates the loss: it came with the deferral, or with the clean-up.
    return Cause.TRIGGER_CASCADE, max(clean_ups)


def _older_trigger_survives(case: Case, key: Key, deferred_at: datetime) -> bool:
    """`db clean` takes triggers by age, in every DAG, so it would have taken that one too."""
    if (first := case.traces.first_trigger) is None:
        return False
    if trigger_id := case.lost_trigger(key):
        return first.id < trigger_id
    return first.at is not None and first.at < deferred_at


def _deferred_since(case: Case, key: Key) -> datetime | None:
    """The earliest that its last deferral can have begun. None if it did not go with a trigger."""
    row = case.remembered(key)
    if row and row.trigger_id in case.traces.surviving_triggers:
        return None
    events = list(case.events_of(key))
    while key in case.rows and events and events[-1].name != "deferred":
        events.pop()  # These are the new row's.
    if events and events[-1].name == "deferred":
        return events[-1].at
    # Some releases log `running` and the final state, but no deferral.
    has_ended = bool(events) and events[-1].name != "running"
    return case.born_at if case.lost_trigger(key) and not has_ended else None
