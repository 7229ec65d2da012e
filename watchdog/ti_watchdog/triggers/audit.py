"""The triggers that are orphaned now, judged from one look."""

from collections.abc import Iterator

from ti_watchdog.checks import batched
from ti_watchdog.config.settings import Settings
from ti_watchdog.incident import Incident
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.triggers.check import survey_orphans
from ti_watchdog.triggers.incidents import grace_of, orphan_incident, read_dossiers
from ti_watchdog.triggers.terms import WaitReason


def audit_triggers(database: MetadataDatabase, settings: Settings) -> Iterator[Incident]:
    with database.snapshot() as snapshot:
        found, orphans = survey_orphans(snapshot, settings)
    for batch in batched(
        each for each in orphans if each.wait_reason is not WaitReason.AT_CAPACITY
    ):
        with database.snapshot() as snapshot:
            dossiers = read_dossiers(snapshot, batch)
        for dossier in dossiers:
            since = dossier.since(settings.triggers.heartbeat_limit)
            has_lasted = bool(
                since and found.now - since >= grace_of(dossier.orphan, settings.triggers)
            )
            yield orphan_incident(dossier, found, settings.triggers, found.now, has_lasted)
