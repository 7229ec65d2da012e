"""Kills a release's `recover --apply` between two steps, so that it leaves a note behind.

In each case the lost row is back by then, and only the note shows that work is left.
"""

import signal
import subprocess
from datetime import timedelta

from tests.recovery.stand_in import PASSWORD, USER, StandIn, is_step
from tests.support.airflow_db import shaped
from tests.support.daemon import COMMAND, environment
from tests.support.programs import CHECKOUT


def _lose_an_index_of_a_group(airflow):
    """The first step creates the row, and the second clears what ran without it."""
    run = airflow.start_run("grouped", "interrupted")
    run.produce("make", 3)
    for task, length in (("fixed.only", 2), ("group.first", 3), ("group.second", 3)):
        run.expand(task, length)
    run.cascade("group.first", 1)
    return run


def _lose_the_only_row(airflow):
    """The first step marks the run successful, so its row looks as if it had run."""
    airflow.publish("only", shaped(airflow, "victim"))
    run = airflow.start_run("only", "interrupted")
    run.cascade("victim")
    return run


LOSSES = {"2.11.2": _lose_the_only_row, "3.3.1": _lose_an_index_of_a_group}


def interrupt_recover(airflow, state_dir, scratch, **variables):
    airflow.behind = timedelta(minutes=5)
    run = LOSSES[airflow.release](airflow)
    run.succeed()
    run.finish()
    (scratch / "password").write_text(PASSWORD)

    def kill_at_the_second_write(method, path, body):
        if api.writes and is_step(method, path, body):
            api.is_scheduling = False
            process.kill()
            process.wait()
            return 502, {}
        return None

    with StandIn(airflow) as api:
        api.knows(run, **{"group.first": 3})
        api.intercept = kill_at_the_second_write
        command = [*COMMAND, "recover", "--apply", "--yes", "--state-dir", state_dir]
        command += ["--db-url", airflow.database.reader_url, "--airflow-url", api.url]
        command += ["--airflow-user", USER, "--airflow-password-file", scratch / "password"]
        with subprocess.Popen(command, cwd=CHECKOUT, env=environment(**variables)) as process:
            assert process.wait() == -signal.SIGKILL, "recover ended before its second step"
    assert len(api.writes) == 1
