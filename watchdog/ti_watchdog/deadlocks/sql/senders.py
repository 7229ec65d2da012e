"""Who sends Airflow's statements, and what each does when the server rolls one back.

It is read from the source of Airflow 2.7 to 3.4. `operations.SEEN` lists what was also run.
"""

from typing import NamedTuple

ONLY_IN_AIRFLOW_2 = ("worker", "webserver")
ONLY_IN_AIRFLOW_3 = ("api-server",)


class Sender(NamedTuple):
    """A component has several, as its answer to an error depends on what it was doing."""

    component: str
    who: str
    fate: str
    """It continues a sentence."""


_TRIES = "tries again, up to 3 times in all ([database] max_db_retries)"
_SCHEDULER_IS_DOWN = (
    "No task starts until a scheduler runs again, and with the LocalExecutor the tasks that it "
    "was running may fail. Check that it has restarted."
)
_TRIGGERER_IS_DOWN = (
    "Deferred tasks stay deferred until a triggerer runs their triggers anew. Check that it has "
    "restarted."
)
_TRY_FAILS = (
    "the task's try fails, even if its work was done. The task runs again if it has retries left."
)
_ASKS_AGAIN = (
    "the API server answers 500 and the worker asks again, up to 5 times in all "
    "([workers] execution_api_retries)"
)


def _scheduler(fate: str) -> Sender:
    return Sender("scheduler", "the scheduler", fate)


SCHEDULER_EXITS = _scheduler(f"it is not retried, and the scheduler exits. {_SCHEDULER_IS_DOWN}")
SCHEDULER_RETRIES = _scheduler(
    f"the scheduler {_TRIES}, and exits only if every try fails. No task is affected."
)
SCHEDULER_MAY_EXIT = _scheduler(
    f"in some of its steps the scheduler tries again, and in others it exits. {_SCHEDULER_IS_DOWN}"
)
# `_create_dag_runs` swallows the error, and then goes on with a session that it cannot use.
SCHEDULER_PLANS = _scheduler(
    f"the scheduler {_TRIES}, unless the error comes while it is creating a scheduled run. Then "
    "it exits, and no task starts until a scheduler runs again. No run is left out."
)
# It tries again without a rollback, which PostgreSQL refuses. So do two more below.
SCHEDULER_SWEEPS = _scheduler(
    f"on MySQL the scheduler {_TRIES}. On PostgreSQL those tries fail, and Airflow 2.7 makes "
    "none. Then it exits, and no task starts until a scheduler runs again."
)


def _triggerer(fate: str) -> Sender:
    return Sender("triggerer", "the triggerer", fate)


TRIGGERER_CLEANS = _triggerer(
    f"on MySQL the triggerer {_TRIES}. On PostgreSQL those tries fail before Airflow 3.4.0. If "
    "all fail it exits, and deferred tasks wait until a triggerer runs again."
)
TRIGGERER_DELETES = _triggerer(
    f"from Airflow 3.4.0 the triggerer {_TRIES}. Before that it exits. {_TRIGGERER_IS_DOWN}"
)
TRIGGERER_EXITS = _triggerer(f"it is not retried, and the triggerer exits. {_TRIGGERER_IS_DOWN}")
WATCHER = Sender(
    "triggerer",
    "the triggerer, for an asset watcher",
    "it is not retried, and the triggerer exits. The event is not saved, so no DAG starts for it "
    "unless the watcher sees it again. Check that the triggerer has restarted.",
)

_GUARD_GOES_ON = "the guard tries again, and its process goes on. No task is affected."
GUARD_IN_TRIGGERER = _triggerer(_GUARD_GOES_ON)
GUARD_IN_SCHEDULER = _scheduler(_GUARD_GOES_ON)


def _processor(fate: str) -> Sender:
    return Sender("dag-processor", "the DAG processor", fate)


PROCESSOR_RETRIES = _processor(
    f"for most of its update the DAG processor {_TRIES}. Otherwise the DAG stays as it was until "
    "its file is parsed again, and the processor may exit. No task is affected."
)
PROCESSOR_MAY_EXIT = _processor(
    "in some of its steps the DAG processor tries again or goes on, and in others it exits. "
    "Until it runs again no DAG is updated and no DAG's callback runs, but tasks go on. Check that "
    "it has restarted."
)

TASK_REQUEST = Sender(
    "api-server",
    "the API server, for a task",
    f"the task goes on unless every try fails: {_ASKS_AGAIN}.",
)
# What ti_update_state does in its `except Exception`. For a deferral that fails too, with 500.
TASK_OUTCOME = Sender(
    "api-server",
    "the API server, for a task that was ending",
    "it is not retried, and on Airflow 3.3.1 and 3.3.2 ti_update_state then sets the task to "
    "failed, even if it was successful and has retries left. Earlier releases of Airflow 3 do "
    f"that or answer 500. From 3.4.0 {_ASKS_AGAIN}.",
)
TASK_OUTLET = TASK_OUTCOME._replace(
    who="the API server, for a task's success",
    fate=f"{TASK_OUTCOME.fate} If the task was set to failed, its asset event is lost and starts "
    "no DAG. Clearing the task runs it again and sends the event; marking it success sends none.",
)

_REPEAT_IT = "it is not retried, and the request is answered with 500. Send it again."
API_REQUEST = Sender("api-server", "the API server, for a person or a program", _REPEAT_IT)
WEB_REQUEST = Sender("webserver", "Airflow 2's webserver", _REPEAT_IT)
COMMAND = Sender(
    "cli",
    "an `airflow` command",
    "unless the command tries again, it ends with the error, and may have done part of its work.",
)


def _worker(fate: str) -> Sender:
    return Sender("worker", "a worker of Airflow 2", fate)


WORKER_FAILS = _worker(f"it is not retried, and {_TRY_FAILS}")
WORKER_RETRIES = _worker(f"the worker {_TRIES}. If all fail, {_TRY_FAILS}")
WORKER_LOCKS = _worker(
    f"on MySQL the worker {_TRIES}. On PostgreSQL those tries fail. If all fail, {_TRY_FAILS}"
)
WORKER_SCHEDULES = _worker(
    "the worker's own task has ended, and it leaves the next ones to the scheduler. No task is "
    "affected."
)

_BEATS_AGAIN = "it logs the error, and sends its next heartbeat as usual. No task is affected."
HEARTBEATS = tuple(
    each._replace(fate=_BEATS_AGAIN)
    for each in (SCHEDULER_EXITS, TRIGGERER_EXITS, PROCESSOR_MAY_EXIT, WORKER_FAILS, COMMAND)
)
