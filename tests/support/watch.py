"""The real checks and a real store, polled by hand so that a test never waits."""

from ti_watchdog.config.settings import Settings
from ti_watchdog.incident import Incident, Kind
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.store.store import Store
from ti_watchdog.triggers.check import TriggerCheck
from ti_watchdog.vanished.audit import audit
from ti_watchdog.vanished.audit_check import AuditCheck
from ti_watchdog.vanished.check import VanishedCheck
from ti_watchdog.vanished.examiner import Examiner
from ti_watchdog.vanished.referrals import Referrals


class Watch:
    def __init__(self, url, directory, **settings):
        database = {"url": url, **settings.pop("database", {})}
        # An audit works for a share of the interval. With a long one, each poll finishes it.
        settings = {"database": database, "poll": {"interval": "1h"}, **settings}
        self.settings = Settings.model_validate(settings)
        self.database = MetadataDatabase(self.settings.database)
        directory.mkdir(exist_ok=True)
        self.store = Store(directory, create=True)
        self.readings = {}
        self.events = []
        self.restart()

    def restart(self):
        examiner, referrals = Examiner(self.settings), Referrals()
        self._checks = {
            "vanished": VanishedCheck(self.database, self.settings, examiner, referrals),
            "audit": AuditCheck(self.database, self.settings, examiner, referrals),
            "triggers": TriggerCheck(self.database, self.settings),
        }

    def close(self):
        self.database.close()
        self.store.file.close()

    def poll(self, *checks):
        for name in checks or ("vanished",):
            for findings in self._checks[name].poll(self.store):
                self.store.commit(name, findings)
                self.readings |= {metric.name: dict(v) for metric, v in findings.readings.items()}
                self.events += findings.events

    def incidents(self, kind=Kind.VANISHED, status=None):
        ids = self.store.file.query("SELECT id FROM incidents WHERE kind = ? ORDER BY seq", (kind,))
        found = [self.store.get(incident_id) for (incident_id,) in ids]
        return [each for each in found if status in (None, each.status)]

    def only(self, kind=Kind.VANISHED) -> Incident:
        (incident,) = self.incidents(kind)
        return incident

    def lost(self, status="open"):
        """`{(run_id, task_id, map_index): confidence}`"""
        return {
            (each.run_id, each.task_id, each.map_index): each.confidence.value
            for each in self.incidents(status=status)
        }

    def counter(self, name):
        series = self.store.counters().get(name, {})
        return {",".join(labels): count for labels, count in series.items() if count}

    def audit(self):
        """What a stateless audit of all runs finds, as `lost` gives it, and the unjudged runs."""
        lost, unjudged = {}, {}
        for step in audit(self.database, Examiner(self.settings), None):
            unjudged |= {run.run_id: reason for run, reason in step.unjudged}
            if step.judged:
                case, verdict = step.judged
                for loss in verdict.losses:
                    lost[case.run.ref.run_id, *loss.key[:2]] = loss.confidence.value
        return lost, unjudged
