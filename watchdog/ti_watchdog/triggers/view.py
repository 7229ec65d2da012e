"""What an orphaned trigger shows to a person, and what to do about each cause.

Its evidence is read once and may be looked at days later, so each sentence is in the past and
gives the time. The terms have no tense: totals put open and resolved orphans in one row.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from ti_watchdog import words
from ti_watchdog.incident import Incident, Status
from ti_watchdog.timestamps import as_utc
from ti_watchdog.triggers.evidence import OrphanEvidence
from ti_watchdog.triggers.model import CLEARED, Doubt, OrphanCause, WaitReason
from ti_watchdog.view import CLOCK_TOLERANCE, Fact, IncidentView, Moment, Remedy, job_facts, known

OVER = "Nothing is left to do: the condition has cleared."

TERMS: dict[str, str] = {
    OrphanCause.DANGLING_TRIGGER_ID: "a task with the id of a missing trigger",
    OrphanCause.DEFERRED_WITHOUT_TRIGGER: "deferred with no trigger",
    OrphanCause.STALE_TRIGGER_ID: "a trigger held after the deferral",
    OrphanCause.UNREFERENCED_TRIGGER: "an unused trigger",
    OrphanCause.UNOWNED_TRIGGER: "a trigger with no live triggerer",
    OrphanCause.OVERDUE_TIMEOUT: "deferred past its time-out",
    OrphanCause.NO_DAG_VERSION: "a task with no DAG version",
    OrphanCause.TASK_NOT_IN_DAG_VERSION: "a task missing from its DAG version",
    OrphanCause.STALLED_TRIGGERER: "a live triggerer with no deferral ending",
    OrphanCause.WATCHER_WITHOUT_TRIGGER: "an asset watcher with no trigger",
    Doubt.MAY_BE_FULL: "the triggerers may have been full",
    Doubt.MAY_BE_ALIVE: "the triggerer may only have had a slow heartbeat",
    Doubt.MAY_START_IT: "it may have been Airflow 3.3.2, which starts such a trigger",
    Doubt.MAY_AWAIT_A_PARSE: "the DAG's file may have been waiting for its next parse",
}
# By the doubt if there is one, and else by the cause.
FINDINGS: dict[str | None, str] = {
    OrphanCause.DANGLING_TRIGGER_ID: "{task} referred to trigger {id}, which did not exist",
    OrphanCause.DEFERRED_WITHOUT_TRIGGER: "{task} was deferred, but had no trigger to wake it",
    OrphanCause.STALE_TRIGGER_ID: "{task} was no longer deferred, but still held trigger {id}",
    OrphanCause.UNREFERENCED_TRIGGER: "nothing referred to trigger {id}, and nothing had "
    "removed it",
    OrphanCause.UNOWNED_TRIGGER: "no live triggerer was running trigger {id}, so {task} could not "
    "wake",
    OrphanCause.OVERDUE_TIMEOUT: "{task} was still deferred although its time-out had passed",
    OrphanCause.NO_DAG_VERSION: "{task} had no DAG version, so no triggerer would start "
    "trigger {id}",
    OrphanCause.TASK_NOT_IN_DAG_VERSION: "{task} was not in its DAG version, so no triggerer could "
    "start trigger {id}, and other triggers could be held up with it",
    OrphanCause.WATCHER_WITHOUT_TRIGGER: "{watcher} had no trigger, so no event that it watches "
    "for could start {dag}",
    Doubt.MAY_BE_FULL: "no triggerer had taken trigger {id}, so {task} could not wake yet. "
    "They may all have been full",
    Doubt.MAY_BE_ALIVE: "the triggerer of trigger {id} was dead or had a slow heartbeat, "
    "so {task} may have been unable to wake",
    Doubt.MAY_START_IT: "{task} was not in its DAG version, and a triggerer had failed, "
    "perhaps over trigger {id}",
    Doubt.MAY_AWAIT_A_PARSE: "{watcher} had no trigger, so it could not start {dag}. "
    "The next parse of the DAG's file may have made one",
}


ALL_TRIED = ("2.11.2", "3.1.7", "3.3.1")

RUNS_AGAIN = (
    "A cleared task starts again from the beginning. If it had started work elsewhere, such as "
    "a job or a query, make sure first that doing so twice is safe."
)
BEFORE_A_RESTART = (
    "Before you start or restart a triggerer, mend any open orphan whose cause is no_dag_version "
    "or task_not_in_dag_version: on some releases such a row ends each triggerer that takes it."
)
NEVER_DELETE = "Never delete from the trigger table by hand: that deletes any task waiting on it."
NO_TASK_WAITS = "By itself this keeps no task waiting."
CLEAR = Remedy("Clear the task, without its downstream tasks, so that it defers anew.", ALL_TRIED)
CLEAN_UP = Remedy(
    "Start a triggerer if none runs: it cleans this up by itself. "
    "If one runs, look in its log for database errors and lock waits.",
    ALL_TRIED,
)
NEW_VERSION = (
    "If the run is active and its DAG is not paused, publish a new version of the DAG. A changed "
    "description is enough. The scheduler then moves the run's unfinished tasks to that version, "
    "and the trigger starts with nothing run twice."
)
WATCHERS_TRIED = ("3.0.6", "3.1.7", "3.3.1", "3.4.1")

# `test_deferrals.py` and `test_watchers.py` of `tests/e2e` follow these steps. No sentence names
# anything of the site's own, so an anonymized export keeps them whole.
ADVICE: dict[str, tuple[str | Remedy, ...]] = {
    OrphanCause.DANGLING_TRIGGER_ID: (
        RUNS_AGAIN,
        CLEAR,
        Remedy(
            "If the clear fails with a server error, as it does on Airflow 3.3.1 with MySQL, set "
            "this one row's trigger_id to NULL in the task_instance table, and clear it again.",
            ("3.3.1",),
        ),
        "A foreign key should prevent this, so find what switched foreign keys off. "
        "It is often a restore.",
    ),
    OrphanCause.DEFERRED_WITHOUT_TRIGGER: (RUNS_AGAIN, CLEAR),
    OrphanCause.STALE_TRIGGER_ID: (NO_TASK_WAITS, BEFORE_A_RESTART, CLEAN_UP, NEVER_DELETE),
    OrphanCause.UNREFERENCED_TRIGGER: (NO_TASK_WAITS, CLEAN_UP, NEVER_DELETE),
    OrphanCause.UNOWNED_TRIGGER: (
        "Read the triggerer's log for why its heartbeats stopped. From Airflow 3.2.2 on, "
        "a trigger that blocks its event loop stops them too.",
        BEFORE_A_RESTART,
        Remedy(
            "Start or restart the triggerer. It takes the trigger over, so clear no task.",
            ALL_TRIED,
        ),
    ),
    WaitReason.UNSERVED_QUEUE: (
        "No triggerer was seen to serve this trigger's queue or team, which may be intended.",
        Remedy("If it is not, start a triggerer for that queue or team.", ()),
    ),
    Doubt.MAY_BE_FULL: (
        "Compare what each triggerer holds with Airflow's [triggerer] capacity. If they are full, "
        "this trigger starts when another ends, and nothing is broken.",
        "If one has room, look in its log for database errors and lock waits.",
    ),
    Doubt.MAY_BE_ALIVE: (
        "Compare the age of the last heartbeat with Airflow's [triggerer] job_heartbeat_sec. "
        "If the triggerer stays silent for three minutes, this is confirmed.",
    ),
    OrphanCause.OVERDUE_TIMEOUT: (
        "The scheduler ends deferrals that time out. If one runs, look in its log for database "
        "errors and lock waits.",
        Remedy(
            "Start the scheduler if none runs. The task then fails, or is retried, as it should.",
            ALL_TRIED,
        ),
    ),
    OrphanCause.NO_DAG_VERSION: (
        "This is usually a task that deferred before an upgrade from Airflow 2. "
        "Restarting the triggerer does not help.",
        Remedy(NEW_VERSION, ("3.1.7", "3.3.1")),
        Remedy(
            "If the work is no longer wanted, mark the task as failed instead.", ("3.1.7", "3.3.1")
        ),
    ),
    OrphanCause.TASK_NOT_IN_DAG_VERSION: (
        "Do not restart a triggerer until this is mended. On Airflow 3.3.0 and 3.3.1 each one "
        "that takes this trigger exits, which holds up all its other triggers.",
        Remedy(f"{NEW_VERSION} That version must have the task.", ("3.3.1",)),
        Remedy(
            "If the task was taken out of the DAG on purpose, the scheduler marks it removed, but "
            "its row goes on ending triggerers. Once it is no longer deferred, set this one row's "
            "trigger_id to NULL in the task_instance table, as the triggerer's clean-up would.",
            ("3.3.1",),
        ),
        Remedy(
            "A run that is pinned to a bundle version is not moved. If the latest version has the "
            "task, clear the task with run_on_latest_version, which moves the run to that code. "
            + RUNS_AGAIN,
            (),
        ),
        "By its source, Airflow 3.3.2 starts such a trigger. If you run it, set airflow.release "
        "to say so, and this is no longer reported.",
    ),
    OrphanCause.STALLED_TRIGGERER: (
        "Check whether what the late tasks wait for has happened. If it has not, they are only "
        "late, and the triggerer needs nothing.",
        Remedy(
            "If it has, a trigger is probably blocking the event loop. To see which one needs its "
            "code mended, run py-spy dump on the triggerer's processes.",
            (),
        ),
        BEFORE_A_RESTART,
        Remedy(
            "Restart this triggerer. Its triggers are taken over, and no task needs clearing. "
            "A trigger that still blocks will stall the next one too.",
            ALL_TRIED,
        ),
    ),
    OrphanCause.WATCHER_WITHOUT_TRIGGER: (
        "Airflow makes a watcher's trigger when it parses the DAG's file, so restarting the "
        "triggerer does not help. Once the trigger runs, it can start the DAG for whatever has "
        "been waiting, such as the messages in a queue.",
        Remedy(
            "Start the DAG processor if none runs, and have the file parsed again: the Reparse "
            "button on the DAG's page sends PUT /api/v2/parseDagFile/FILE_TOKEN.",
            WATCHERS_TRIED,
        ),
        Remedy(
            "If the trigger stays away, or comes and goes, look for the same asset without this "
            "watcher, in a task's outlets or inlets or in another DAG's schedule. Airflow keeps "
            "only the watchers of the definition that it parsed last, so give each the same ones.",
            WATCHERS_TRIED,
        ),
    ),
}


def advice_for(cause: str | None, reason: str | None, is_over: bool = False) -> list[str]:
    """Steps for a condition that has cleared could only do harm."""
    steps = ADVICE.get(reason or "") or ADVICE.get(cause or "", ())
    return [OVER] if is_over else list(map(str, steps))


class OrphanView(IncidentView[OrphanEvidence]):
    title = "Orphaned trigger"
    check = "triggers"
    evidence_type = OrphanEvidence
    causes = tuple(OrphanCause)
    resolutions = (CLEARED,)
    terms = TERMS

    def facts(self) -> list[Fact]:
        found = self.evidence
        trigger, task = found["trigger"], found["task_instance"]
        return known(
            ("As it was at", words.moment_in_utc(self._seen_at)),
            ("Trigger", found["trigger_id"]),
            ("Class", trigger and trigger["classpath"]),
            *self._triggerer_facts(),
            *self._stall_facts(),
            *self._watcher_facts(),
            ("Queue", trigger and trigger["queue"]),
            ("Team", trigger and trigger["team_name"]),
            ("Task state then", task and words.state(task["state"])),
            ("Reason", self.term(found["reason"])),
            ("Grace period", f"{found['grace_seconds']:g} s"),
            *job_facts(found["jobs"], self.incident),
            ("Clocks", self._clocks()),
        )

    def reworded(self) -> Incident:
        evidence = {**self.evidence, "advice": self.advice()}
        return replace(self.incident, summary=self.summary(), evidence=evidence)

    def summary(self) -> str:
        sequel = " That has since cleared." if self._is_over else ""
        return f"At {words.moment_in_utc(self._seen_at)}, {self._finding()}.{sequel}"

    def group_summary(self, count: int) -> str:
        what, cause = words.counted(count, self.title.lower()), self.incident.cause
        return f"{what}: {TERMS.get(cause or '', 'another cause')} ({cause})."

    def impact(self, most_names: int | None = None) -> list[Fact]:
        over_at = words.moment_in_utc(self.incident.resolved_at)
        since = f"It had cleared by {over_at}" if over_at else "It has not been seen to clear"
        return [*super().impact(), ("Since then", since)]

    def advice(self) -> list[str]:
        """Made anew, so that it follows what is known of Airflow today."""
        return advice_for(self.incident.cause, self.evidence["reason"], self._is_over)

    def thing(self) -> str:
        if "stall" in self.evidence and (triggerer := self.evidence.get("triggerer")):
            return words.joined(f"triggerer {triggerer['id']}", triggerer["hostname"])
        if watcher := self.evidence.get("watcher"):
            return f"{self.incident.dag_id} / watcher {' or '.join(watcher['names'])}"
        trigger_id = self.evidence["trigger_id"]
        return f"trigger {trigger_id}" if trigger_id else super().thing()

    def moments(self) -> Iterator[Moment]:
        trigger, task = self.evidence["trigger"], self.evidence["task_instance"]
        yield trigger and trigger["created_at"], "The trigger was created"
        yield task and task["trigger_timeout"], "The time-out was set for this moment"
        yield self.evidence["first_seen_at"], "First seen in this condition"

    @property
    def _is_over(self) -> bool:
        return self.incident.status is Status.RESOLVED

    @property
    def _reported_at(self) -> datetime:
        return self.incident.opened_at or self.incident.detected_at

    @property
    def _seen_at(self) -> datetime:
        """Where the evidence does not say, it was read just before it was reported."""
        return as_utc(self.evidence.get("seen_at") or self._reported_at)

    def _finding(self) -> str:
        incident, found = self.incident, self.evidence
        if (stall := found.get("stall")) and (triggerer := found.get("triggerer")):
            host = f" on {triggerer['hostname']}" if triggerer["hostname"] else ""
            return (
                f"triggerer {triggerer['id']}{host} was sending heartbeats, but none of its "
                f"{stall['deferrals']:,} deferrals had been seen to end, and {stall['late']:,} "
                "had waited far longer than usual"
            )
        task = "what waited on it"
        if incident.task_id:
            task = f"task {self.task_name()} in run {incident.run_id} of {incident.dag_id}"
        finding = FINDINGS.get(found["reason"]) or FINDINGS.get(incident.cause)
        return (finding or "trigger {id} was orphaned").format(
            id=found["trigger_id"], task=task, watcher=self._watcher(), dag=incident.dag_id
        )

    def _watcher(self) -> str:
        if (watcher := self.evidence.get("watcher")) is None:
            return "a watcher"
        which = "watcher" if len(watcher["names"]) == 1 else "at least one of the watchers"
        return f"{which} {words.enumerated(watcher['names'])} of asset {watcher['asset']}"

    def _clocks(self) -> str | None:
        """Why the timeline has the report before the sighting."""
        lag = max(self._seen_at, as_utc(self.evidence["first_seen_at"])) - self._reported_at
        if lag <= CLOCK_TOLERANCE:
            return None
        return (
            f"The watchdog's was about {lag.total_seconds():,.0f} s behind the database's. "
            "When this was reported, acknowledged and resolved is by the watchdog's"
        )

    def _triggerer_facts(self) -> Iterator[tuple[str, str | int | None]]:
        trigger, triggerer = self.evidence["trigger"], self.evidence.get("triggerer")
        if not (triggerer and triggerer["is_owner"]):
            yield "Triggerer", trigger and (trigger["triggerer_id"] or "none")
        if triggerer:
            label = "Triggerer" if triggerer["is_owner"] else "Last triggerer"
            yield label, words.joined(f"job {triggerer['id']}", triggerer["hostname"])
            yield "Its last heartbeat then", words.moment_in_utc(triggerer["last_heartbeat_at"])
            yield "It ended", words.moment_in_utc(triggerer["ended_at"])

    def _watcher_facts(self) -> Iterator[tuple[str, str | None]]:
        if watcher := self.evidence.get("watcher"):
            yield "Asset", watcher["asset"]
            yield "Watcher", " or ".join(watcher["names"])
            yield "Class", watcher["classpath"]
            yield "DAG last parsed", words.moment_in_utc(watcher["dag_parsed_at"])

    def _stall_facts(self) -> Iterator[Fact]:
        if stall := self.evidence.get("stall"):
            yield "Deferrals", f"{stall['deferrals']:,}, of which {stall['late']:,} late"
            for late in stall["oldest_late"]:
                name = f"{late['dag_id']} / {late['run_id']} / {late['task_id']}"
                since, usual = words.moment_in_utc(late["deferred_at"]), late["usual_seconds"]
                usually = f"usually over within {max(math.ceil(usual), 1):,} s"
                yield "Late", f"{name}, deferred at {since}, {usually}"
