"""Mends many runs, a few at a time."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from ti_watchdog.errors import WatchdogError, describe_bug
from ti_watchdog.recovery.mending import Mending, Waiting

# Each look costs the database a dozen queries, so they grow rare while runs take their time.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 3.0


def mend_all(
    mendings: Sequence[Mending], most_at_once: int, on_end: Callable[[Mending], None]
) -> str | None:
    """Every one has an ending afterwards. Returns why the work stopped early, if it did."""
    try:
        _take_turns(deque(mendings), most_at_once, on_end)
    except KeyboardInterrupt:
        reason = "interrupted"
    except WatchdogError as error:
        reason = str(error)
    except Exception as error:
        reason = describe_bug(error)
    else:
        return None
    for mending in mendings:
        if mending.ending is None:
            mending.stop("the command stopped early")
    return reason


def _take_turns(
    queue: deque[Mending], most_at_once: int, on_end: Callable[[Mending], None]
) -> None:
    under_way: dict[Mending, Waiting] = {}
    pause = SHORTEST_PAUSE_SECONDS
    while queue or under_way:
        while queue and len(under_way) < most_at_once:
            under_way[queue[0]] = queue[0].run()
            queue.popleft()
            pause = SHORTEST_PAUSE_SECONDS
        for mending, steps in list(under_way.items()):
            next(steps, None)
            if mending.ending:
                del under_way[mending]
                on_end(mending)
        if under_way and (len(under_way) == most_at_once or not queue):
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
