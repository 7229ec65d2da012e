"""`ti-watchdog` on a clock that is SKEW_HOURS off, and that SIGUSR1 sets back an hour."""

import os
import signal
import time

import time_machine

from ti_watchdog.cli import main

clock = time_machine.travel(time.time() + 3600 * float(os.environ["SKEW_HOURS"])).start()
signal.signal(signal.SIGUSR1, lambda *_: clock.shift(-3600))
main()
