"""The watchdog's real process, on an account that has only SELECT and PROCESS."""

import json
import os
import subprocess
import sys
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import Process, request, run, wait_for
from tests.support.servers import HOST, free_port

COMMAND = [sys.executable, "-m", "ti_watchdog"]
LOST = "vanished_task_instance"


def key_of(incident):
    return tuple(incident[part] for part in ("dag_id", "run_id", "task_id", "map_index"))


class Watcher(Process):
    def __init__(self, airflow, directory, interval):
        self._airflow = airflow
        self._db_url = airflow.database.reader_url
        self._address = f"{HOST}:{free_port()}"
        directory.mkdir()
        options = ["--db-url", self._db_url, "--listen", self._address, "--interval", interval]
        super().__init__(
            [*COMMAND, "run", *options, "--state-dir", directory / "state"],
            directory / "log.jsonl",
            env=os.environ | {"TI_WATCHDOG__VANISHED__AUDIT_INTERVAL": "10s"},
        )

    def metric(self, name, **labels):
        status, text = request(f"http://{self._address}/metrics")
        families = text_string_to_metric_families(text if status == 200 else "")
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"airflow_watchdog_{name}" and labels.items() <= sample.labels.items()
        )

    def catch_up(self):
        """Wait until polls that began after now have ended."""
        for _ in range(2):
            now = time.time()
            wait_for(
                lambda now=now: all(
                    self.metric("check_last_success_timestamp_seconds", check=check) > now
                    for check in ("vanished", "triggers")
                ),
                "a poll",
            )

    def lines(self):
        whole_lines = self.output().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines]

    def incidents(self, kind):
        """Each incident as it was last logged."""
        logged = [line for line in self.lines() if line["event"] == "incident"]
        return list({line["id"]: line for line in logged if line["kind"] == kind}.values())

    def loss(self, key, **fields):
        """Wait until the incident of this row has these values."""

        def find():
            matching = (each for each in self.incidents(LOST) if fields.items() <= each.items())
            return next((each for each in matching if key_of(each) == key), None)

        return wait_for(find, f"an incident for {key} with {fields}")

    def audit(self):
        """The lost rows that `ti-watchdog audit` finds, with no state to go by."""
        options = ["--db-url", self._db_url, "--since", "all", "--format", "json"]
        done = subprocess.run(
            [*COMMAND, "audit", *options], capture_output=True, text=True, check=False
        )
        assert done.returncode in (0, 1), done.stderr
        return [each for each in json.loads(done.stdout) if each["kind"] == LOST]

    def follow_recovery(self, incident):
        """Paste each of the incident's commands into a shell, as its reader would."""
        env = os.environ | {"AIRFLOW_URL": self._airflow.url, "AIRFLOW_TOKEN": self._airflow.token}
        for step in incident["evidence"]["recovery"]["steps"]:
            if step["command"]:
                run("sh", "-c", step["command"], env=env)
