"""A stable name for each kind of deadlock."""

from collections.abc import Iterable

from ti_watchdog.deadlocks.sql.attribution import ORDER, UNKNOWN, Operation

NO_DETAIL = "no_detail"
UNPARSED = "unparsed"


def in_order(operations: Iterable[Operation]) -> list[Operation]:
    """Each operation once, whichever transaction the server happened to list first."""
    return sorted(set(operations), key=ORDER.index)


def signature_of(operations: list[Operation]) -> str:
    names = list(dict.fromkeys(operation.name for operation in in_order(operations)))
    if names == [UNKNOWN.name]:
        return UNKNOWN.name
    if len(names) == 1:
        names.append(names[0] if len(operations) > 1 else UNKNOWN.name)
    return "_vs_".join(names)
