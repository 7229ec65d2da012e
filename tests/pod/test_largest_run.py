"""The largest run that is judged by default stays within the default limits of both pods."""

import threading

import pytest

from tests.pod.watchdogs import BOTH, Watchdog, pod_of_kind, put_url
from tests.support import large
from tests.support.processes import wait_for
from ti_watchdog.config.settings import VanishedSettings

pytestmark = [pytest.mark.full_size, pytest.mark.timeout(3600)]

OTHER_ROWS = 2
MAPPED_ROWS = VanishedSettings().max_run_rows - OTHER_ROWS


class Peak:
    """`peak(what)` prints the most memory that the container has had since the last call."""

    def __init__(self, limits):
        self._limits, self._most, self._done = limits, 0, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def __call__(self, what):
        print(f"{what}: {self._most:,.0f} MiB", flush=True)
        self._most = 0

    def _watch(self):
        while not self._done.wait(0.02):
            self._most = max(self._most, self._limits.mebibytes())


@pytest.mark.parametrize("kind", BOTH)
def test_it_is_judged_and_recover_runs_beside_the_daemon(kubelet, airflow_on, kind):
    airflow = airflow_on("mysql-8.0", options=["--innodb-buffer-pool-size=1G"])
    run = large.mapped_run(airflow, MAPPED_ROWS)
    assert airflow.sql("SELECT COUNT(*) FROM task_instance")[0][0] == MAPPED_ROWS + OTHER_ROWS
    put_url(kubelet, airflow.database.reader_url)
    watchdog = Watchdog(kubelet, pod_of_kind(kubelet, kind))

    def wait_until(condition, what):
        wait_for(lambda: watchdog.limits.kills() or condition(), what, seconds=1500, pause=2)
        assert not watchdog.limits.kills()

    def has_stored(count):
        line = f'open_vanished_task_instances{{confidence="confirmed",dag_id="mapped"}} {count}'
        return lambda: watchdog.has_metric(line)

    with Peak(watchdog.limits) as peak:
        wait_until(lambda: '"caught_up":true' in watchdog.get("/readyz")[1], "the first audit")
        peak("The daemon's start")
        run.cascade("wait", MAPPED_ROWS // 2)
        wait_until(has_stored(1), "the loss")
        peak("One row lost")
        assert f"wait[{MAPPED_ROWS // 2}]" in watchdog.cli("recover", exit_code=1)
        peak("With recover")
