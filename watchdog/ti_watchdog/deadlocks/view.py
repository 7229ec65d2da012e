"""What a deadlock, its locks and its transactions show to a person. All of it is in the past."""

from collections.abc import Iterator, Sequence
from typing import cast

from ti_watchdog import words
from ti_watchdog.deadlocks.evidence import (
    DeadlockedParty,
    DeadlockEvidence,
    LockedRow,
    LockFacts,
    LockWait,
    Party,
    is_recognised,
)
from ti_watchdog.deadlocks.explain import worded
from ti_watchdog.deadlocks.signatures import advice_for, fates_of, in_words
from ti_watchdog.incident import Incident
from ti_watchdog.view import Fact, IncidentView, Section, known

SOURCES = {
    "status": "SHOW ENGINE INNODB STATUS",
    "error_log_file": "the server's error log",
    "error_log_table": "performance_schema.error_log",
    "activity": "pg_stat_activity, before the server broke the cycle",
    "text": "a saved text",
}
PARSED = {
    "partial": "The report is incomplete",
    "headings": "The server logged only the report's headings",
    "failed": "The report could not be parsed",
}
FATES_IN_A_MESSAGE = 2
MODES = {"X": "exclusive", "S": "shared", "IX": "intention exclusive", "IS": "intention shared"}
SCOPES = {
    "record": "row lock",
    "next_key": "row and gap lock",
    "gap": "gap lock",
    "insert_intention": "insert intention",
    "table": "table lock",
}


class DeadlockView(IncidentView[DeadlockEvidence]):
    title = "Deadlock"
    check = "deadlocks"
    evidence_type = DeadlockEvidence

    def facts(self) -> list[Fact]:
        found = self.evidence
        return known(
            ("Signature", self.detail()),
            ("Occurred", self._occurred()),
            ("Victim", f"transaction {found['victim']}" if found["victim"] else "not named"),
            ("Read from", SOURCES.get(found["source"])),
            ("Note", PARSED.get(found["parsed"])),
            *(("Note", gap) for gap in found.get("gaps", [])),
            ("Note", found.get("before_start") and "It happened before the watchdog started"),
            *(("Also held", lock_text(lock)) for lock in found["other_locks"]),
        )

    def reworded(self) -> Incident:
        return worded(cast(Incident[DeadlockEvidence], self.incident))

    def thing(self) -> str:
        return self.evidence["table"] or "unknown table"

    def verdict(self) -> str:
        signature = self.evidence["signature"]
        return f"{words.sentence(in_words(signature))} ({signature})"

    def detail(self) -> str:
        signature = self.evidence["signature"]
        return f"{signature} ({in_words(signature)})"

    def group_summary(self, count: int) -> str:
        return f"{words.counted(count, self.title.lower())}: {self.detail()}."

    def group_facts(self, some: Sequence[Incident], count: int) -> list[Fact]:
        found = (cast(DeadlockEvidence, each.evidence) for each in some)
        fates = dict.fromkeys(lines[0] for each in found for lines in fates_of(each))
        return known(
            ("Occurred" if count == 1 else "One occurred", self._occurred()),
            *(("What follows", fate) for fate in list(fates)[:FATES_IN_A_MESSAGE]),
        )

    def dag_in_totals(self) -> str:
        """None, as it is chance which DAG's row was locked."""
        return ""

    def details(self) -> Iterator[Section]:
        found = self.evidence
        for place, party in enumerate(found["transactions"], 1):
            fate = ", rolled back" if place == found["victim"] else ""
            yield _section(f"Transaction {place}{fate}", party, deadlocked_facts(party, found))
        for wait in found.get("lock_waits", []):
            if blocker := wait["blocker"]:
                title = f"Blocker of a transaction that had waited {how_long(wait)}"
                yield _section(title, blocker, party_facts(blocker, wait))
        yield Section("Lines that were not understood, redacted", code=found["unparsed_lines"])

    def advice(self) -> list[str]:
        """Today's, as more may be known than when it was stored."""
        return advice_for(self.evidence)

    def _occurred(self) -> str | None:
        found = self.evidence
        if not found["occurred_at"]:
            is_dated = found["source"] != "text"
            return f"before {words.moment_in_utc(self.incident.detected_at)}" if is_dated else None
        zone = "(its time zone is not known)" if found["time_zone_assumed"] else "UTC"
        return f"{words.moment(found['occurred_at'])} {zone}"


