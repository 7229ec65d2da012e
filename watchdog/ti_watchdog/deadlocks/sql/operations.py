"""What Airflow does to its database: each operation's name, its function, and who sends it."""

from dataclasses import dataclass

from ti_watchdog.deadlocks.sql import senders as by
from ti_watchdog.deadlocks.sql.senders import Sender


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    """Its part of a signature. Operations that differ only in who sends them may share one."""
    function: str
    """The name in Airflow's source, for the first of its senders."""
    description: str
    """Stored incidents are matched to their operation by this, so it never changes."""
    senders: tuple[Sender, ...]
    """The usual one first."""


_ALL: list[Operation] = []


def _add(name: str, function: str, description: str, *senders: Sender) -> Operation:
    _ALL.append(Operation(name, function, description, senders))
    return _ALL[-1]


_TASK = (by.TASK_REQUEST, by.WORKER_FAILS, by.COMMAND)
_PERSON = (by.API_REQUEST, by.WEB_REQUEST, by.COMMAND)
_SCHEDULERS = (by.SCHEDULER_RETRIES, by.WORKER_SCHEDULES, by.COMMAND)
_PARSER = (by.PROCESSOR_RETRIES, by.COMMAND)
_OUTLET = (by.TASK_OUTLET, by.WATCHER, by.API_REQUEST, by.COMMAND)
_OUTLET_IN_2 = (by.WORKER_FAILS, by.WEB_REQUEST, by.COMMAND)
_ANYONE = (
    by.SCHEDULER_MAY_EXIT, by.TASK_REQUEST, by.WORKER_FAILS, by.TRIGGERER_EXITS,
    by.PROCESSOR_MAY_EXIT, *_PERSON,
)  # fmt: skip

# A signature names its operations in this order: add a new name at the end, and never move one.
# fmt: off
GUARD = _add("guard", "airflow_ti_guard", "the guard's trigger clean-up",
    by.GUARD_IN_TRIGGERER, by.GUARD_IN_SCHEDULER)
TRIGGER_CLEANUP = _add("trigger_cleanup", "clean_unused", "the triggerer's trigger clean-up",
    by.TRIGGERER_CLEANS)
TRIGGER_DELETE = _add("trigger_delete", "clean_unused", "the triggerer's delete of unused triggers",
    by.TRIGGERER_DELETES)
TIMEOUT_SWEEP = _add("timeout_sweep", "check_trigger_timeouts", "the scheduler's time-out sweep",
    by.SCHEDULER_SWEEPS)
TRIGGER_FAILURE = _add("trigger_failure", "submit_failure", "a trigger's failure",
    by.TRIGGERER_EXITS)
TRIGGER_EVENT = _add("trigger_event", "submit_event", "a trigger's event",
    by.TRIGGERER_EXITS)
TRIGGER_ASSIGNMENT = _add("trigger_assignment", "assign_unassigned",
    "a triggerer claiming triggers", by.TRIGGERER_EXITS)
TRIGGER_SWEEP = _add("trigger_sweep", "_remove_unreferenced_triggers",
    "the scheduler's delete of unreferenced triggers", by.SCHEDULER_EXITS)
QUEUEING = _add("queueing", "_executable_task_instances_to_queued", "the scheduler's queueing",
    by.SCHEDULER_EXITS, by.COMMAND)
REQUEUEING = _add("requeueing", "_reschedule_stuck_task", "the scheduler's retry of a stuck task",
    by.SCHEDULER_EXITS)
SCHEDULING = _add("scheduling", "schedule_tis", "the scheduler scheduling tasks",
    *_SCHEDULERS)
VERSION_UPDATE = _add("version_update", "_verify_integrity_if_dag_changed",
    "the scheduler moving a run to a new DAG version", by.SCHEDULER_RETRIES)
ADOPTION = _add("adoption", "adopt_or_reset_orphaned_tasks", "the scheduler adopting tasks",
    by.SCHEDULER_RETRIES)
EXPANSION = _add("expansion", "expand_mapped_task", "the scheduler expanding a mapped task",
    *_SCHEDULERS)
