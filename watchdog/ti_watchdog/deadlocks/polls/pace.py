"""How often a server may be asked between two polls."""

import time
from collections.abc import Generator

from ti_watchdog.checks import Findings

# A look can hold up the server's locking, so looks may take a tenth of the time.
REST_PER_BUSY_SECOND = 9
# Looking ends this long before the next poll, which would otherwise be skipped.
HANDOVER_SECONDS = 0.05


def rest(interval: float, busy: float, deadline: float) -> Generator[Findings, None, bool]:
    """Wait for the next look. Returns False at once if that would end after the deadline."""
    seconds = max(interval, busy * REST_PER_BUSY_SECOND)
    if time.monotonic() + seconds + busy > deadline:
        return False
    # A long rest is taken in parts, so that the daemon can stop meanwhile.
    for _ in range(int(seconds)):
        time.sleep(1)
        yield Findings()
    time.sleep(seconds % 1)
    return True
