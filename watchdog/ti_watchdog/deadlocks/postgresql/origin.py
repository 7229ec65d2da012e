"""When a message was logged and for which session, from the prefix of its line."""

import re
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from typing import NamedTuple

# 2026-01-05 10:00:03.120 CET
_TIME = re.compile(
    r"(?P<time>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)"
    r"(?: ?(?P<zone>[A-Z]{1,5}(?![A-Za-z])|[+-]\d\d(?::?\d\d)?))?"
)
# Hours east of UTC. Those with several meanings, such as CST, IST and PST, are left out.
_ZONES = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "BST": 1, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2},
    **{"SAST": 2, "EEST": 3, "MSK": 3, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13, "EDT": -4, "EST": -5, "MDT": -6, "MST": -7, "PDT": -7},
}
_ANY_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)? (?:[A-Za-z]+|[+-]\d+)"
# The escapes of log_line_prefix. Any other may stand for anything.
_ESCAPES = {
    "m": ("time", _ANY_TIME),
    "t": ("time", _ANY_TIME),
    "n": ("epoch", r"\d{1,10}\.\d{3}"),
    "p": ("pid", r"\d{1,10}"),
    "u": ("user", r".{0,63}?"),
    "d": ("database", r"[^@]{0,63}?"),
    "h": ("host", r"[\w.:\[\]-]{0,255}?"),
    "r": ("host", r"[\w.:\[\]-]{0,255}?(?:\(\d+\))?"),
}
# Those of Debian, RDS and Cloud SQL, for a text that comes without its server.
_COMMON_PREFIXES = ("%m [%p] %u@%d ", "%t:%r:%u@%d:[%p]:", "%m [%p]: [%l-1] db=%d,user=%u ")
_BRACKETED_PID = re.compile(r"\[(\d{1,10})\]")
_ACCOUNT_PART = re.compile(r"[\w.:@\[\]-]{1,255}")


class Origin(NamedTuple):
    time: datetime | None = None
    pid: int | None = None
    user: str | None = None
    host: str | None = None
    database: str | None = None


def origin_of(**fields: object) -> Origin:
    """From texts that may be absent, empty or nonsense."""
    time, pid, user, host, database = (str(fields.get(name) or "") for name in Origin._fields)
    host = host.partition("(")[0]  # The port follows.
    return Origin(
        parse_time(time),
        int(pid) if re.fullmatch(r"\d{1,10}", pid) else None,
        user if _ACCOUNT_PART.fullmatch(user) else None,
        host if _ACCOUNT_PART.fullmatch(host) else None,
        database or None,
    )


def read_prefix(prefix: str, setting: str | None) -> Origin:
    """Only the server's own `setting` can say for sure which word is the database."""
    for candidate in _COMMON_PREFIXES if setting is None else (setting,):
        if match := _pattern(candidate.lstrip()).fullmatch(prefix.lstrip()):
            origin = origin_of(**match.groupdict())
            if epoch := match.groupdict().get("epoch"):
                return origin._replace(time=datetime.fromtimestamp(float(epoch), UTC))
            return origin
    pid = _BRACKETED_PID.search(prefix)
    return origin_of(time=prefix, pid=pid and pid[1])


def parse_time(text: str) -> datetime | None:
    """The first time in the text. It is naive if its zone is not known."""
    if (match := _TIME.search(text)) is None:
        return None
    zone = match["zone"] or ""
    try:
        moment = datetime.fromisoformat(match["time"] + (zone if zone[:1] in "+-" else ""))
    except ValueError:
        return None
    if zone in _ZONES:
        moment = moment.replace(tzinfo=timezone(timedelta(hours=_ZONES[zone])))
    return moment if 1970 < moment.year < 9999 else None


@lru_cache(maxsize=8)
def _pattern(setting: str) -> re.Pattern[str]:
    named: set[str] = set()

    def translate(part: re.Match[str]) -> str:
        padding, letter = part.groups()
        if letter is None or letter == "%":
            return re.escape(part[0][-1])
        if letter == "q":  # It only ends the prefix of processes that have no session.
            return ""
        name, pattern = _ESCAPES.get(letter, ("", r".{0,100}?"))
        if name and name not in named:
            named.add(name)
            pattern = f"(?P<{name}>{pattern})"
        return f" *{pattern} *" if padding else pattern

    return re.compile(re.sub(r"%(-?\d+)?(.)|.", translate, setting, flags=re.DOTALL))
