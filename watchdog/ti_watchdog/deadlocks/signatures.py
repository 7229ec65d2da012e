"""The kinds of deadlock: a stable name for each, the same in plain words, and what to do."""

from collections.abc import Iterator

from ti_watchdog.deadlocks.evidence import DeadlockEvidence, StatementFacts
from ti_watchdog.deadlocks.report import CUT_STATEMENT, FROM_CLIENT, UNKNOWN_DETAIL
from ti_watchdog.deadlocks.sql.attribution import read_statement
from ti_watchdog.deadlocks.sql.masking import CUT_MARK
from ti_watchdog.deadlocks.sql.operations import (
    ASSET_FANOUT,
    BY_DESCRIPTION,
    CUT_SHORT,
    GUARD,
    ORDER,
    SEEN,
    TRIGGER_CLEANUP,
    TRIGGER_DELETE,
    TRIGGER_SWEEP,
    UNKNOWN,
    Operation,
)
from ti_watchdog.deadlocks.sql.senders import Sender
from ti_watchdog.words import enumerated, sentence

NO_DETAIL = "no_detail"
UNPARSED = "unparsed"
_AGAINST = "_vs_"
# Where two operations share a name, the first one describes it.
DESCRIPTIONS = {operation.name: operation.description for operation in reversed(ORDER)}
_NAMES = [operation.name for operation in ORDER]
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
_NOT_AIRFLOWS = (
    "One statement is none that Airflow is known to send. Its host and user show who sent it: look "
    "for plugins, maintenance DAGs and manual sessions. If it was the victim, its transaction was "
    "rolled back whole: check that its sender retried it."
)
_NOT_SHOWN = (
    "One statement is missing or cut short, so it may well be Airflow's own. Where the report has "
    "its host and user, they show who sent it."
)
_FANOUT = (
    "An asset's event queues the DAGs that wait for it in no fixed order, so two events at once "
    "can lock those rows in opposite orders (apache/airflow#69938)."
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
    names = sorted({each.name for each in operations}, key=_NAMES.index)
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
    fates = [line for lines in fates_of(found) for line in lines]
    if FROM_CLIENT in gaps:
        has_guard = engine == "innodb" and _GUARD in _for_innodb(found)
        reported = [_FANOUT] * (ASSET_FANOUT.name in signature)
        advice = [*_OTHER_SIDE[engine], *fates, *reported, _RESTARTS, *[_GUARD] * has_guard]
    elif engine == "innodb":
        advice = [*fates, *_for_innodb(found)]
    elif not any(side["waits_for"] for side in sides):
        advice = [*[_NOT_TERSE] * (UNKNOWN_DETAIL not in gaps), *fates, _RESTARTS]
    else:
        is_cut = CUT_STATEMENT in gaps and any(
            _is_cut(side) and _sent_as(side, found)[0] in (UNKNOWN, *CUT_SHORT) for side in sides
        )
        known = POSTGRESQL_ADVICE.get(signature) or _in_general(found)
        advice = [*fates, *known, *[_LONGER_STATEMENTS] * is_cut]
    # The victim's fate says whether anything has exited.
    return [line for line in advice if not (line is _RESTARTS and fates and found["victim"])]


def fates_of(found: DeadlockEvidence) -> Iterator[list[str]]:
    """What becomes of the victim, or of each side if none is named. The usual sender is first."""
    victim, sides = found["victim"], found["transactions"]
    suspects = sides[victim - 1 : victim] if victim else sides
    for operation, components in dict.fromkeys(_sent_as(side, found) for side in suspects):
        senders = [each for each in operation.senders if each.component in components]
        what = f"{'The' if victim else 'If the'} victim was {operation.description}"
        if len(senders) == 1:
            fate = _fate(operation, senders[0])
            yield [f"{what}. {sentence(fate)}" if victim else f"{what}: {fate}"]
        elif senders:
            usual, *others = (f"it came from {by.who}: {_fate(operation, by)}" for by in senders)
            first = f"{what}. If {usual}" if victim else f"{what}, and {usual}"
            yield [first, *(f"If {other}" for other in others)]


def _sent_as(side: StatementFacts, found: DeadlockEvidence) -> tuple[Operation, tuple[str, ...]]:
    if side["component"] == "unknown":  # An earlier release may have stored what is known today.
        statement = read_statement(side["statement"], engine=found.get("engine", "innodb"))
        return statement.operation, statement.components
    operation = BY_DESCRIPTION.get(side["description"], UNKNOWN)
    return operation, (side["component"], *side.get("other_components", ()))


def _fate(operation: Operation, sender: Sender) -> str:
    sites = [site for site, pairs in SEEN.items() if (operation, sender) in pairs]
    if sites:
        return f"{sender.fate} (Run on Airflow {enumerated(sites)}; the rest is from its source.)"
    return f"{sender.fate} (From Airflow's source; not run.)"


def _is_cut(side: StatementFacts) -> bool:
    return (side["statement"] or "").endswith(CUT_MARK)


def _for_innodb(found: DeadlockEvidence) -> tuple[str, ...]:
    names = found["signature"].split(_AGAINST)
    if found["signature"] in INNODB_ADVICE:
        return INNODB_ADVICE[found["signature"]]
    if TRIGGER_CLEANUP.name in names:
        return _WITH_CLEANUP
    if TRIGGER_DELETE.name in names or TRIGGER_SWEEP.name in names:
        return _RESTARTS, _GUARD
    return _WITH_GUARD if GUARD.name in names else _in_general(found)


def _in_general(found: DeadlockEvidence) -> tuple[str, ...]:
    sides = found["transactions"]
    operations = [_sent_as(side, found)[0] for side in sides]
    unknown = [side for side, each in zip(sides, operations, strict=True) if each is UNKNOWN]
    if any(side["statement"] and not _is_cut(side) for side in unknown):
        return _NOT_AIRFLOWS, _RESTARTS
    if unknown or len(sides) < 2:
        return _NOT_SHOWN, _RESTARTS
    return (_FANOUT,) if {each.name for each in operations} == {ASSET_FANOUT.name} else _OTHER
