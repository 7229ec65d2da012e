"""What to do about each kind of deadlock."""

from ti_watchdog.deadlocks.explain.signatures import NO_DETAIL, UNPARSED
from ti_watchdog.deadlocks.report import Report
from ti_watchdog.deadlocks.sql.attribution import (
    TRIGGER_CLEANUP,
    TRIGGER_DELETE,
    TRIGGER_SWEEP,
    UNKNOWN,
    Operation,
)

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

INNODB_ADVICE: dict[str, tuple[str, ...]] = {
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
    "The server rolled one transaction back whole. Check that its sender retried it.",
)
_OTHER = (
    _RESTARTS,
    "If it recurs, report it to Airflow: `ti-watchdog incidents export --format markdown "
    "--anonymize` writes the report.",
)

# The guard does nothing on PostgreSQL, and InnoDB's reasons do not hold there.
POSTGRESQL_ADVICE: dict[str, tuple[str, ...]] = {
    "scheduling_vs_run_update": ("apache/airflow#27473 reports this pair on Airflow 2.", *_OTHER),
    "scheduling_vs_task_state": ("apache/airflow#23361 reports this pair on Airflow 2.", *_OTHER),
    "version_update_vs_task_state": (
        "apache/airflow#66734 reports this pair on Airflow 3.2.1.",
        *_OTHER,
    ),
}
_OTHER_SIDE = {
    "innodb": (
        "Only the server knows the other side. It keeps its latest deadlock until the next one or "
        "a restart: mysql -e 'SHOW ENGINE INNODB STATUS\\G' | ti-watchdog deadlocks -",
        "To keep every report in the server's error log, set innodb_print_all_deadlocks = ON. "
        "That log then holds whole statements, task arguments included.",
    ),
    "postgresql": (
        "The server's log has the statements of all sides, under `deadlock detected` and the same "
        "process ids. Give that part of it to `ti-watchdog deadlocks`.",
    ),
}
_LONGER_STATEMENTS = (
    "Airflow's locking reads are longer than what PostgreSQL keeps of a statement. "
    "`ti-watchdog doctor` gives the setting with which the next one can be named."
)
_NOT_TERSE = (
    "If log_error_verbosity is terse, set it to default: the next report then has all sides."
)


def advice_for(report: Report, signature: str, operations: list[Operation]) -> list[str]:
    if report.is_from_client:
        has_guard = report.engine == "innodb" and _GUARD in _for_innodb(signature, operations)
        return [*_OTHER_SIDE[report.engine], _RESTARTS, *[_GUARD] * has_guard]
    if report.engine == "innodb":
        return list(_for_innodb(signature, operations))
    if not report.locks:
        return [_NOT_TERSE, _RESTARTS]
    sides = zip(report.transactions, operations, strict=True)
    is_cut = any(side.is_statement_cut and operation is UNKNOWN for side, operation in sides)
    return [
        *POSTGRESQL_ADVICE.get(signature, _in_general(signature)),
        *[_LONGER_STATEMENTS] * is_cut,
    ]


def _for_innodb(signature: str, operations: list[Operation]) -> tuple[str, ...]:
    if signature in INNODB_ADVICE:
        return INNODB_ADVICE[signature]
    if TRIGGER_CLEANUP in operations:
        return _WITH_CLEANUP
    if TRIGGER_DELETE in operations or TRIGGER_SWEEP in operations:
        return _RESTARTS, _GUARD
    return _in_general(signature)


def _in_general(signature: str) -> tuple[str, ...]:
    return _WITH_UNKNOWN if UNKNOWN.name in signature else _OTHER
