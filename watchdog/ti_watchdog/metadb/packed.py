"""Many rows packed into one text by the server.

A driver spends far longer on a row than the server does, so keys and states travel as one value.
"""

from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.snapshot import Snapshot

FIELD = "\x1f"
RECORD = "\x1e"


def pack(snapshot: Snapshot, *fields: str) -> str:
    """SQL for an aggregate of these fields of each row. No field may be NULL."""
    record = f" || '{FIELD}' || ".join(fields)
    if snapshot.dialect == "mysql":
        return f"GROUP_CONCAT({record} SEPARATOR '{RECORD}')"
    function = "string_agg" if snapshot.dialect == "postgresql" else "group_concat"
    return f"{function}({record}, '{RECORD}')"


def text_or_empty(column: str) -> str:
    return f"COALESCE({column} || '', '')"


def checksum(snapshot: Snapshot, text: str) -> str:
    """SQL for an aggregate that changes when the set of values does."""
    function = "hashtext" if snapshot.dialect == "postgresql" else "crc32"
    return f"COALESCE(SUM({function}({text})), 0)"


def whole(packed: str | None, count: int) -> str:
    """Return the text if it holds `count` records. MySQL cuts a long one short without an error."""
    packed = packed or ""
    if (packed.count(RECORD) + 1 if packed else 0) != count:
        raise OverLimitError(f"a read of {count} rows came back cut short: see max_allowed_packet")
    return packed


def records(packed: str) -> list[str]:
    return packed.split(RECORD) if packed else []
