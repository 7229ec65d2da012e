"""Which releases of Airflow a schema can belong to."""

import re
from dataclasses import dataclass

from ti_watchdog.metadb.schema import Schema

Version = tuple[int, int, int]

# Each Alembic head and the first release that has it, in order. It lasts until the next.
FIRST_RELEASE: dict[str, Version] = {
    "405de8318b3a": (2, 7, 0),
    "10b52ebd31f7": (2, 8, 0),
    "88344c1d9134": (2, 8, 1),
    "1949afb29106": (2, 9, 0),
    "686269002441": (2, 9, 2),
    "22ed7efa9da2": (2, 10, 0),
    "5f2621c13b39": (2, 10, 3),
    "29ce7909c52b": (3, 0, 0),
    "fe199e1abd77": (3, 0, 3),
    "cc92b33c6709": (3, 1, 0),
    "509b94a1042d": (3, 1, 8),
    "1d6611b6ab7c": (3, 2, 0),
    "d2f4e1b3c5a7": (3, 3, 0),
    "b4f1a7d2c903": (3, 4, 0),
}
NEWEST_KNOWN: Version = (3, 4, 1)
# For a head that is not listed: a column, and the first release that has it. Newest first.
FIRST_WITH_COLUMN: tuple[tuple[str, str, Version], ...] = (
    ("task_instance", "region_index", (3, 4, 0)),
    ("trigger", "team_name", (3, 3, 0)),
    ("trigger", "queue", (3, 2, 0)),
    ("dag_run", "triggering_user_name", (3, 1, 0)),
    ("task_instance", "dag_version_id", (3, 0, 0)),
    ("task_instance", "task_id", (2, 7, 0)),
)


@dataclass(frozen=True, slots=True)
class Release:
    """The releases from `first` up to, but without, `before`."""

    first: Version
    before: Version | None

    @property
    def is_exact(self) -> bool:
        return self.before == _next_patch(self.first)

    def overlaps(self, other: "Release") -> bool:
        return (other.before is None or self.first < other.before) and (
            self.before is None or other.first < self.before
        )

    def is_within(self, other: "Release") -> bool:
        return self.first >= other.first and (
            other.before is None or (self.before is not None and self.before <= other.before)
        )

    def __str__(self) -> str:
        if self.is_exact:
            return _dotted(self.first)
        if self.before is None:
            return f"{_dotted(self.first)} or later"
        return f"{_dotted(self.first)} or later, before {_dotted(self.before)}"


def release_of_schema(schema: Schema) -> Release:
    if known := FIRST_RELEASE.get(schema.revision or ""):
        return Release(known, min((v for v in FIRST_RELEASE.values() if v > known), default=None))
    before = None
    for table, column, first in FIRST_WITH_COLUMN:
        if schema.has(table, column):
            break
        before = first
    return Release(first, before)


def named_release(text: str) -> Release:
    major, minor, patch = map(int, re.findall(r"\d+", text)[:3])
    return Release((major, minor, patch), _next_patch((major, minor, patch)))


def identify_release(schema: Schema, setting: str | None) -> Release:
    """The setting narrows what the schema says, but cannot overrule it: it may be out of date."""
    by_schema = release_of_schema(schema)
    if setting and named_release(setting).is_within(by_schema):
        return named_release(setting)
    return by_schema


def is_newer_than_known(schema: Schema, release: Release) -> bool:
    is_open_ended = release.before is None and schema.revision not in (*FIRST_RELEASE, None)
    return is_open_ended or release.first > NEWEST_KNOWN


def _next_patch(version: Version) -> Version:
    return version[0], version[1], version[2] + 1


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
