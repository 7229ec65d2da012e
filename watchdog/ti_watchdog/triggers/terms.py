"""The words that incidents and metrics use for an orphan."""

from enum import StrEnum

CLEARED = "cleared"


class OrphanCause(StrEnum):
    DANGLING_TRIGGER_ID = "dangling_trigger_id"
    DEFERRED_WITHOUT_TRIGGER = "deferred_without_trigger"
    STALE_TRIGGER_ID = "stale_trigger_id"
    UNREFERENCED_TRIGGER = "unreferenced_trigger"
    UNOWNED_TRIGGER = "unowned_trigger"
    OVERDUE_TIMEOUT = "overdue_timeout"


class WaitReason(StrEnum):
    """Why a trigger may rightly have no triggerer."""

    AT_CAPACITY = "at_capacity"
    UNSERVED_QUEUE = "unserved_queue"
