"""Splits a long read over short snapshots."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ti_watchdog.errors import OverLimitError
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.metadb.snapshot import Snapshot

Item = TypeVar("Item")
Result = TypeVar("Result")

TARGET_SECONDS = 0.25
LARGEST_BATCH = 500
# More in a row than this means that the server is slow, not that an item is large.
LONE_TIMEOUTS_IN_A_ROW = 3


def read_in_batches(
    database: MetadataDatabase,
    items: Sequence[Item],
    read: Callable[[Snapshot, Sequence[Item]], Result],
    on_too_large: Callable[[Item], None],
    first_size: int = 20,
) -> Iterator[tuple[Sequence[Item], Result]]:
    """Yield each batch and its result, outside its snapshot. Batches are sized by their time."""
    size, done, lone_timeouts = first_size, 0, 0
    while done < len(items):
        batch = items[done : done + size]
        started = time.monotonic()
        try:
            with database.snapshot() as snapshot:
                result = read(snapshot, batch)
        except OverLimitError:
            size = max(len(batch) // 8, 1)
            if len(batch) == 1:
                lone_timeouts += 1
                if lone_timeouts > LONE_TIMEOUTS_IN_A_ROW:
                    raise
                on_too_large(batch[0])
                done += 1
            continue
        growth = min(TARGET_SECONDS / max(time.monotonic() - started, 1e-6), 2)
        size = min(max(int(len(batch) * growth), 1), LARGEST_BATCH)
        done, lone_timeouts = done + len(batch), 0
        yield batch, result
