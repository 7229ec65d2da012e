"""The memory witness: the row was there, and now it is not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ti_watchdog.metadb.batches import FIELD, RECORD
from ti_watchdog.metadb.dag_runs import NO_STATE, UNMAPPED
from ti_watchdog.vanished.model import ArchivedTry, Key, NewId, Row, Rows, indexes_of, unpack_rows

# A retry or a clear gives the row a new id and one of these states, and keeps its try number.
BETWEEN_TRIES = (NO_STATE, "up_for_retry", "restarting")
# The end of a packed row: index 0, the iteration and the task
FIRST_INDEX = re.compile(f"{FIELD}0{FIELD}(\\d+){FIELD}([^{FIELD}{RECORD}]+)(?:{RECORD}|$)")


@dataclass(frozen=True, slots=True)
class Recollection:
    rows: Rows
    """Every row as it was when the keys were last read, with those in flight brought up to date."""
    in_flight: frozenset[Key]
    seen_at: datetime
    idle_seen_at: datetime
    """Earlier if rows have been added, which can hide a loss from the polls that only count."""
    keys_read_at: datetime
    newest_update: datetime | None

    def last_seen(self, key: Key) -> datetime:
        return self.seen_at if key in self.in_flight else self.idle_seen_at

    def read_at(self, key: Key) -> datetime:
        """A row that is not in flight is read only with the keys, and may have run since."""
        return self.seen_at if key in self.in_flight else self.keys_read_at


@dataclass(slots=True)
class Difference:
    gone: list[Key] = field(default_factory=list)
    expanded: list[Key] = field(default_factory=list)
    """Placeholders that gave way to map indexes."""
    collapsed: list[Key] = field(default_factory=list)
    """Map indexes that gave way to a new placeholder."""
    replaced: list[Key] = field(default_factory=list)
    """Rows with a new id and no later try: perhaps lost, and made anew by the scheduler."""

    @property
    def needs_evidence(self) -> bool:
        return bool(self.gone or self.collapsed or self.replaced)


def compare(before: Rows, now: Rows) -> Difference:
    difference = Difference()
    indexes = indexes_of(now)
    for key, old in before.items():
        if new := now.get(key):
            if _looks_replaced(old, new):
                difference.replaced.append(key)
            continue
        siblings = indexes.get((key.task_id, key.iteration))
        if siblings and key.map_index == UNMAPPED:
            difference.expanded.append(key)
        elif siblings == {UNMAPPED} and key._replace(map_index=UNMAPPED) not in before:
            difference.collapsed.append(key)
        else:
            difference.gone.append(key)
    return difference


def has_gone_back(recollection: Recollection, difference: Difference, now: Rows) -> bool:
    """Whether what stands in a row's place is older than the row, as after a restore."""
    stand_ins = [
        *(now[key] for key in difference.replaced),
        *(now[key._replace(map_index=UNMAPPED)] for key in difference.collapsed),
    ]
    newest = recollection.newest_update
    return newest is not None and any((row.updated_at or newest) < newest for row in stand_ins)


def was_made_anew(
    old: Row, last_try_in_history: int, archived: Sequence[ArchivedTry] | None
) -> bool:
    """A retry or a clear keeps a record of the try that it ends. A loss keeps none."""
    if archived is not None:
        return all(each.id_tail != old.id_tail for each in archived)
    return last_try_in_history < old.try_number


def is_only_retries(before: str, now: str, new_ids: Sequence[NewId]) -> bool:
    """Whether retries of rows in flight account for the whole change of a fingerprint.

    That spares reading the run's keys.
    """
    count, _, checksum = before.partition(":")
    if not new_ids or not checksum:
        return False
    change = sum(each.checksum_change for each in new_ids)
    return now == f"{count}:{int(checksum) + change}" and not any(
        compare(unpack_rows(each.old_record), unpack_rows(each.record)).needs_evidence
        for each in new_ids
    )


def first_indexes(packed: str) -> set[tuple[str, int]]:
    """The task and the iteration of each row whose index is 0."""
    return {(task_id, int(iteration)) for iteration, task_id in FIRST_INDEX.findall(packed)}


def overlay(keys: Rows, in_flight: Rows) -> Rows:
    """Add later sightings to the keys. Expansion renames a placeholder without a new id."""
    rows = dict(keys)
    for key in in_flight.keys() - keys.keys():
        if key.map_index == 0:
            rows.pop(key._replace(map_index=UNMAPPED), None)
    rows |= in_flight
    return rows


def _looks_replaced(old: Row, new: Row) -> bool:
    if not old.id_tail or old.id_tail == new.id_tail or old.try_number < 1:
        return False
    return new.try_number < old.try_number or (
        new.try_number == old.try_number and new.state not in BETWEEN_TRIES
    )
