"""The daemon's own runners and a real store, polled by hand so that a test never waits."""

import json

from prometheus_client import CollectorRegistry

from tests.support.daemon import in_process
from ti_watchdog.checks import StatusBoard
from ti_watchdog.config.settings import Settings
from ti_watchdog.daemon.checks import build_runners
from ti_watchdog.delivery.log import json_logger
from ti_watchdog.incident import Incident, Kind
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.store import search
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.vanished.audit import LossAudit
from ti_watchdog.vanished.metrics import from_store
from ti_watchdog.web.app import Gate, create_app


class Watch:
    def __init__(self, url, directory, **settings):
        database = {"url": url, **settings.pop("database", {})}
        # An audit works for a share of the interval. With a long one, each poll finishes it.
        settings = {"database": database, "poll": {"interval": "1h"}, **settings}
        self.settings = Settings.model_validate(settings)
        # The checks take turns here, so one connection serves them all, and outlives a restart.
        self.database = MetadataDatabase(self.settings.database)
        self.on_change = lambda: None
        """Called whenever a batch that changes an incident has been stored."""
        self._lines = []
        self._log = json_logger(self._lines.append, stamped=False)
        self._board = StatusBoard(self.settings.poll.interval)
        self._state = StateDirectory(directory, self._log)
        self.store = self._state.store()
        self.restart()

    def restart(self):
        runners = build_runners(
            self.settings,
            lambda: self.database,
            self._state,
            self._board,
            self._log,
            lambda: self.on_change(),
        )
        self.runners = {runner.name: runner for runner in runners}

    def close(self):
        self.database.close()
        self._state.close()

    def poll(self, *checks):
        for name in checks or ("vanished",):
            if failure := self.runners[name].run():
                raise failure

    @property
    def readings(self):
        return {metric.name: dict(series) for metric, series in self._board.readings().items()}

    @property
    def events(self):
        """What the checks have had logged, as `(event, fields)`, without the runner's own lines."""
        return [
            (entry["event"], {k: v for k, v in entry.items() if k not in ("event", "check")})
            for entry in map(json.loads, self._lines)
            if not entry["event"].startswith("check_")
        ]

    def incidents(self, kind=Kind.VANISHED, status=None):
        """Oldest first. `status` is the field, which goes by the row alone."""
        every = search.every(self.store, search.Filter(kind=[kind]))
        return [each for each in every if status in (None, each.status)][::-1]

    def only(self, kind=Kind.VANISHED) -> Incident:
        (incident,) = self.incidents(kind)
        return incident

    def lost(self, status="open"):
        """`{(run_id, task_id, map_index): confidence}`"""
        return _by_row(self.incidents(status=status))

    def gauge(self, name):
        (series,) = (each for metric, each in from_store(self.store).items() if metric.name == name)
        return dict(series)

    def cli(self, *arguments):
        """What an `incidents` command prints."""
        result = in_process("incidents", *arguments, "--state-dir", self._state.path)
        assert result.exit_code == 0, result.output
        return result.stdout

    def page(self, path="/"):
        gate = Gate(self.settings.http, "127.0.0.1")
        app = create_app(self.settings, gate, self._board, self._state, CollectorRegistry())
        response = app.test_client().get(path)
        assert response.status_code == 200
        return response.text

    def counter(self, name):
        series = self.store.counters().get(name, {})
        return {",".join(labels): count for labels, count in series.items() if count}

    def audited(self):
        """The incidents of `audit --since all`."""
        return list(LossAudit(False).incidents(self.database, self.settings, since=None))

    def audit(self):
        """What `audit --since all` finds, as `lost` gives it, and why a run was not judged."""
        audit = LossAudit(keep_graphs=False)
        lost = _by_row(audit.incidents(self.database, self.settings, since=None))
        return lost, {run.run_id: why for why, runs in audit.unjudged.items() for run in runs}


def _by_row(incidents):
    return {
        (each.run_id, each.task_id, each.map_index): each.confidence.value for each in incidents
    }
