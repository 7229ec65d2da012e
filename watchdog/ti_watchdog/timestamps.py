"""Times and durations: always UTC inside, one text form outside."""

import re
from datetime import UTC, datetime, timedelta
from typing import overload

# 500ms, 5s, 1.5m, 1h30m, 7d
DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*")
UNIT_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
LONGEST_DURATION = timedelta(days=36500)


def utc_now() -> datetime:
    return datetime.now(UTC)


@overload
def as_utc(value: datetime | str) -> datetime: ...
@overload
def as_utc(value: None) -> None: ...
def as_utc(value: datetime | str | None) -> datetime | None:
    """Read a time as a driver or JSON gives it. One without a zone is UTC."""
    if value is None:
        return None
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)


@overload
def iso(moment: datetime) -> str: ...
@overload
def iso(moment: None) -> None: ...
def iso(moment: datetime | None) -> str | None:
    """Write a time at a fixed width, so that text order is time order."""
    if moment is None:
        return None
    return as_utc(moment).replace(tzinfo=None).isoformat(timespec="microseconds") + "Z"


def parse_duration(text: str) -> timedelta:
    """Read `5s` or `1h30m`. A bare number is seconds."""
    text = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        text += "s"
    if not text or DURATION.sub("", text):
        raise ValueError("expected a duration such as 500ms, 5s, 10m, 48h or 7d")
    seconds = sum(float(amount) * UNIT_SECONDS[unit] for amount, unit in DURATION.findall(text))
    if seconds > LONGEST_DURATION.total_seconds():
        raise ValueError("expected a duration of at most 100 years")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    """Write a duration in the largest unit that keeps it exact."""
    milliseconds = round(duration.total_seconds() * 1000)
    for unit in ("d", "h", "m", "s"):
        size = int(UNIT_SECONDS[unit] * 1000)
        if milliseconds and milliseconds % size == 0:
            return f"{milliseconds // size}{unit}"
    return f"{milliseconds}ms" if milliseconds else "0s"


def parse_moment(text: str, now: datetime) -> datetime:
    """Read a point in time given as an age (`48h`) or an ISO date."""
    try:
        return as_utc(text.strip())
    except (ValueError, OverflowError):
        pass
    try:
        return now - parse_duration(text)
    except ValueError:
        raise ValueError("expected an age such as 48h, or a date such as 2026-01-05") from None
