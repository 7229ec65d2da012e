"""The deadlock check, polled by hand, with a real store."""

import json

from tests.support.watch import Watch
from ti_watchdog.incident import Kind


class Watcher(Watch):
    def __init__(self, url, state_dir, **deadlock_settings):
        deadlocks = {"storm_interval": "0s", **deadlock_settings}
        super().__init__(url, state_dir, poll={}, deadlocks=deadlocks)

    def restart(self):
        self.database.close()  # The check takes a new connection for a reason to look again.
        super().restart()

    def poll(self):
        """Returns the incidents that are new."""
        before = {incident.id for incident in self.incidents()}
        super().poll("deadlocks")
        return [incident for incident in self.incidents() if incident.id not in before]

    def incidents(self):
        return super().incidents(Kind.DEADLOCK)

    def total(self, counter):
        return sum(self.counter(counter).values())

    def gauge(self, name):
        return self.readings[name][()]

    def everything_kept(self):
        """The bytes of the state directory, and the log's events."""
        files = self.store.file.path.parent.iterdir()
        return b"".join(path.read_bytes() for path in files) + json.dumps(self.events).encode()
