"""Many rows packed into one text by the server.

A driver spends far longer on a row than the server does, so keys and states travel as one value.
"""

from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.snapshot import Snapshot

FIELD = "\x1f"
# A run id can be any text, so it goes last in a record, and no one character ends a record.
RECORD = "\x1e\x1c"


def pack(snapshot: Snapshot, *fields: str) -> str:
    """SQL for an aggregate of these fields of each row. No field may be NULL."""
    if snapshot.dialect == "mysql":
        return f"GROUP_CONCAT(CONCAT_WS('{FIELD}', {', '.join(fields)}) SEPARATOR '{RECORD}')"
    record = f" || '{FIELD}' || ".join(fields)
    function = "string_agg" if snapshot.dialect == "postgresql" else "group_concat"
    return f"{function}({record}, '{RECORD}')"


def as_text(snapshot: Snapshot, uuid_column: str) -> str:
    return f"CAST({uuid_column} AS text)" if snapshot.dialect == "postgresql" else uuid_column


def text_or_empty(column: str) -> str:
    return f"COALESCE({column} || '', '')"


def checksum(snapshot: Snapshot, text: str) -> str:
    """SQL for an aggregate that changes when the set of values does."""
    function = "hashtext" if snapshot.dialect == "postgresql" else "crc32"
    return f"COALESCE(SUM({function}({text})), 0)"


def read_packed(snapshot: Snapshot, sql: str, /, **parameters: object) -> list[str]:
    """The records of a query that selects `COUNT(*)` and a `pack`."""
    count, packed = snapshot.rows(sql, **parameters)[0]
    return records(whole(packed, count))


def whole(packed: str | None, count: int) -> str:
    """Return the text if it holds `count` records. MySQL cuts a long one short without an error."""
    packed = packed or ""
    if (packed.count(RECORD) + 1 if packed else 0) != count:
        raise OverLimitError(f"a read of {count} rows came back cut short: see max_allowed_packet")
    return packed


def records(packed: str) -> list[str]:
    return packed.split(RECORD) if packed else []
