"""What an acknowledgement covers: the incident as the person saw it, and nothing graver."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

from ti_watchdog.incident import Confidence, Incident, Status
from ti_watchdog.store.file import StateFile

# Kept among the checks' saved values, under a name that no check has.
FIRST_MET = "SELECT value FROM memory WHERE check_name = 'acknowledged' AND key = ?"
NOTE_FIRST_MET = "INSERT OR IGNORE INTO memory VALUES ('acknowledged', ?, ?)"
NOTED = "SELECT key FROM memory WHERE check_name = 'acknowledged'"
FORGET = "DELETE FROM memory WHERE check_name = 'acknowledged' AND key = ?"


class Level(IntEnum):
    """How grave an incident is. The names, in lower case, are public and stored."""

    SUSPECTED = 1
    RECORD_ONLY = 2
    CONFIRMED = 3

    @classmethod
    def when(cls, *, is_suspected: bool, is_record_only: bool) -> "Level":
        if is_suspected:
            return cls.SUSPECTED
        return cls.RECORD_ONLY if is_record_only else cls.CONFIRMED

    @classmethod
    def of(cls, incident: Incident) -> "Level":
        return cls.when(
            is_suspected=incident.confidence is Confidence.SUSPECTED,
            is_record_only=incident.outcome == "record_only",
        )


def entry_for(incident: Incident) -> str:
    """The entry of the settings that covers it as it is now."""
    occurrence = f":{incident.occurrence}" if incident.occurrence > 1 else ""
    return f"{incident.id}{occurrence}:{Level.of(incident).name.lower()}"


class AcknowledgedList:
    """The setting `incidents.acknowledged`, whose entries are `ID[:OCCURRENCE][:LEVEL]`.

    An entry without a level takes the one that the incident had when the state first held both.
    """

    def __init__(self, entries: Iterable[str], file: StateFile | None) -> None:
        self._file = file
        self._levels: defaultdict[str, set[Level | None]] = defaultdict(set)
        for entry in entries:
            incident_id, *rest = entry.split(":")
            level = Level[rest.pop().upper()] if rest and not rest[-1].isdigit() else None
            self._levels[_key(incident_id, int(rest[0]) if rest else 1)].add(level)

    @property
    def ids(self) -> set[str]:
        return {key.partition(":")[0] for key in self._levels}

    def meet(self, connection: sqlite3.Connection, incident: Incident) -> bool:
        """Whether an entry covers an incident that is stored, or about to be."""
        key, level = _key(incident.id, incident.occurrence), Level.of(incident)
        if None in self._levels.get(key, ()):
            connection.execute(NOTE_FIRST_MET, (key, json.dumps(level.name.lower())))
        return self._covers(key, level, level)

    def forget_removed(self, connection: sqlite3.Connection) -> None:
        """An entry that is taken out, and later written again, is a new one."""
        for (key,) in connection.execute(NOTED).fetchall():
            if None not in self._levels.get(key, ()):
                connection.execute(FORGET, (key,))

    def would_be_acknowledged(
        self, incident_id: str, stored: Incident | None, missing_as: Level | None
    ) -> bool:
        """What the daemon would say, either way, of a row that is missing so, or is back."""
        level = missing_as or Level.SUSPECTED
        if stored is None:
            return self._covers(_key(incident_id, 1), level, level)
        if stored.status is Status.RESOLVED and missing_as:
            return self._covers(_key(incident_id, stored.occurrence + 1), level, level)
        before = Level.of(stored)
        if stored.acknowledgement and level <= before:
            return True
        return self._covers(_key(incident_id, stored.occurrence), max(level, before), before)

    def _covers(self, key: str, level: Level, unless_met_before: Level) -> bool:
        return any(
            level <= (named or self._first_met(key) or unless_met_before)
            for named in self._levels.get(key, ())
        )

    def _first_met(self, key: str) -> Level | None:
        rows = self._file.query(FIRST_MET, (key,)) if self._file else []
        return Level[json.loads(rows[0][0]).upper()] if rows else None


def _key(incident_id: str, occurrence: int) -> str:
    """An entry covers one occurrence, so that an old entry cannot silence a new loss."""
    return f"{incident_id}:{occurrence}"
