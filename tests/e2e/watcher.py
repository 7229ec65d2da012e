"""The watchdog's real process, on an account that can only read."""

import json
import os

from tests.support.daemon import INCIDENT, Daemon, cli
from tests.support.processes import run, wait_for

LOST = "vanished_task_instance"


def key_of(incident):
    return tuple(incident[part] for part in ("dag_id", "run_id", "task_id", "map_index"))


def audit(database):
    """The lost rows that `ti-watchdog audit` finds, with no state to go by."""
    done = cli("audit", "--db-url", database.reader_url, "--since", "all", "--format", "json")
    assert done.returncode in (0, 1), done.stderr
    return [each for each in json.loads(done.stdout) if each["kind"] == LOST]


class Watcher(Daemon):
    def __init__(self, airflow, interval, settings=(), name="watchdog"):
        self._airflow = airflow
        settings = {"poll.interval": interval, "vanished.audit_interval": "10s", **dict(settings)}
        super().__init__(airflow.database.reader_url, airflow.home / name, settings)

    def catch_up(self):
        self.settle("vanished")
        self.settle("triggers")
        for _ in range(4):  # It rests for five polls in six, and then needs two.
            self.settle("incomplete")

    def incidents(self, kind):
        """Each incident as it was last logged."""
        latest = {line["id"]: line for line in self.events("incident") if line["kind"] == kind}
        return list(latest.values())

    def loss(self, key, **fields):
        """Wait until the incident of this row has these values."""

        def find():
            matching = (each for each in self.incidents(LOST) if fields.items() <= each.items())
            return next((each for each in matching if key_of(each) == key), None)

        return wait_for(find, f"an incident for {key} with {fields}")

    def audit(self):
        return audit(self._airflow.database)

    def current(self, incident):
        """As its page shows it now. A new plan alone is not logged."""
        options = ("--state-dir", self.state_dir, "--format", "json")
        return json.loads(cli("incidents", "show", incident["id"], *options).stdout)[0]

    def follow_recovery(self, incident, choice="rerun"):
        """Paste each of the incident's commands into a shell, as its reader would."""
        if incident.get("shortened"):  # Its line of the log only says where the steps are.
            incident = self.current(incident)
        env = os.environ | {"AIRFLOW_URL": self._airflow.url, "AIRFLOW_TOKEN": self._airflow.token}
        env |= {"CHOICE": choice}
        for step in incident["evidence"]["recovery"]["steps"]:
            if step["command"]:
                run("sh", "-c", step["command"], env=env)

    def close(self):
        """Keep the log beside Airflow's, and check all of it."""
        self.kill()
        log = "".join(self.lines) + self.stderr
        self.state_dir.with_suffix(".jsonl").write_text(log)
        assert "CANARY" not in log
        assert "internal error" not in log
        for incident in self.events("incident"):
            INCIDENT.validate(incident)
