"""The check for orphaned triggers: opens an incident once a condition outlasts its grace.

Some polls also take reviews: the dearer looks at deferrals that do not move, and at asset watchers.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from ti_watchdog.checks import Findings, StoredState, batched, polls_per_review
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import DatabaseError, OverLimitError
from ti_watchdog.incident import Confidence, Incident, Kind
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.schema import Release, identify_release
from ti_watchdog.triggers.detector import (
    Identity,
    Orphan,
    Triggerers,
    find_orphans,
    longest_gap,
    worth_reporting,
)
from ti_watchdog.triggers.incidents import (
    cleared,
    grace_of,
    orphan_id,
    orphan_incident,
    with_details,
)
from ti_watchdog.triggers.metrics import (
    DEFERRED,
    HEARTBEAT_AGE,
    OLDEST_DEFERRAL,
    OLDEST_RESUMED,
    UNASSIGNED,
)
from ti_watchdog.triggers.model import Doubt, OrphanCause, Stillness, Survey, WaitReason
from ti_watchdog.triggers.queries import fetch, survey
from ti_watchdog.triggers.stalls import Progress, StallFinder, oldest_resumed
from ti_watchdog.triggers.unstartable import UnstartableFinder
from ti_watchdog.triggers.watchers import WatcherFinder, WatcherReview

OF_DEFERRALS = frozenset(
    (OrphanCause.NO_DAG_VERSION, OrphanCause.TASK_NOT_IN_DAG_VERSION, OrphanCause.STALLED_TRIGGERER)
)
REVIEWED_CAUSES = OF_DEFERRALS | {OrphanCause.WATCHER_WITHOUT_TRIGGER}

# While we could not see, Airflow often could not act, so such a gap counts as this many polls.
LONGEST_GAP_IN_POLLS = 3
CHECK_NAME = "triggers"
RELEASE_KEY, HABITS_KEY = "airflow_release", "triggerers"


@dataclass(frozen=True, slots=True)
class Review:
    at: datetime
    orphans: list[Orphan]
    oldest_resumed: datetime | None
    is_complete: bool
    """If not, there may be more orphans, and the next review reads on."""


class Reviewer:
    def __init__(self, database: MetadataDatabase, settings: Settings) -> None:
        self._database = database
        self._release = settings.airflow.release
        self.progress = Progress(longest_gap(settings))
        self._unstartable = UnstartableFinder()
        self._stalls = StallFinder(settings.triggers, self.progress)

    def review(self, survey: Survey) -> Review:
        with self._database.reading() as source:
            resumed_at = oldest_resumed(source)
            release = identify_release(source.schema, self._release)
            orphans, is_complete = self._unstartable.find(source, survey, release)
            if is_complete:
                unstartable = {each.trigger_id for each in orphans}
                stalls, is_complete = self._stalls.find(source, survey, unstartable)
                orphans += stalls
        return Review(survey.now, orphans, resumed_at, is_complete)


Result = TypeVar("Result", Review, WatcherReview)


class Pace(Generic[Result]):
    """Reviews on some polls, and carries the last result through the others."""

    def __init__(self, settings: Settings) -> None:
        self._polls_per_review = polls_per_review(settings.poll.interval)
        self._polls_left = 0
        self.last: Result | None = None
        self.error: DatabaseError | None = None
        """Why the last one failed."""

    def take_if_due(self, take: Callable[[], Result]) -> Result | None:
        self._polls_left -= 1
        if self._polls_left > 0:
            return None
        self._polls_left = self._polls_per_review
        try:
            review = take()
        except DatabaseError as error:
            self.error = error
            if not isinstance(error, OverLimitError):  # A read that is too dear must stay rare.
                self._polls_left = 0
            return None
        known = {each.identity for each in self.last.orphans} if self.last else set()
        if not review.is_complete or any(each.identity not in known for each in review.orphans):
            self._polls_left = 0  # To read on, or for the second sighting.
        self.last, self.error = review, None
        return review


class Reviews:
    """Each kind has its own pace, so that one which fails or reads on does not hold the other."""

    def __init__(self, database: MetadataDatabase, settings: Settings) -> None:
        self._reviewer, self._finder = Reviewer(database, settings), WatcherFinder(database)
        self._of_deferrals: Pace[Review] = Pace(settings)
        self._of_watchers: Pace[WatcherReview] = Pace(settings)
        self._blind_spot: str | None = None
        self.fresh: dict[OrphanCause, datetime] = {}
        """The causes that this poll has reviewed, and when."""

    @property
    def error(self) -> DatabaseError | None:
        return self._of_deferrals.error or self._of_watchers.error

    def take_if_due(self, survey: Survey) -> Iterator[Findings]:
        self.fresh = {}
        self._reviewer.progress.note_endings(survey)
        if review := self._of_deferrals.take_if_due(lambda: self._reviewer.review(survey)):
            self.fresh |= dict.fromkeys(OF_DEFERRALS, review.at)
            age = _age(review.oldest_resumed, survey.now)
            yield Findings(readings={OLDEST_RESUMED: {(): age}})
        if watchers := self._of_watchers.take_if_due(self._finder.review):
            self.fresh[OrphanCause.WATCHER_WITHOUT_TRIGGER] = survey.now
            before, self._blind_spot = self._blind_spot, watchers.blind_spot
            if self._blind_spot not in (None, before):
                yield Findings(events=[("watchers_not_checked", {"reason": self._blind_spot})])

    def have_judged(self, stored: Incident) -> bool:
        """Whether it is known to be over if it is not listed."""
        deferrals, watchers = self._of_deferrals, self._of_watchers
        if stored.cause in OF_DEFERRALS:
            return bool(deferrals.last and deferrals.last.is_complete and not deferrals.error)
        if stored.cause == OrphanCause.WATCHER_WITHOUT_TRIGGER:
            return bool(watchers.last and watchers.last.has_judged(stored.dag_id))
        return True

    def orphans(self, survey: Survey) -> list[Orphan]:
        """Those of the last reviews that this poll does not show to be over."""
        watchers = self._of_watchers.last.orphans if self._of_watchers.last else []
        if (last := self._of_deferrals.last) is None:
            return watchers
        held = survey.held_by_undeferred

        def lasts(orphan: Orphan) -> bool:
            if orphan.stall is None:
                outlasts_the_deferral = orphan.cause is OrphanCause.TASK_NOT_IN_DAG_VERSION
                is_held = outlasts_the_deferral and orphan.trigger_id in held
                return is_held or orphan.trigger_id in survey.awaited
            job = orphan.stall.triggerer.id
            has_moved = self._reviewer.progress.has_ended_one(job, last.at)
            return job in survey.live_triggerers and not has_moved

        return [*filter(lasts, last.orphans), *watchers]


@dataclass(slots=True)
class _Sighting:
    incident_id: str
    first_at: datetime
    wait_reason: WaitReason | None
    seconds: float | None = None
    """How long it has been watched; None until it has been seen twice."""


def last_seen_release(store: StoredState) -> str | None:
    """An orphan's evidence names no release, and its links into Airflow need one."""
    release: str | None = store.saved(CHECK_NAME, RELEASE_KEY)
    return release


