"""Runs a daemon until a signal or a deadline ends it."""

import os
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from ti_watchdog.daemon.daemon import Daemon

TICK_SECONDS = 0.1


def serve(
    daemon: Daemon,
    keep_going: Callable[[], bool] = lambda: True,
    clean_up: Callable[[], None] = lambda: None,
) -> NoReturn:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _frame: signals.append(number))
    daemon.start()
    try:
        while not signals and keep_going():
            time.sleep(TICK_SECONDS)
            daemon.keep_time()
    finally:
        daemon.stop()
        clean_up()
    # Python would wait for a thread that is stuck on a socket, and is slow to take itself apart.
    # Output is unbuffered and the store is transactional, so nothing is left half done.
    os._exit(0)
