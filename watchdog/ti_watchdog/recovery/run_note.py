"""What is written to a run's note in Airflow, for whoever comes across the run later."""

from datetime import datetime

from ti_watchdog.vanished.plan.steps import MarkRun, Pause, Plan, Why, named
from ti_watchdog.words import moment


def what_is_done(plan: Plan, now: datetime) -> str:
    marked = {why: [mark.key for mark in plan.owed_marks if mark.why is why] for why in Why}
    why = f"Airflow had lost the task instance of {named(plan.lost)}, which is being restored."
    parts = [
        f"ti-watchdog recover, {moment(now)} UTC:",
        why if plan.lost else "A task instance was lost, and its work is being finished.",
        MarkRun("failed") in plan.steps and "The run was marked failed only to start it again.",
        *(
            f"{label}: {named(keys)}."
            for label, keys in (
                ("Runs again", plan.reruns),
                ("Marked successful without running, by choice", marked[Why.IT_IS_DONE]),
                ("Cleared and marked back, and must not run", marked[Why.TO_PUT_IT_BACK]),
            )
            if keys
        ),
        Pause() in plan.steps
        and "If the DAG is still paused, run `ti-watchdog recover` again and let it unpause.",
    ]
    return " ".join(part for part in parts if part)


def made_room(plan: Plan, now: datetime) -> str:
    return (
        f"ti-watchdog recover, {moment(now)} UTC: Queued again with its tasks untouched, so that "
        f"the run {plan.run.run_id}, which it waits for, can redo the work of a lost task instance."
    )
