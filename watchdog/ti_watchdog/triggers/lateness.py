"""When a deferral is late, and when the late ones point to their triggerer."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta

from ti_watchdog.triggers.model import Deferral, LateDeferral

TIMES_THE_USUAL = 3
# An earlier stall must not become the usual, but one long day in each week must.
USUAL_QUANTILE = 0.9
# One task that is late, in however many runs or indexes, is far more often late data.
FEWEST_LATE_DEFERRALS, FEWEST_LATE_TASKS = 3, 2

# They wait for a moment or a person, so earlier waits say nothing about this one.
UNPREDICTABLE_OPERATORS = ("TimeSensor", "TimeSensorAsync", "DateTimeSensor", "DateTimeSensorAsync")
UNPREDICTABLE_TRIGGERS = ("airflow.providers.standard.triggers.hitl.HITLTrigger",)


def can_be_late(deferral: Deferral) -> bool:
    return not (
        deferral.operator in UNPREDICTABLE_OPERATORS or deferral.classpath in UNPREDICTABLE_TRIGGERS
    )


def usual_wait(earlier: Sequence[timedelta]) -> timedelta | None:
    return sorted(earlier)[math.ceil(USUAL_QUANTILE * len(earlier)) - 1] if earlier else None


def is_late(deferral: Deferral, usual: timedelta, now: datetime, grace: timedelta) -> bool:
    return now - deferral.since > TIMES_THE_USUAL * usual + grace


def points_to_the_triggerer(late: Sequence[LateDeferral]) -> bool:
    tasks = {each.deferral.task for each in late}
    return len(late) >= FEWEST_LATE_DEFERRALS and len(tasks) >= FEWEST_LATE_TASKS
