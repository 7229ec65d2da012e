"""Asset watchers that an unpaused DAG's schedule declares, and that have no trigger.

Airflow makes a watcher's trigger only while it parses a file, so one that is missing is no fault
until the file has been parsed again. Of a serialized DAG only names are kept, never `kwargs`.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from ti_watchdog.checks import batched
from ti_watchdog.errors import OverLimitError, UnpermittedError
from ti_watchdog.metadb.batches import FIELD, pack, read_packed, text_or_empty
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.schema import Schema
from ti_watchdog.metadb.serialized_dags import UNREADABLE, decode, fetch_stored
from ti_watchdog.metadb.source import Source
from ti_watchdog.timestamps import as_utc
from ti_watchdog.triggers.detector import Identity, Orphan
from ti_watchdog.triggers.model import Doubt, OrphanCause, Watcher
from ti_watchdog.words import counted, enumerated

# A trigger can come one parse late: on 3.0 for a new asset, and on 3.3 for a changed watcher.
# Any release can store a changed DAG one parse after it has removed the trigger.
PARSES_TO_WAIT_FOR = 2
# No parse is worth waiting for after this.
LONGEST_PARSE_PAUSE = timedelta(hours=6)

DOCUMENTS_PER_LOOK = 50
UNREAD_FOR = timedelta(hours=1)
UNREAD_NAMED = 10

SCHEDULED_ON_ASSETS = """
SELECT COUNT(*), {packed} FROM (
    SELECT d.dag_id, d.last_parsed_time, (
        SELECT v.id FROM dag_version v WHERE v.dag_id = d.dag_id
        ORDER BY v.version_number DESC LIMIT 1) AS version
    FROM dag d
    WHERE d.dag_id IN (SELECT dag_id FROM dag_schedule_asset_reference)
      AND NOT d.is_paused AND NOT d.is_stale AND NOT COALESCE(d.has_import_errors, FALSE)
) latest {join} serialized_dag s ON s.dag_version_id = latest.version
"""
"""In each review, on Airflow 3: the unpaused DAGs that are scheduled on assets, with hashes."""

WATCHING = """
SELECT r.dag_id, a.name, a.uri, t.classpath, {name} FROM dag_schedule_asset_reference r
JOIN asset a ON a.id = r.asset_id
JOIN asset_active act ON act.name = a.name AND act.uri = a.uri
LEFT JOIN {table} w ON w.asset_id = a.id LEFT JOIN "trigger" t ON t.id = w.trigger_id
WHERE r.dag_id IN :dags
"""
"""In a review, for those that declare watchers: the classes of their active assets' triggers."""


class Asset(NamedTuple):
    name: str
    uri: str


class Named(NamedTuple):
    """A watcher as a DAG declares it, or as its row has it. Before 3.2 a row has no name."""

    classpath: str
    name: str | None


Watchers = dict[Asset, list[Named]]


class ScheduledDag(NamedTuple):
    dag_id: str
    version: str
    dag_hash: str
    parsed_at: datetime | None


class _Declaration(NamedTuple):
    of: tuple[str, str]
    """The version and its hash, as Airflow can rewrite a version."""
    watchers: Watchers | None
    """None if the document could not be read."""
    read_at: datetime


@dataclass(frozen=True, slots=True)
class WatcherReview:
    orphans: list[Orphan] = field(default_factory=list)
    is_complete: bool = True
    """False while some DAGs have yet to be read for the first time."""
    unjudged: frozenset[str] | None = frozenset()
    """The DAGs of which it can say nothing. None stands for all."""
    blind_spot: str | None = None
    """What waiting will not bring into view, and why."""

    def has_judged(self, dag_id: str | None) -> bool:
        return self.unjudged is not None and dag_id not in self.unjudged


def watcher_tables(schema: Schema) -> list[str]:
    """Beyond those without which no trigger can be judged."""
    tables = ["asset", "asset_active", "dag", "dag_schedule_asset_reference", "dag_version"]
    return [*tables, "serialized_dag"] if schema.has_versions else []


