"""The real `ti-watchdog recover`, on an account that can only read the database."""

import json
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import COMMAND, environment
from tests.support.programs import CHECKOUT

PATIENCE_SECONDS = 1500


class Recover:
    """Starts at once. What it prints is kept beside Airflow's logs."""

    def __init__(self, airflow, watchdog, *options, apply=True, url=None):
        self._airflow = airflow
        arguments = ["--db-url", airflow.database.reader_url, "--state-dir", watchdog.state_dir]
        if apply:
            arguments += ["--apply", "--yes", "--airflow-url", url or airflow.url, "--wait", "5m"]
            arguments += ["--max-parallel", 16, *airflow.sign_in_options]
        folder = Path(tempfile.mkdtemp(prefix="recover-", dir=airflow.home))
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*COMMAND, "recover", "--format", "json", *map(str, [*arguments, *options])],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=CHECKOUT,
                env=environment(),
            )

    def finish(self):
        try:
            self.exit_code = self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
        stdout, self.stderr = self._stdout.read_text(), self._stderr.read_text()
        for secret in ("CANARY", self._airflow.token):
            assert secret not in stdout + self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        self.plans = {(each["dag_id"], each["run_id"]): each for each in json.loads(stdout or "[]")}
        return self

    def plan_of(self, trial):
        assert (trial.run.dag_id, trial.run.run_id) in self.plans, self.stderr
        return self.plans[trial.run.dag_id, trial.run.run_id]

    def results(self):
        return {run: plan["result"] for run, plan in self.plans.items()}


def recover(airflow, watchdog, *options, apply=True):
    return Recover(airflow, watchdog, *options, apply=apply).finish()
