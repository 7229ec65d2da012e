"""The deadlock check, polled by hand, with a real store."""

import json

from ti_watchdog.config.load import load_settings
from ti_watchdog.deadlocks.check import DeadlockCheck
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.store import search
from ti_watchdog.store.store import Store


class Watcher:
    def __init__(self, url, state_dir, **deadlock_settings):
        flags = {"storm_interval": "0s", **deadlock_settings}
        self.settings = load_settings(
            flags={"database.url": url, **{f"deadlocks.{key}": flags[key] for key in flags}},
            environment={},
        )
        state_dir.mkdir(exist_ok=True)
        self.store = Store(state_dir, create=True)
        self.database = MetadataDatabase(self.settings.database)
        self.readings = {}
        self.events = []
        self.restart()

    def restart(self):
        self.database.close()
        self.check = DeadlockCheck(self.database, self.settings)

    def poll(self):
        """Returns the incidents that are new."""
        before = {incident.id for incident in self.incidents()}
        for findings in self.check.poll(self.store):
            self.store.commit("deadlocks", findings)
            self.readings.update({metric.name: v for metric, v in findings.readings.items()})
            self.events += findings.events
        return [incident for incident in self.incidents() if incident.id not in before]

    def incidents(self):
        return list(search.every(self.store, search.Filter()))[::-1]

    def total(self, counter):
        return sum(self.store.counters().get(counter, {}).values())

    def gauge(self, name):
        return self.readings[name][()]

    def everything_kept(self):
        """The bytes of the state directory, and the log's events."""
        files = self.store.file.path.parent.iterdir()
        return b"".join(path.read_bytes() for path in files) + json.dumps(self.events).encode()