def how_long(wait: LockWait) -> str:
    return f"{_seconds(wait['waited_seconds'])} at {words.moment_in_utc(wait['seen_at'])}"


def party_facts(party: Party, within: DeadlockEvidence | LockWait) -> list[Fact]:
    seconds = party["active_seconds"]
    session = words.joined(
        party["trx_id"] and f"transaction {party['trx_id']}",
        party["thread_id"] and f"{_session_word(within)} {party['thread_id']}",
        party["user"] and "@".join(filter(None, (party["user"], party["host"]))),
        seconds is not None and f"had been active for {_seconds(seconds)}",
    )
    others = words.enumerated(party.get("other_components", ()), "or")
    return known(("Issued by", issuer(party)), ("Or by", others), ("Session", session))


def _session_word(within: DeadlockEvidence | LockWait) -> str:
    return "process" if within.get("engine") == "postgresql" else "thread"


def blocker_place(party: DeadlockedParty, deadlock: DeadlockEvidence) -> int | None:
    if deadlock.get("engine") != "postgresql" or party["blocked_by"] is None:
        return party["blocked_by"]
    places = enumerate(deadlock["transactions"], 1)
    return next((place for place, each in places if each["thread_id"] == party["blocked_by"]), None)


def deadlocked_facts(party: DeadlockedParty, deadlock: DeadlockEvidence) -> list[Fact]:
    blocker = deadlock.get("engine") == "postgresql" and party["blocked_by"]
    return party_facts(party, deadlock) + known(
        *(("Held", lock_text(lock)) for lock in party["holds"]),
        ("Waited for", party["waits_for"] and lock_text(party["waits_for"])),
        ("Blocked by", blocker and f"process {blocker}"),
    )


def issuer(party: Party) -> str:
    """Who runs a statement."""
    if party["component"] == "unknown":
        return party["operation"]
    return f"{party['component']}: {party['operation']}"


def what_it_ran(party: Party) -> str:
    return words.sentence(party["description"]) if is_recognised(party) else "An unknown statement"


def who_ran_it(party: Party, deadlock: DeadlockEvidence) -> str:
    if is_recognised(party):
        return issuer(party)
    return f"{_session_word(deadlock)} {party['thread_id'] or 'unknown'}"


def lock_text(lock: LockFacts) -> str:
    rows = "; ".join(map(locked_row, lock["rows"]))
    return f"{lock_kind(lock)} on {lock_place(lock)}" + (f" ({rows})" if rows else "")


def lock_kind(lock: LockFacts) -> str:
    if "target" in lock:
        return lock["mode"]
    return f"{MODES.get(lock['mode'], lock['mode'])} {SCOPES.get(lock['scope'], 'lock')}"


def lock_place(lock: LockFacts) -> str:
    if "target" in lock:
        return lock["target"] + (f", for {lock['table']}" if lock["table"] else "")
    return f"{lock['table']}.{lock['index']}" if lock["index"] else lock["table"]


def locked_row(row: LockedRow) -> str:
    task = words.task_name(row.get("task_id"), row.get("map_index"))
    names = " / ".join(filter(None, (row.get("dag_id"), row.get("run_id"), task)))
    others: dict[str, str | int | None] = {
        "trigger": row.get("trigger_id"),
        "run": row.get("dag_run_id"),
        "state": row.get("state"),
        "task instance": None if task else row.get("id"),
    }
    details = (f"{label} {value}" for label, value in others.items() if value is not None)
    return words.joined(names, *details)


def _seconds(whole: int) -> str:
    return f"{whole:,} s" if whole > 0 else "under a second"


def _section(title: str, party: Party, facts: list[Fact]) -> Section:
    code = [party["statement"]] if party["statement"] else []
    return Section(title, facts, code=code, language="sql")