def _survey_orphans(
    database: MetadataDatabase, settings: Settings, triggerers: Triggerers
) -> tuple[Survey, list[Orphan], Release]:
    with database.snapshot() as snapshot:
        fetched = fetch(snapshot, triggerers.longest_silence, longest_gap(settings))
    found = triggerers.assess(survey(fetched))
    release = identify_release(snapshot.schema, settings.airflow.release)
    orphans = find_orphans(found, release.first >= (3, 4, 1))
    return found, list(orphans), release


class TriggerCheck:
    def __init__(self, database: MetadataDatabase, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._sightings: dict[Identity, _Sighting] = {}
        self._reported: dict[str, Confidence] | None = None
        self._last: Survey | None = None
        self._reviews = Reviews(database, settings)
        self._polled_at = time.monotonic()

    def poll(self, store: StoredState) -> Iterator[Findings]:
        if self._reported is None:
            self._reported = store.unresolved(Kind.ORPHANED)
        reported = self._reported
        habits = store.saved(CHECK_NAME, HABITS_KEY) or {}
        triggerers = Triggerers(self._settings, habits, self._last)
        found, orphans, release = _survey_orphans(self._database, self._settings, triggerers)
        self._last = found
        yield _readings(found, orphans)
        if triggerers.habits != habits:
            has_lost_one = bool(habits.keys() - triggerers.habits.keys())
            yield Findings(save={HABITS_KEY: triggerers.habits}, rests_on_absence=has_lost_one)
        if str(release) != last_seen_release(store):
            yield Findings(save={RELEASE_KEY: str(release)})
        yield from self._reviews.take_if_due(found)
        orphans = worth_reporting(orphans) + self._reviews.orphans(found)
        self._note(orphans, found.now)
        yield from self._resolve(store, reported, orphans)
        for batch in batched(each for each in orphans if self._is_due(each, reported)):
            with self._database.snapshot() as snapshot:
                detailed = with_details(snapshot, batch)
            incidents: list[Incident] = [
                orphan_incident(
                    each,
                    found,
                    self._settings.triggers,
                    self._sightings[each.orphan.identity].first_at,
                )
                for each in detailed
            ]
            yield Findings(incidents)
            reported |= {incident.id: incident.confidence for incident in incidents}
        if error := self._reviews.error:
            raise error.with_traceback(None)  # It lasts for some polls, and must not grow.

    def _resolve(
        self, store: StoredState, reported: dict[str, Confidence], orphans: list[Orphan]
    ) -> Iterator[Findings]:
        present = set()
        for orphan in orphans:
            incident_id = self._sightings[orphan.identity].incident_id
            # The page for a dead triggerer ends when another has taken all that it can.
            is_paging = reported.get(incident_id) is Confidence.CONFIRMED
            if not (is_paging and orphan.doubt is Doubt.MAY_BE_FULL):
                present.add(incident_id)
        for ids in batched(sorted(reported.keys() - present)):
            stored = list(filter(None, map(store.get, ids)))
            kept = {each.id for each in stored if not self._reviews.have_judged(each)}
            over = [cleared(each) for each in stored if each.id not in kept]
            yield Findings(over, rests_on_absence=bool(over))
            for incident_id in set(ids) - kept:
                del reported[incident_id]

    def _note(self, orphans: list[Orphan], now: datetime) -> None:
        longest = LONGEST_GAP_IN_POLLS * self._settings.poll.interval.total_seconds()
        elapsed = min(time.monotonic() - self._polled_at, longest)
        self._polled_at = time.monotonic()
        before, self._sightings = self._sightings, {}
        for orphan in orphans:
            sighting = before.get(orphan.identity)
            if sighting and sighting.wait_reason is orphan.wait_reason:
                sighting.seconds = (sighting.seconds or 0) + elapsed
            else:
                sighting = _Sighting(orphan_id(orphan), now, orphan.wait_reason)
            self._sightings[orphan.identity] = sighting

    def _is_due(self, orphan: Orphan, reported: dict[str, Confidence]) -> bool:
        sighting = self._sightings[orphan.identity]
        known = reported.get(sighting.incident_id)
        is_news = known is None or (known is Confidence.SUSPECTED and not orphan.is_only_suspected)
        if not is_news or sighting.seconds is None:
            return False
        grace = grace_of(orphan, self._settings.triggers)
        has_lasted = timedelta(seconds=sighting.seconds) >= grace
        if orphan.cause not in REVIEWED_CAUSES:
            return has_lasted
        if (reviewed_at := self._reviews.fresh.get(orphan.cause)) is None:
            return False  # It is only remembered, and may have been mended since.
        if orphan.stall:
            return orphan.stall.stillness is Stillness.SHOWN
        changed_at = orphan.row.updated_at if orphan.row and not orphan.doubt else None
        if orphan.watcher:
            changed_at = orphan.watcher.missing_since
        return has_lasted or (changed_at is not None and reviewed_at - changed_at >= grace)


def _age(moment: datetime | None, now: datetime) -> float:
    return max((now - (moment or now)).total_seconds(), 0)


def _readings(found: Survey, orphans: list[Orphan]) -> Findings:
    waiting = Counter(orphan.wait_reason for orphan in orphans)
    ages = found.heartbeat_ages
    return Findings(
        readings={
            DEFERRED: {(): found.deferred},
            OLDEST_DEFERRAL: {(): _age(found.oldest_deferral, found.now)},
            HEARTBEAT_AGE: {(component,): max(age, 0) for component, age in ages.items()},
            UNASSIGNED: {(reason.value,): waiting[reason] for reason in WaitReason},
        }
    )


def audit_triggers(
    database: MetadataDatabase, settings: Settings, note: Callable[[str], object] = lambda _: None
) -> Iterator[Incident]:
    """The triggers that are orphaned now, judged from one look."""
    found, orphans, _ = _survey_orphans(database, settings, Triggerers(settings))
    yield from _incidents(database, settings, found, worth_reporting(orphans))
    reviewer = Reviewer(database, settings)
    while not (review := reviewer.review(found)).is_complete:
        pass
    reviewed = [
        each
        for each in review.orphans
        if not (each.stall and each.stall.stillness is Stillness.TOO_SHORT)
    ]
    yield from _incidents(database, settings, found, reviewed)
    finder = WatcherFinder(database)
    while not (watchers := finder.review()).is_complete:
        pass
    if watchers.blind_spot:
        note(f"Not every asset watcher was checked: {watchers.blind_spot}.")
    yield from _incidents(database, settings, found, watchers.orphans)


def _incidents(
    database: MetadataDatabase, settings: Settings, found: Survey, orphans: list[Orphan]
) -> Iterator[Incident]:
    for batch in batched(orphans):
        with database.snapshot() as snapshot:
            detailed = with_details(snapshot, batch)
        for each in detailed:
            since = each.since(settings.triggers.heartbeat_limit)
            has_lasted = bool(
                since and found.now - since >= grace_of(each.orphan, settings.triggers)
            )
            yield orphan_incident(each, found, settings.triggers, found.now, has_lasted)


class OrphanAudit:
    """The orphans of an audit, with the totals that it adds up on the way."""

    def __init__(self) -> None:
        self.found: Counter[tuple[str, Confidence]] = Counter()
        """By cause and confidence."""
        self.error: DatabaseError | None = None
        """Kept for the end, so that the lost rows are still reported whole."""
        self.notes: list[str] = []
        """What it could not see."""

    @property
    def confirmed(self) -> int:
        return sum(count for key, count in self.found.items() if key[-1] is Confidence.CONFIRMED)

    def incidents(
        self, database: MetadataDatabase, settings: Settings, is_wanted: Callable[[str], bool]
    ) -> Iterator[Incident]:
        try:
            for incident in audit_triggers(database, settings, self.notes.append):
                if is_wanted(incident.dag_id or ""):
                    self.found[incident.cause or "", incident.confidence] += 1
                    yield incident
        except DatabaseError as error:
            self.error = error
