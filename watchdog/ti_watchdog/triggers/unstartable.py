"""Deferred rows whose triggers no triggerer will start, because of their DAG versions."""

import math
from collections import defaultdict
from sys import intern
from typing import NamedTuple

from cachetools import TTLCache

from ti_watchdog.metadb.packed import FIELD, pack, read_packed, text_or_empty
from ti_watchdog.metadb.release import Release
from ti_watchdog.metadb.serialized_dags import (
    UNREADABLE,
    Document,
    decode,
    fetch_stored,
    list_stored,
    operators_of,
)
from ti_watchdog.metadb.source import Source
from ti_watchdog.triggers.detector import Orphan
from ti_watchdog.triggers.queries import deferred_rows
from ti_watchdog.triggers.terms import OrphanCause

# From `jobs/triggerer_job_runner.py`. Other releases start such a trigger like any other.
AFFECTED = {
    # The triggerer exits on 3.1.0 and 3.1.1, and skips the trigger from 3.1.2 on.
    OrphanCause.NO_DAG_VERSION: Release((3, 1, 0), None),
    # The triggerer exits, and so starts none of the triggers that it took with this one.
    OrphanCause.TASK_NOT_IN_DAG_VERSION: Release((3, 3, 0), (3, 3, 2)),
}
DOCUMENTS_PER_REVIEW = 20
UNUSED_VERSION_SECONDS = 3600

DEFERRED_TASKS = """
SELECT COUNT(*), {packed} FROM (
    SELECT DISTINCT ti.dag_version_id, ti.task_id FROM task_instance ti {index}
    WHERE ti.state = 'deferred' AND {live} {only}) deferred
"""
"""In each review, from Airflow 3.1 on: the tasks that are deferred, with their DAG versions."""

WITHOUT_VERSION = "ti.dag_version_id IS NULL"
OF_TASKS = "ti.dag_version_id = :version AND ti.task_id IN :tasks"


class Unstartable(NamedTuple):
    orphans: list[Orphan]
    is_complete: bool
    """False while DAG versions are left to read."""


class UnstartableFinder:
    def __init__(self) -> None:
        self._task_ids: TTLCache[tuple[str, str], frozenset[str] | None] = TTLCache(
            math.inf, UNUSED_VERSION_SECONDS
        )
        """By version and hash, as Airflow can rewrite a version. None if it cannot be read."""

    def find(self, source: Source, release: Release) -> Unstartable:
        causes = {cause for cause, affected in AFFECTED.items() if release.overlaps(affected)}
        if not causes:
            return Unstartable([], True)
        by_version = _deferred_tasks(source, OrphanCause.TASK_NOT_IN_DAG_VERSION in causes)
        orphans = []
        if by_version.pop("", None):
            orphans += _orphans(source, OrphanCause.NO_DAG_VERSION, WITHOUT_VERSION)
        absent, is_complete = self._absent_tasks(source, by_version)
        for version, tasks in absent.items():
            cause = OrphanCause.TASK_NOT_IN_DAG_VERSION
            orphans += _orphans(source, cause, OF_TASKS, version=version, tasks=sorted(tasks))
        return Unstartable(orphans, is_complete)

    def _absent_tasks(
        self, source: Source, by_version: dict[str, set[str]]
    ) -> tuple[dict[str, set[str]], bool]:
        if by_version:
            source.schema.require("serialized_dag")
        absent, unread = {}, 0
        for listed in list_stored(source, by_version):
            name = listed.key, listed.dag_hash
            try:
                known = self._task_ids[name]
            except KeyError:
                unread += 1
                if unread > DOCUMENTS_PER_REVIEW:
                    continue
                fetched = fetch_stored(source, listed.key)
                known = _task_ids_in(fetched[0][1]) if fetched else None
            self._task_ids[name] = known  # Each use keeps it for longer.
            if known is not None and (tasks := by_version[listed.key] - known):
                absent[listed.key] = tasks
        return absent, unread <= DOCUMENTS_PER_REVIEW


def _deferred_tasks(source: Source, with_versions: bool) -> dict[str, set[str]]:
    """By DAG version, which is empty for the rows that have none."""
    sql = DEFERRED_TASKS.format(
        packed=pack(source, text_or_empty("dag_version_id"), "task_id"),
        index=source.schema.using_state_index,
        live=source.schema.live(),
        only="" if with_versions else f"AND {WITHOUT_VERSION}",
    )
    by_version = defaultdict(set)
    for record in read_packed(source, sql):
        version, _, task_id = record.partition(FIELD)
        by_version[version].add(task_id)
    return by_version


def _orphans(
    source: Source, cause: OrphanCause, condition: str, **parameters: object
) -> list[Orphan]:
    rows = deferred_rows(source, condition, **parameters)
    return [Orphan(cause, row.trigger_id, row) for row in rows if row.trigger_id]


def _task_ids_in(document: Document) -> frozenset[str] | None:
    try:
        return frozenset(intern(each["task_id"]) for each in operators_of(decode(*document)))
    except UNREADABLE:
        return None
