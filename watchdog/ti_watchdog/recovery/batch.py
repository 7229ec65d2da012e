"""Mends many runs, a few at a time, and those of one DAG one after the other."""

import time
from collections.abc import Callable, Iterable, Sequence

from ti_watchdog.errors import WatchdogError, describe_bug
from ti_watchdog.recovery.mending import Mending, Waiting

# Each look costs the database a dozen queries, so they grow rare while runs take their time.
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 3.0


def mend_all(
    mendings: Sequence[Mending], most_at_once: int, on_end: Callable[[Mending], None]
) -> str | None:
    """Every one has an ending afterwards. Returns why the work stopped early, if it did."""
    try:
        _take_turns(list(mendings), most_at_once, on_end)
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


def _take_turns(queue: list[Mending], most_at_once: int, on_end: Callable[[Mending], None]) -> None:
    under_way: dict[Mending, Waiting] = {}
    pause = SHORTEST_PAUSE_SECONDS
    while queue or under_way:
        while len(under_way) < most_at_once and (mending := _next_in(queue, under_way)):
            under_way[mending] = mending.run()
            queue.remove(mending)
            pause = SHORTEST_PAUSE_SECONDS
        at_first = len(under_way)
        for mending, steps in list(under_way.items()):
            next(steps, None)
            if mending.ending:
                del under_way[mending]
                on_end(mending)
        if len(under_way) == at_first:
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def _next_in(queue: Iterable[Mending], under_way: Iterable[Mending]) -> Mending | None:
    busy = {each.found.plan.run.dag_id for each in under_way}
    return next((each for each in queue if each.found.plan.run.dag_id not in busy), None)
