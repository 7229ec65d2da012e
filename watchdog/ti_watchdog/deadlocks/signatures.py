"""The kinds of deadlock: a stable name for each, the same in plain words, and what to do."""

from ti_watchdog.deadlocks.evidence import DeadlockEvidence, is_recognised
from ti_watchdog.deadlocks.report import CUT_STATEMENT, FROM_CLIENT, UNKNOWN_DETAIL
from ti_watchdog.deadlocks.sql.attribution import (
    GUARD,
    ORDER,
    TRIGGER_CLEANUP,
    TRIGGER_DELETE,
    TRIGGER_SWEEP,
    UNKNOWN,
    Operation,
)
from ti_watchdog.deadlocks.sql.masking import CUT_MARK
from ti_watchdog.words import enumerated

NO_DETAIL = "no_detail"
UNPARSED = "unparsed"
_AGAINST = "_vs_"
# Where two operations share a name, the first one describes it.
DESCRIPTIONS = {operation.name: operation.description for operation in reversed(ORDER)}
_NOT_KNOWN = {
    UNKNOWN.name: "statements that are missing or not recognised",
    NO_DETAIL: "statements that the server did not log",
    UNPARSED: "a report that could not be read",
}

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
_FEWER_SWEEPS = (
    "To make it rarer, raise [scheduler] trigger_timeout_check_interval (15 s by default; "
    "time-outs then fire later), and avoid many deferrals that time out at one moment."
)

INNODB_ADVICE: dict[str, tuple[str, ...]] = {
    "trigger_cleanup_vs_timeout_sweep": (
        "The clean-up and the sweep update the same deferred tasks through different indexes, so "
        "they lock them in opposite orders (apache/airflow#65818).",
        *_CLEANUP,
        _FEWER_SWEEPS,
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
    "timeout_sweep_vs_trigger_event": (
        "The scheduler was timing deferred tasks out while a triggerer woke one of them, and the "
        "two locked its row and its index entries in opposite orders.",
        "The guard replaces neither statement. Installing it does not prevent this deadlock, and "
        "if it is installed, this is no sign that it has failed.",
        _RESTARTS,
        "The rollback loses no row. If the sweep was rolled back, the scheduler repeats it.",
        "If the event was rolled back, the task stays deferred until its trigger fires again or "
        "the sweep times it out. So it may have failed although what it waited for had happened: "
        "check how it ended.",
        f"{_FEWER_SWEEPS} The effect of this has not been measured.",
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
_WITH_GUARD = (
    "One side is the guard's own clean-up, which is no part of Airflow. If that was rolled back, "
    "the guard tries again, and its process goes on.",
    _RESTARTS,
    "The guard should wait for no row, but can on MySQL before 8.0.20 and at a gap lock: see "
    "docs/guard.md. If this recurs, report it to ti-watchdog, and not to Airflow. Keep the guard "
    "installed: without it rows can be lost.",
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


def signature_of(operations: list[Operation]) -> str:
    """The same whichever transaction the server happened to list first."""
    names = list(dict.fromkeys(each.name for each in sorted(operations, key=ORDER.index)))
    if names == [UNKNOWN.name]:
        return UNKNOWN.name
    if len(names) == 1:
        names.append(names[0] if len(operations) > 1 else UNKNOWN.name)
    return _AGAINST.join(names)


def in_words(signature: str) -> str:
    if signature in _NOT_KNOWN:
        return _NOT_KNOWN[signature]
    first, *others = (
        DESCRIPTIONS.get(name, UNKNOWN.description) for name in signature.split(_AGAINST)
    )
    if others == [first]:
        return f"{first}, on both sides"
    return " against ".join(filter(None, (first, enumerated(others))))


def advice_for(found: DeadlockEvidence) -> list[str]:
    engine, signature = found.get("engine", "innodb"), found["signature"]
    gaps, sides = found.get("gaps", ()), found["transactions"]
    if FROM_CLIENT in gaps:
        has_guard = engine == "innodb" and _GUARD in _for_innodb(signature)
        return [*_OTHER_SIDE[engine], _RESTARTS, *[_GUARD] * has_guard]
    if engine == "innodb":
        return list(_for_innodb(signature))
    if not any(side["waits_for"] for side in sides):
        return [_RESTARTS] if UNKNOWN_DETAIL in gaps else [_NOT_TERSE, _RESTARTS]
    is_cut = CUT_STATEMENT in gaps and any(
        not is_recognised(side) and (side["statement"] or "").endswith(CUT_MARK) for side in sides
    )
    return [
        *POSTGRESQL_ADVICE.get(signature, _in_general(signature)),
        *[_LONGER_STATEMENTS] * is_cut,
    ]


def _for_innodb(signature: str) -> tuple[str, ...]:
    names = signature.split(_AGAINST)
    if signature in INNODB_ADVICE:
        return INNODB_ADVICE[signature]
    if TRIGGER_CLEANUP.name in names:
        return _WITH_CLEANUP
    if TRIGGER_DELETE.name in names or TRIGGER_SWEEP.name in names:
        return _RESTARTS, _GUARD
    return _WITH_GUARD if GUARD.name in names else _in_general(signature)


def _in_general(signature: str) -> tuple[str, ...]:
    return _WITH_UNKNOWN if UNKNOWN.name in signature else _OTHER
