"""A stable name for each kind of deadlock, and what to do about it."""

from collections.abc import Iterable

from ti_watchdog.deadlocks.sql.attribution import (
    ORDER,
    TRIGGER_CLEANUP,
    TRIGGER_DELETE,
    TRIGGER_SWEEP,
    UNKNOWN,
    Operation,
)

NO_DETAIL = "no_detail"
UNPARSED = "unparsed"

_RESTARTS = (
    "The process that was rolled back may have exited. Check that the scheduler and the triggerer "
    "are running, and that both restart by themselves."
)
_NOTHING_LOST = "The rollback loses no row: Airflow repeats the work on a later loop."
_GUARD = (
    "No Airflow release mends this; from 3.4.0 the triggerer retries instead of exiting. The guard "
    "replaces the clean-up with one that waits for no row: see docs/guard.md. `ti-watchdog doctor` "
    "says whether it has been run on this release, and whether it is at work."
)
_CLEANUP = (_RESTARTS, _NOTHING_LOST, _GUARD)

ADVICE: dict[str, tuple[str, ...]] = {
    "trigger_cleanup_vs_timeout_sweep": (
        "The clean-up and the sweep update the same deferred tasks through different indexes, so "
        "they lock them in opposite orders (apache/airflow#65818).",
        *_CLEANUP,
        "To make it rarer, raise [scheduler] trigger_timeout_check_interval (15 s by default; "
        "time-outs then fire later), and avoid many deferrals that time out at one moment.",
    ),
    "trigger_cleanup_vs_trigger_event": (
        "The clean-up locks a task's index entry and then its row, while the trigger's event locks "
        "the row and then the index entry.",
        *_CLEANUP,
        "If the event was rolled back, the task stays deferred until its trigger fires again. "
        "Check that it has moved on.",
        "Each triggerer runs the clean-up about once a second: run no more than capacity needs.",
    ),
    "trigger_cleanup_vs_queueing": (
        "The clean-up scans tasks that are not deferred while the scheduler moves a batch of them "
        "to queued, and the two lock rows and index entries in opposite orders.",
        *_CLEANUP,
        "To make it rarer, lower [scheduler] max_tis_per_query, so that queueing locks fewer rows.",
    ),
    NO_DETAIL: (
        "The server logged this deadlock, but performance_schema.error_log holds only a report's "
        "headings, and a later deadlock had replaced it in the status text.",
        "Deadlocks close to it in time are likely of the same kind. To explain every one, set "
        "deadlocks.error_log to the server's error log file.",
    ),
    UNPARSED: (
        "The report is in a form that this version does not know. Its redacted lines are kept; "
        "read the original in the server's error log or in SHOW ENGINE INNODB STATUS.",
    ),
}
_WITH_CLEANUP = (
    "The triggerer's clean-up scans task_instance without a limit, so it can collide with any "
    "statement that changes a task's state or trigger.",
    _RESTARTS,
    _GUARD,
)
_WITH_UNKNOWN = (
    "At least one statement is missing, cut short, or not recognised. Its "
    "host and user show who sent it: look for plugins, maintenance DAGs and manual sessions.",
    "InnoDB rolled one transaction back whole. Check that its sender retried it.",
)
_OTHER = (
    _RESTARTS,
    "If it recurs, report it to Airflow: `ti-watchdog incidents export --format markdown "
    "--anonymize` writes the report.",
)


def in_order(operations: Iterable[Operation]) -> list[Operation]:
    """Each operation once, whichever transaction InnoDB happened to list first."""
    return sorted(set(operations), key=ORDER.index)


def signature_of(operations: list[Operation]) -> str:
    names = [operation.name for operation in in_order(operations)]
    if names == [UNKNOWN.name]:
        return UNKNOWN.name
    if len(names) == 1:
        names.append(names[0] if len(operations) > 1 else UNKNOWN.name)
    return "_vs_".join(names)


def advice_for(signature: str, operations: list[Operation]) -> tuple[str, ...]:
    if signature in ADVICE:
        return ADVICE[signature]
    if TRIGGER_CLEANUP in operations:
        return _WITH_CLEANUP
    if TRIGGER_DELETE in operations or TRIGGER_SWEEP in operations:
        return _RESTARTS, _GUARD
    return _WITH_UNKNOWN if UNKNOWN.name in signature else _OTHER
