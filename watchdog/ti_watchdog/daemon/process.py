"""Runs a daemon until a signal or a deadline ends it."""

import os
import signal
import time
from collections.abc import Callable

from ti_watchdog.daemon.daemon import Daemon

TICK_SECONDS = 0.1


def serve(
    daemon: Daemon,
    keep_going: Callable[[], bool] = lambda: True,
    clean_up: Callable[[], None] = lambda: None,
) -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _frame: signals.append(number))
    daemon.start()
    try:
        while not signals and keep_going():
            time.sleep(TICK_SECONDS)
            daemon.keep_time()
    finally:
        all_threads_ended = daemon.stop()
        clean_up()
    if not all_threads_ended:
        # Python would wait for them. The store is transactional, so nothing is left half done.
        os._exit(0)
