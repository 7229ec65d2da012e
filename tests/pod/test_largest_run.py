"""The largest run that is judged by default stays within the default limits of both pods."""

import re
import threading
import time

import pytest

from tests.pod.watchdogs import BOTH, Watchdog, lone_sidecar, pod_of_kind, put_url
from tests.support import large
from tests.support.processes import wait_for
from ti_watchdog.config.settings import VanishedSettings

pytestmark = [pytest.mark.full_size, pytest.mark.timeout(3600)]

OTHER_ROWS = 2
MAPPED_ROWS = VanishedSettings().max_run_rows - OTHER_ROWS


class Peak:
    """`peak(what)` prints the most memory that the container had since the last call."""

    def __init__(self, limits):
        self._limits, self._most, self._done = limits, 0, threading.Event()
        self._since = time.monotonic()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def __call__(self, what):
        print(f"{what}: {self._most:,.0f} MiB, {time.monotonic() - self._since:.0f} s")
        self._most, self._since = 0, time.monotonic()

    def _watch(self):
        while not self._done.wait(0.02):
            self._most = max(self._most, self._limits.mebibytes())


def total(watchdog, metric):
    series = rf"^airflow_watchdog_{metric}(?:{{.*}})? (\S+)"
    return sum(map(float, re.findall(series, watchdog.get("/metrics")[1], re.MULTILINE)))


@pytest.mark.parametrize("kind", BOTH)
def test_it_is_judged_and_recover_runs_beside_the_daemon(kubelet, airflow_on, cleanup, kind):
    options = ["--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=512M"]
    airflow = airflow_on("mysql-8.0", options=options)
    run = large.mapped_run(airflow, MAPPED_ROWS)
    assert airflow.sql("SELECT COUNT(*) FROM task_instance")[0][0] == MAPPED_ROWS + OTHER_ROWS
    put_url(kubelet, airflow.database.reader_url)
    watchdog = Watchdog(kubelet, pod_of_kind(kubelet, kind))
    peak = cleanup.enter_context(Peak(watchdog.limits))

    def wait_until(condition, what):
        wait_for(lambda: watchdog.limits.kills() or condition(), what, seconds=1500, pause=2)
        assert not watchdog.limits.kills()
        peak(what)

    def store_and_plan(lost):
        def is_stored():
            is_counted = total(watchdog, "vanished_task_instances_total") == lost
            return is_counted and not total(watchdog, "undelivered_changes")

        wait_until(is_stored, f"The daemon, with {lost:,} lost")
        assert f"mapped, run {run.run_id}" in watchdog.cli("recover", exit_code=1)
        peak("With recover")
        assert not watchdog.limits.kills()

    wait_until(lambda: '"caught_up":true' in watchdog.get("/readyz")[1], "The daemon's start")
    run.cascade("wait", MAPPED_ROWS // 2)
    store_and_plan(1)
    # On the sidecar's quarter of a core the rest takes half an hour, under the same memory limit.
    if kind == "chart":
        [limits, sidecars] = (
            pod["containers"][0]["resources"]["limits"]
            for pod in (watchdog.pod.spec, lone_sidecar()["spec"])
        )
        assert limits["memory"] == sidecars["memory"]
        airflow.sql("DELETE FROM task_instance WHERE map_index > 0")
        store_and_plan(MAPPED_ROWS - 1)