INPUT_SWEEP = _add("input_sweep", "check_awaiting_input_timeouts",
    "the scheduler's sweep of tasks awaiting input", by.SCHEDULER_SWEEPS)
EXECUTOR_EVENTS = _add("executor_events", "process_executor_events",
    "the scheduler's executor events", by.SCHEDULER_EXITS)
TRIGGER_RULE = _add("trigger_rule", "_evaluate_trigger_rule",
    "the scheduler applying a trigger rule", by.SCHEDULER_RETRIES, by.WORKER_SCHEDULES, *_PERSON)
RUN_CREATION = _add("run_creation", "dags_needing_dagruns", "the scheduler creating runs",
    by.SCHEDULER_RETRIES)
RUN_START = _add("run_start", "_start_queued_dagruns", "the scheduler starting runs",
    by.SCHEDULER_EXITS)
RUN_SELECTION = _add("run_selection", "get_running_dag_runs_to_examine",
    "the scheduler picking runs", by.SCHEDULER_RETRIES)
RUN_UPDATE = _add("run_update", "update_state", "the scheduler updating a run",
    by.SCHEDULER_RETRIES, by.WORKER_FAILS, by.API_REQUEST, by.PROCESSOR_MAY_EXIT, by.COMMAND)
DEFERRAL = _add("deferral", "defer_task", "a task deferring",
    by.TASK_REQUEST, by.WORKER_FAILS, by.SCHEDULER_RETRIES)
TRIGGER_INSERT = _add("deferral", "defer_task", "a deferring task saving its trigger",
    by.TASK_REQUEST, by.WORKER_FAILS, by.SCHEDULER_MAY_EXIT, *_PARSER)
TASK_START = _add("task_start", "ti_run", "a task starting",
    *_TASK)
TASK_HEARTBEAT = _add("task_heartbeat", "ti_heartbeat", "a task's heartbeat",
    by.TASK_REQUEST)
TASK_SKIP = _add("task_skip", "ti_skip_downstream", "a task skipping its children",
    *_TASK)
TASK_STATE = _add("task_state", "ti_update_state", "a task reporting its state",
    by.TASK_REQUEST, by.WORKER_FAILS, by.SCHEDULER_MAY_EXIT, by.PROCESSOR_MAY_EXIT, *_PERSON)
TASK_LOCK = _add("task_state", "ti_update_state", "a task locking its row to report its state",
    by.TASK_REQUEST, by.COMMAND)
TASK_RELOAD = _add("task_state", "ti_update_state", "a task reading its row as it ends",
    by.TASK_OUTCOME, by.API_REQUEST, by.COMMAND)
TASK_REFRESH = _add("task_state", "refresh_from_db", "a task locking its own row",
    by.WORKER_LOCKS, by.COMMAND)
XCOM_WRITE = _add("xcom_write", "set_xcom", "a task saving an XCom",
    *_TASK)
FIELDS_WRITE = _add("fields_write", "ti_put_rtif", "a task saving its rendered fields",
    *_TASK)
RUN_LOCK = _add("run_lock", "lock_dag_runs", "a task locking its run",
    by.WORKER_FAILS, by.TASK_REQUEST)
DAG_SYNC = _add("dag_sync", "update_dag_parsing_results_in_db", "the DAG processor's update",
    *_PARSER)
DAG_WRITE = _add("dag_write", "write_dag", "the DAG processor saving a DAG",
    *_PARSER)
FIELDS_CLEANUP = _add("fields_cleanup", "delete_old_records",
    "a task deleting its old rendered fields", by.TASK_REQUEST, by.WORKER_RETRIES, by.COMMAND)
STATE_RESET = _add("state_reset", "_change_state_for_tis_without_dagrun",
    "the scheduler resetting the tasks of ended runs", by.SCHEDULER_MAY_EXIT)

ASSET_FANOUT = _add("asset_fanout", "AssetManager._queue_dagruns", "an asset's fan-out to its DAGs",
    *_OUTLET)
DATASET_FANOUT = _add("asset_fanout", "DatasetManager._queue_dagruns",
    "a dataset's fan-out to its DAGs", *_OUTLET_IN_2)