class WatcherFinder:
    def __init__(self, database: MetadataDatabase) -> None:
        self._database = database
        self._declared: dict[str, _Declaration] = {}
        self._parses: dict[Identity, set[datetime | None]] = {}
        """For each missing watcher, the first few parse times that its DAG has had since."""
        self._has_seen_all = False
        self._from_the_start: set[Identity] = set()
        """Those that were missing already when their DAGs were first read."""

    def review(self) -> WatcherReview:
        with self._database.reading() as source:
            if not source.schema.has_versions:
                return WatcherReview()
            try:
                source.schema.require(*watcher_tables(source.schema))
            except UnpermittedError as error:
                return WatcherReview(unjudged=None, blind_spot=str(error))
            dags = _scheduled_on_assets(source)
            self._read_what_changed(source, dags)
            current = {dag: self._declared[dag.dag_id].watchers for dag in dags if self._has(dag)}
            declaring = {dag: watchers for dag, watchers in current.items() if watchers}
            orphans = self._judged(list(_missing(source, declaring)), source.now)
        unread = sorted(dag.dag_id for dag, watchers in current.items() if watchers is None)
        is_complete = len(self._declared) == len(dags)
        self._has_seen_all |= is_complete
        unjudged = frozenset(dag.dag_id for dag in dags if current.get(dag) is None)
        return WatcherReview(orphans, is_complete, unjudged, _could_not_read(unread))

    def _has(self, dag: ScheduledDag) -> bool:
        known = self._declared.get(dag.dag_id)
        return known is not None and known.of == (dag.version, dag.dag_hash)

    def _read_what_changed(self, source: Source, dags: list[ScheduledDag]) -> None:
        wanted = {dag.dag_id for dag in dags}
        known = self._declared = {k: v for k, v in self._declared.items() if k in wanted}

        def is_due(dag: ScheduledDag) -> bool:
            if not self._has(dag):
                return True
            _, watchers, read_at = known[dag.dag_id]
            return watchers is None and source.now - read_at > UNREAD_FOR

        def turn(dag: ScheduledDag) -> float:
            """Some DAGs get a new hash at every parse, and must not crowd the others out."""
            return known[dag.dag_id].read_at.timestamp() if dag.dag_id in known else 0

        for dag in sorted(filter(is_due, dags), key=turn)[:DOCUMENTS_PER_LOOK]:
            unread = _Declaration((dag.version, dag.dag_hash), None, source.now)
            try:
                fetched = fetch_stored(source, dag.version)
            except OverLimitError:
                known[dag.dag_id] = unread
                return  # The server may be slow, and each further read would take as long.
            try:
                watchers = _declared_in(decode(*fetched[0][1])) if fetched else {}
            except UNREADABLE:
                watchers = None
            known[dag.dag_id] = unread._replace(watchers=watchers)

    def _judged(self, missing: list[Watcher], now: datetime) -> list[Orphan]:
        before, self._parses, orphans = self._parses, {}, []
        for watcher in missing:
            orphan = Orphan(OrphanCause.WATCHER_WITHOUT_TRIGGER, None, watcher=watcher)
            parses = self._parses[orphan.identity] = before.get(orphan.identity, set())
            if len(parses) <= PARSES_TO_WAIT_FOR:
                parses.add(watcher.parsed_at)
            if not self._has_seen_all:
                self._from_the_start.add(orphan.identity)
            if watcher.parsed_at and now - watcher.parsed_at > LONGEST_PARSE_PAUSE:
                # One that we saw begin gets its grace, in which a person may ask for a parse.
                since = watcher.parsed_at if orphan.identity in self._from_the_start else None
                orphan = orphan._replace(watcher=watcher._replace(missing_since=since))
            elif len(parses) <= PARSES_TO_WAIT_FOR:
                orphan = orphan._replace(doubt=Doubt.MAY_AWAIT_A_PARSE)
            orphans.append(orphan)
        self._from_the_start &= self._parses.keys()
        return orphans


def _scheduled_on_assets(source: Source) -> list[ScheduledDag]:
    parsed_at = text_or_empty("latest.last_parsed_time")
    packed = pack(source, "CONCAT(latest.version)", "s.dag_hash", parsed_at, "latest.dag_id")
    sql = SCHEDULED_ON_ASSETS.format(packed=packed, join=source.join_in_order)
    return [
        ScheduledDag(dag_id, version, dag_hash, as_utc(at or None))
        for version, dag_hash, at, dag_id in (
            record.split(FIELD, 3) for record in read_packed(source, sql)
        )
    ]


def _declared_in(decoded: Any) -> Watchers:
    """Every timetable that waits for assets has them under one key, as a tree of `&` and `|`."""
    condition = decoded["dag"].get("timetable", {}).get("__var", {}).get("asset_condition")
    by_trigger: defaultdict[Asset, dict[str, Named]] = defaultdict(dict)
    waiting = [condition] if condition else []
    while waiting:
        node = waiting.pop()
        waiting += node.get("objects", ())
        for watcher in node.get("watchers", ()):
            # An asset's watchers share a row if their triggers are alike, and the last names it.
            trigger = watcher["trigger"]
            alike = json.dumps([trigger["classpath"], trigger["kwargs"]], sort_keys=True)
            named = Named(str(trigger["classpath"]), str(watcher["name"]))
            by_trigger[Asset(node["name"], node["uri"])][alike] = named
    return {asset: list(watchers.values()) for asset, watchers in by_trigger.items()}


def _missing(source: Source, declaring: dict[ScheduledDag, Watchers]) -> Iterator[Watcher]:
    table = "asset_watcher" if source.schema.has("asset_watcher") else "asset_trigger"
    sql = WATCHING.format(table=table, name=source.schema.column_or_null(table, "name", "w"))
    for dags in batched(declaring):
        stored: dict[tuple[str, Asset], list[Named]] = {}
        for dag_id, name, uri, *row in source.rows(sql, dags=[dag.dag_id for dag in dags]):
            of_asset = stored.setdefault((dag_id, Asset(name, uri)), [])
            of_asset += [Named(*row)] if row[0] else []
        for dag in dags:
            for asset, declared in declaring[dag].items():
                if (rows := stored.get((dag.dag_id, asset))) is not None:  # Else it is inactive.
                    for classpath, names in _without_a_row(declared, rows):
                        yield Watcher(dag.dag_id, asset.name, names, classpath, dag.parsed_at)


def _without_a_row(
    declared: list[Named], rows: list[Named]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """By counting each class: before 3.4 a renamed watcher's row keeps its old name.

    Several names come together where the rows do not show which of them lacks one.
    """
    lacking = Counter(each.classpath for each in declared) - Counter(row.classpath for row in rows)
    stored_names = {row.name for row in rows}
    for classpath, count in lacking.items():
        of_class = {each.name or "" for each in declared if each.classpath == classpath}
        names = sorted(of_class - stored_names)
        if len(names) > count:
            yield classpath, tuple(names)
        else:
            yield from ((classpath, (name,)) for name in names)


def _could_not_read(dag_ids: list[str]) -> str | None:
    if not dag_ids:
        return None
    more = [f"{len(dag_ids) - UNREAD_NAMED:,} more"] if len(dag_ids) > UNREAD_NAMED else []
    names = enumerated([*dag_ids[:UNREAD_NAMED], *more])
    return f"{counted(len(dag_ids), 'serialized DAG')} could not be read: {names}"