ASSET_EVENT = _add("asset_event", "register_asset_change", "the recording of an asset event",
    *_OUTLET)
DATASET_EVENT = _add("asset_event", "register_dataset_change", "the recording of a dataset event",
    *_OUTLET_IN_2)
ASSET_RUNS = _add("asset_runs", "_create_dagruns_for_dags",
    "the scheduler turning asset events into runs", by.SCHEDULER_RETRIES)
ASSET_CLEANUP = _add("asset_cleanup", "_update_asset_orphanage",
    "the scheduler's clean-up of assets", by.SCHEDULER_EXITS)
NEXT_RUN = _add("next_run", "calculate_dagrun_date_fields",
    "the scheduler setting a DAG's next run", by.SCHEDULER_PLANS)
RUN_INSERT = _add("run_insert", "create_dagrun", "the creation of a run",
    by.SCHEDULER_PLANS, by.WORKER_FAILS, *_PERSON)
TASK_INSERT = _add("task_insert", "verify_integrity", "the creation of a run's tasks",
    by.SCHEDULER_PLANS, by.WORKER_FAILS, *_PERSON)
TASK_HISTORY = _add("task_history", "record_ti", "the archiving of a task's try",
    by.TASK_REQUEST, by.WORKER_FAILS, by.SCHEDULER_MAY_EXIT, by.PROCESSOR_MAY_EXIT, *_PERSON)
RESCHEDULE = _add("reschedule", "ti_update_state", "a sensor being rescheduled",
    *_TASK)
TASK_RESET = _add("task_reset", "clear_db_references", "the delete of what a task's try left",
    by.SCHEDULER_MAY_EXIT, by.TASK_OUTCOME, by.WORKER_FAILS, *_PERSON)
XCOM_DELETE = _add("xcom_write", "set_xcom", "a task deleting an earlier XCom",
    by.TASK_REQUEST, by.WORKER_FAILS, by.SCHEDULER_RETRIES, by.COMMAND)
STATE_STORE = _add("state_store", "_store_task_state", "a task saving to its state store",
    by.TASK_REQUEST, by.COMMAND)
HUMAN_INPUT = _add("human_input", "update_hitl_detail", "a question to a person, or its answer",
    by.API_REQUEST, by.TASK_REQUEST, by.SCHEDULER_MAY_EXIT, by.TRIGGERER_EXITS)
CALLBACK = _add("callback", "send_callback", "the handling of a callback or a deadline",
    by.SCHEDULER_MAY_EXIT, by.PROCESSOR_MAY_EXIT, by.TRIGGERER_EXITS, by.API_REQUEST, by.COMMAND)
DAG_CLEANUP = _add("dag_upkeep", "_run_parsing_loop", "the DAG processor's housekeeping",
    by.PROCESSOR_MAY_EXIT, by.COMMAND)
DAG_WARNING = _add("dag_upkeep", "update_dag_parsing_results_in_db", "a warning about a DAG",
    by.PROCESSOR_MAY_EXIT, by.SCHEDULER_EXITS, by.COMMAND)
REPARSE = _add("dag_upkeep", "reparse_dag_file", "a request to parse a DAG again",
    by.API_REQUEST, by.WEB_REQUEST, by.TASK_OUTLET, by.WORKER_FAILS)
JOB_HEARTBEAT = _add("job", "heartbeat", "a component's heartbeat",
    *by.HEARTBEATS)
JOB_STATE = _add("job", "run_job", "a component noting its start or end",
    by.SCHEDULER_MAY_EXIT, by.TRIGGERER_EXITS, by.PROCESSOR_MAY_EXIT, by.WORKER_FAILS, by.COMMAND)
AUDIT_LOG = _add("audit_log", "Log", "an entry in the audit log",
    by.TASK_REQUEST, *(each for each in _ANYONE if each is not by.TASK_REQUEST))
CLEARING = _add("clearing", "clear_task_instances", "the clearing of tasks",
    *_PERSON, by.SCHEDULER_MAY_EXIT, by.WORKER_FAILS)
MARKING = _add("marking", "set_state", "the marking of tasks",
    *_PERSON)
BACKFILL = _add("backfill", "_create_backfill", "a change to a backfill",
    by.API_REQUEST, by.SCHEDULER_EXITS, by.COMMAND)
DELETION = _add("deletion", "delete_dag", "the deletion of a DAG or a run",
    *_PERSON)
DB_CLEAN = _add("db_clean", "run_cleanup", "Airflow's db clean",
    by.COMMAND)
EDIT = _add("edit", "patch_dag and others",
    "an edit of a pool, a connection, a note or a DAG's settings", *_PERSON)
VARIABLE = _add("variable", "Variable.set", "a change to a variable",
    by.API_REQUEST, by.WEB_REQUEST, *_TASK)
CONNECTION_TEST = _add("connection_test", "_enqueue_connection_tests",
    "the scheduler testing connections", by.SCHEDULER_EXITS)
ACCESS = _add("access", "security_manager", "a change to users, permissions or sessions",
    by.WEB_REQUEST, by.API_REQUEST, by.PROCESSOR_RETRIES, by.COMMAND)

# SQLAlchemy writes whichever columns of a row have changed, so these have no shape of their own.
TASK_CHANGE = _add("task_change", "TaskInstance", "another change to one task",
    *_ANYONE)
RUN_CHANGE = _add("run_change", "DagRun", "another change to one run",
    by.SCHEDULER_MAY_EXIT, *_PERSON)
# The server keeps only the list of columns, which is the same whoever reads the table.
TASK_READ = _add("task_read", "TaskInstance", "a read of tasks that was cut short",
    by.SCHEDULER_MAY_EXIT, by.TASK_OUTCOME, by.WORKER_FAILS, *_PERSON)
RUN_READ = _add("run_read", "DagRun", "a read of runs that was cut short",
    by.SCHEDULER_RETRIES, by.WORKER_FAILS, by.API_REQUEST, by.COMMAND)
DAG_READ = _add("dag_read", "DagModel", "a read of DAGs that was cut short",
    by.SCHEDULER_RETRIES, *_PARSER)
RUN_CHECK = _add("run_lock", "_schedule_downstream_tasks", "a run being locked unless it is busy",
    by.WORKER_SCHEDULES, by.API_REQUEST, by.COMMAND)
# fmt: on

UNKNOWN = Operation("unknown", "unknown", "an unrecognised statement", ())
ORDER = (*_ALL, UNKNOWN)
CUT_SHORT = (TASK_READ, RUN_READ, DAG_READ)
BY_DESCRIPTION = {operation.description: operation for operation in ORDER}

# Where a real Airflow was made the victim, by tests/e2e/test_deadlock_victims.py.
_SEEN_ON_BOTH = (
    (TRIGGER_CLEANUP, by.TRIGGERER_CLEANS),
    (TIMEOUT_SWEEP, by.SCHEDULER_SWEEPS),
    (TRIGGER_EVENT, by.TRIGGERER_EXITS),
    (QUEUEING, by.SCHEDULER_EXITS),
    (SCHEDULING, by.SCHEDULER_RETRIES),
    (RUN_UPDATE, by.SCHEDULER_RETRIES),
    (NEXT_RUN, by.SCHEDULER_PLANS),
    (RUN_INSERT, by.SCHEDULER_PLANS),
)
SEEN = {
    "2.11.2 with PostgreSQL": (
        *_SEEN_ON_BOTH,
        (TASK_STATE, by.WORKER_FAILS),
        (DATASET_FANOUT, by.WORKER_FAILS),
    ),
    "3.3.1 with MySQL": (
        *_SEEN_ON_BOTH,
        (TRIGGER_DELETE, by.TRIGGERER_DELETES),
        (DEFERRAL, by.TASK_REQUEST),
        (TRIGGER_INSERT, by.TASK_REQUEST),
        (TASK_START, by.TASK_REQUEST),
        (TASK_STATE, by.TASK_REQUEST),
        (TASK_RELOAD, by.TASK_OUTCOME),
        (ASSET_FANOUT, by.TASK_OUTLET),
        (ASSET_FANOUT, by.WATCHER),
        (ASSET_EVENT, by.TASK_OUTLET),
    ),
}
