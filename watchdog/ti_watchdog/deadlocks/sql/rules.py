"""Which operation of Airflow's has which shape. A new statement is a new row in `RULES`.

tests/deadlocks/test_recorded_statements.py holds the rows to what real Airflows have sent.
"""

from dataclasses import dataclass, field

from ti_watchdog.deadlocks.sql import operations as op
from ti_watchdog.deadlocks.sql.operations import Operation
from ti_watchdog.deadlocks.sql.shape import ARCHIVE, BOUND_LATER, Shape


@dataclass(frozen=True)
class Rule:
    """Fields are words separated by spaces. SQLAlchemy reorders columns, so order never counts."""

    operation: Operation
    verbs: str
    tables: str
    # Columns that must be written, and with which of these values ("" for any).
    writes: dict[str, str] = field(default_factory=dict)
    # Whether no other column may be written, `updated_at` aside.
    nothing_else: bool = False
    # Words that must be there. "." asks for SQLAlchemy's `table.column`, which people seldom type.
    head: str = ""
    tail: str = ""
    not_in_tail: str = ""
    first_test: str = ""
    first_operator: str = ""
    reads_subquery: bool = False
    # Exactly the columns that WHERE tests, in SQLAlchemy's style. Commas separate alternatives.
    by: str = ""
    # Whether it must be a read with FOR UPDATE, or one that was cut off before that.
    locks: bool = False
    is_cut: bool = False

    def matches(self, shape: Shape) -> bool:
        return (
            shape.verb in self.verbs.split()
            and (not self.tables or shape.table in self.tables.split())
            and all(
                column in shape.writes and (not values or shape.writes[column] in values.split())
                for column, values in self.writes.items()
            )
            and not (self.nothing_else and shape.writes.keys() - {"updated_at", *self.writes})
            and shape.head.issuperset(self.head.split())
            and shape.tail.issuperset(self.tail.split())
            and shape.tail.isdisjoint(self.not_in_tail.split())
            and (not self.first_test or shape.first_test in self.first_test.split())
            and (not self.first_operator or shape.first_operator in self.first_operator.split())
            and (shape.reads_subquery or not self.reads_subquery)
            and (shape.is_cut or not self.is_cut)
            and (not self.locks or _may_lock(shape))
            and (not self.by or any(_goes_by(shape, each) for each in self.by.split(",")))
        )


def _may_lock(shape: Shape) -> bool:
    return "." in shape.head and (shape.is_cut or "update" in shape.head | shape.tail)


def _goes_by(shape: Shape, columns: str) -> bool:
    if not shape.is_cut:
        return shape.tested == set(columns.split())
    return shape.tested <= set(columns.split()) and bool(shape.tested or not shape.first_operator)


_TI = "task_instance"
_RESUMED = {"state": "scheduled", "trigger_id": "null"}
_FAILING = _RESUMED | {"next_method": "__fail__"}
_REPORTED = "success failed skipped up_for_retry up_for_reschedule awaiting_input"
_ENDED = {"state": _REPORTED, "end_date": ""}
_SKIPPED = {"state": "skipped", "start_date": "", "end_date": ""}
_NEVER_STARTED = {
    "state": "skipped upstream_failed",
    "start_date": "",
    "end_date": "",
    "duration": "",
}
_KEY = "id dag_id task_id"
_TASK_KEY = "dag_id task_id run_id map_index"
_ONE_TASK = f"id, {_TASK_KEY}"
_ONE_RUN = "dag_id run_id, dag_id logical_date"
_IMPORT_ERROR = "id, filename, filename bundle_name, filename processor_subdir"
_DECISION = "last_scheduling_decision"

_FIELDS = "rendered_task_instance_fields"
_QUEUES = "asset_dag_run_queue dataset_dag_run_queue"
_ASSET_REFERENCES = """
    dag_schedule_asset_alias_reference dag_schedule_asset_name_reference
    dag_schedule_asset_reference dag_schedule_asset_uri_reference task_inlet_asset_reference
    task_outlet_asset_reference
"""
_REFERENCES = f"""
    {_ASSET_REFERENCES} dag_schedule_dataset_alias_reference dag_schedule_dataset_reference
    task_outlet_dataset_reference
"""
_OF_A_TRY = f"{_FIELDS} task_fail task_instance_note task_map task_reschedule"
_OF_A_DAG = f"""
    {_REFERENCES} {_OF_A_TRY} backfill dag dag_code dag_favorite dag_owner_attributes dag_run
    dag_tag dag_version dag_warning job log serialized_dag sla_miss task_instance
    task_instance_history task_state_store xcom
"""
_PERMISSIONS = """
    ab_permission ab_permission_view ab_permission_view_role ab_role ab_user ab_user_role
    ab_view_menu
"""


def _bound(columns: str) -> dict[str, str]:
    return dict.fromkeys(columns.split(), "") | {"state": BOUND_LATER}


# The first match wins.
RULES = (
    Rule(op.GUARD, "select update", f"{_TI} trigger", head="ti_guard"),
    Rule(op.GUARD, "delete", "trigger", head="/*+INDEX(`trigger`PRIMARY)*/"),
    Rule(op.DB_CLEAN, "create copy insert delete drop", "", head=ARCHIVE),
    Rule(op.TRIGGER_CLEANUP, "update", _TI, {"trigger_id": "null"}, True, tail="state trigger_id"),
    Rule(op.TRIGGER_DELETE, "delete", "trigger", first_test="id", first_operator="in"),
    Rule(op.TRIGGER_DELETE, "select", "trigger", tail="not exists task_instance for update"),
    Rule(op.TIMEOUT_SWEEP, "update", _TI, _FAILING, tail="state trigger_timeout"),
    Rule(op.TRIGGER_FAILURE, "update", _TI, _FAILING),
    # A long `next_kwargs` pushes WHERE past the end of what the server prints.
    Rule(op.TRIGGER_EVENT, "update", _TI, _RESUMED | {"next_kwargs": ""}),
    Rule(op.TRIGGER_EVENT, "update", _TI, _RESUMED, first_test=_KEY),
    Rule(op.TRIGGER_ASSIGNMENT, "update", "trigger", {"triggerer_id": ""}),
    Rule(op.TRIGGER_ASSIGNMENT, "select", "trigger", head="join", tail="for update"),
    Rule(op.TRIGGER_ASSIGNMENT, "select", "trigger", tail=". triggerer_id job", is_cut=True),
    Rule(op.TRIGGER_ASSIGNMENT, "select", "trigger", tail="triggerer_id for update"),
    Rule(op.TRIGGER_SWEEP, "delete", "trigger", tail="select"),
    Rule(op.QUEUEING, "update", _TI, {"state": "queued", "queued_by_job_id": ""}),
    Rule(op.QUEUEING, "update", _TI, {"state": "queued", "queued_dttm": ""}),
    Rule(op.QUEUEING, "select", _TI, tail="priority_weight for update"),
    # The server cuts this one off long before its FOR UPDATE.
    Rule(op.QUEUEING, "select", _TI, reads_subquery=True),
    Rule(op.QUEUEING, "select", "slot_pool", head="for update nowait"),
    Rule(op.QUEUEING, "select", "", head="pg_try_advisory_xact_lock"),
    Rule(op.REQUEUEING, "update", _TI, {"state": "scheduled", "queued_by_job_id": "null"}),
    Rule(op.SCHEDULING, "update", _TI, {"state": "scheduled", "try_number": ""}),
    Rule(op.SCHEDULING, "update", _TI, {"state": "scheduled"}, True, tail="dag_id run_id"),
    Rule(op.SCHEDULING, "update", _TI, {"state": "scheduled"}, tail="dag_id run_id task_id in"),
    Rule(
        op.SCHEDULING,
        "update",
        _TI,
        {"state": "success", "duration": "", "start_date": ""},
        tail="in",
    ),
    Rule(op.VERSION_UPDATE, "update", _TI, {"dag_version_id": ""}, True),
    Rule(op.ADOPTION, "select", _TI, head="job", tail="skip locked"),
    Rule(op.EXPANSION, "select", _TI, tail="map_index >= skip locked"),
    Rule(op.EXPANSION, "update", _TI, {"map_index": ""}, True),
    Rule(op.INPUT_SWEEP, "select", _TI, tail="trigger_timeout skip locked"),
    Rule(op.EXECUTOR_EVENTS, "select", _TI, tail="skip locked"),
    Rule(op.TRIGGER_RULE, "update", _TI, _NEVER_STARTED, True, first_test=_KEY),
    Rule(op.RUN_CREATION, "select", "dag", tail="next_dagrun_create_after skip locked"),
    Rule(op.RUN_START, "update", "dag_run", {"state": "running", "start_date": ""}, True),
    Rule(op.RUN_CHECK, "select", "dag_run", tail="skip locked", by=_ONE_RUN),
    Rule(op.RUN_SELECTION, "select", "dag_run", tail="skip locked"),
    Rule(op.CLEARING, "update", "dag_run", {"clear_number": ""}, by="id"),
    Rule(op.CLEARING, "update", "dag_run", {"start_date": "", _DECISION: ""}, True, by="id"),
    Rule(op.RUN_UPDATE, "update", "dag_run", {_DECISION: ""}),
    Rule(op.TRIGGER_INSERT, "insert", "trigger"),
    Rule(op.DEFERRAL, "update", _TI, {"state": "deferred", "trigger_id": ""}),
    Rule(op.TASK_START, "update", _TI, {"state": "running"}, first_test=_KEY),
    Rule(op.TASK_HEARTBEAT, "update", _TI, {"last_heartbeat_at": ""}, True),
    Rule(op.TASK_SKIP, "update", _TI, _SKIPPED, tail="."),
    Rule(op.TASK_STATE, "update", _TI, _ENDED, tail=".", first_test=_KEY),
    Rule(op.TASK_RELOAD, "select", _TI, head="pool_slots", tail="for update", by="id"),
    Rule(op.TASK_LOCK, "select", _TI, tail="for update", not_in_tail="in", first_test="id"),
    Rule(op.TASK_REFRESH, "select", _TI, tail=". for update", not_in_tail="in", first_test=_KEY),
    Rule(op.XCOM_WRITE, "insert", "xcom xcom_v2"),
    Rule(op.FIELDS_WRITE, "insert", _FIELDS),
    Rule(op.RUN_LOCK, "select", "dag_run", tail=". dag_id run_id for update"),
    Rule(op.DAG_SYNC, "select", "dag", tail=". for update", not_in_tail="skip"),
    Rule(op.DAG_SYNC, "update", "dag", {"last_parsed_time": ""}),
    Rule(op.DAG_SYNC, "insert", "dag asset_trigger asset_watcher"),
    Rule(op.DAG_WRITE, "insert update", "serialized_dag dag_version"),
    Rule(op.TASK_START, "update", _TI, {"job_id": "", "pid": ""}, True),
    Rule(op.FIELDS_CLEANUP, "delete", _FIELDS, tail="not select"),
    Rule(op.STATE_RESET, "update", _TI, {"state": ""}, True, head="dag_run", tail="dag_run state"),
    # A traceback has no values, and nor does a statement from psycopg 3 or asyncpg.
    # Then only the columns tell.
    Rule(
        op.TRIGGER_CLEANUP,
        "update",
        _TI,
        {"trigger_id": BOUND_LATER},
        True,
        tail="state trigger_id",
    ),
    Rule(op.TIMEOUT_SWEEP, "update", _TI, _bound("trigger_id next_method"), tail="trigger_timeout"),
    Rule(op.DEFERRAL, "update", _TI, _bound("trigger_id trigger_timeout next_method")),
    Rule(op.TRIGGER_FAILURE, "update", _TI, _bound("trigger_id next_method scheduled_dttm")),
    Rule(op.TRIGGER_EVENT, "update", _TI, _bound("trigger_id next_kwargs scheduled_dttm"), True),
    Rule(op.TRIGGER_EVENT, "update", _TI, _bound("trigger_id next_kwargs"), True),
    Rule(op.REQUEUEING, "update", _TI, _bound("queued_dttm scheduled_dttm")),
    Rule(op.QUEUEING, "update", _TI, _bound("queued_dttm queued_by_job_id")),
    Rule(op.SCHEDULING, "update", _TI, _bound("try_number"), tail="in"),
    Rule(op.SCHEDULING, "update", _TI, _bound(""), True, tail="dag_id run_id in"),
    Rule(op.TASK_START, "update", _TI, _bound("hostname pid"), first_test=_KEY),
    Rule(op.CLEARING, "update", _TI, _bound("max_tries"), by=_ONE_TASK),
    Rule(op.TASK_STATE, "update", _TI, _bound("end_date duration next_method"), first_test="id"),
    Rule(
        op.TRIGGER_RULE, "update", _TI, _bound("start_date end_date duration"), True, by=_ONE_TASK
    ),
    Rule(op.TASK_STATE, "update", _TI, _bound("end_date duration"), by=_ONE_TASK),
    Rule(op.DEFERRAL, "update", _TI, _bound("job_id trigger_id next_method"), by=_TASK_KEY),
    Rule(op.TASK_START, "update", _TI, _bound("job_id"), by=_TASK_KEY),
    Rule(op.RUN_START, "update", "dag_run", _bound("start_date"), True),
    Rule(op.TASK_SKIP, "update", _TI, _bound("start_date end_date"), True, tail="task_id in"),
    # Assets, which Airflow 2 calls datasets.
    Rule(op.ASSET_FANOUT, "insert", "asset_dag_run_queue"),
    Rule(op.DATASET_FANOUT, "insert", "dataset_dag_run_queue"),
    Rule(op.ASSET_EVENT, "insert", "asset_event asset_alias_asset asset_alias_asset_event"),
    Rule(op.ASSET_EVENT, "insert", "asset_partition_dag_run partitioned_asset_key_log"),
    Rule(op.ASSET_EVENT, "select", "asset", by="id", locks=True),
    Rule(op.DATASET_EVENT, "insert", "dataset_event dataset_alias_dataset"),
    Rule(op.DATASET_EVENT, "insert", "dataset_alias_dataset_event"),
    Rule(op.EDIT, "delete", _QUEUES, tail="select", by="dataset_id target_dag_id"),
    Rule(op.EDIT, "delete", _QUEUES, first_operator="=", by="asset_id target_dag_id"),
    Rule(op.ASSET_RUNS, "delete", _QUEUES, by="target_dag_id, asset_id target_dag_id"),
    Rule(op.ASSET_RUNS, "select", "asset_dag_run_queue asset_partition_dag_run", locks=True),
    Rule(op.ASSET_RUNS, "update", "asset_partition_dag_run", by="id"),
    Rule(op.ASSET_RUNS, "insert", "dagrun_asset_event dagrun_dataset_event"),
    Rule(op.ASSET_CLEANUP, "delete", "asset_active", head="anon_1 dag_schedule_asset_reference"),
    Rule(op.ASSET_CLEANUP, "delete", "asset_active", by="name uri"),
    Rule(op.ASSET_CLEANUP, "delete", "asset_state_store", tail="asset_active", by="asset_id"),
    Rule(op.ASSET_CLEANUP, "delete", "dag_warning", tail="not in", by="warning_type dag_id"),
    Rule(op.ASSET_CLEANUP, "update", "dataset", {"is_orphaned": "true 1"}, by="id"),
    # DAGs and their files.
    Rule(op.NEXT_RUN, "update", "dag", {"next_dagrun_create_after": ""}, by="dag_id"),
    Rule(op.NEXT_RUN, "update", "dag", {"next_dagrun": ""}, by="dag_id"),
    Rule(op.NEXT_RUN, "update", "dag", {"exceeds_max_non_backfill": ""}, by="dag_id"),
    Rule(op.EDIT, "update", "dag", {"is_paused": ""}, True, by="dag_id, dag_id root_dag_id"),
    Rule(op.DAG_CLEANUP, "delete", "dag_warning", head="using dag", by="dag_id"),
    Rule(op.DAG_CLEANUP, "delete", _ASSET_REFERENCES, first_operator="in", by="dag_id"),
    Rule(
        op.DELETION, "delete", _OF_A_DAG, first_operator="= in", not_in_tail="select", by="dag_id"
    ),
    Rule(
        op.DELETION, "delete", f"dag_run {_TI}", first_operator="=", by=f"{_ONE_TASK}, {_ONE_RUN}"
    ),
    Rule(
        op.DELETION,
        "delete",
        "import_error",
        first_operator="=",
        by="filename bundle_name, filename",
    ),
    Rule(op.DAG_SYNC, "insert", f"{_REFERENCES} dag_tag dag_owner_attributes dag_code"),
    Rule(op.DAG_SYNC, "insert", "asset_active asset_alias dataset_alias"),
    Rule(op.DAG_SYNC, "insert", "asset dataset", head="uri extra"),
    Rule(op.DAG_SYNC, "update", "asset dataset", {"extra": ""}, by="id"),
    Rule(op.DAG_SYNC, "update", "dataset", {"is_orphaned": ""}, by="id"),
    Rule(op.DAG_SYNC, "update", "dag", {"asset_expression": ""}, by="dag_id"),
    Rule(op.DAG_SYNC, "update", "dag_code", by="id, fileloc_hash"),
    Rule(op.DAG_SYNC, "select", "dag_code", locks=True),
    Rule(op.DAG_SYNC, "delete", "dag_tag", by="dag_id name"),
    Rule(op.DAG_SYNC, "update delete", "dag_owner_attributes", by="dag_id owner"),
    Rule(op.DAG_SYNC, "delete", "asset_watcher asset_trigger", by="asset_id trigger_id"),
    Rule(op.DAG_WRITE, "select", "dag_version", locks=True),
    Rule(op.DAG_SYNC, "delete", _REFERENCES, tail=". dag_id and"),
    Rule(
        op.DAG_CLEANUP, "update", "dag", {"is_stale": ""}, by="dag_id, relative_fileloc bundle_name"
    ),
    Rule(op.DAG_CLEANUP, "update", "dag", {"is_active": ""}, by="dag_id"),
    Rule(op.DAG_CLEANUP, "update", "dag", {"has_import_errors": ""}, by="fileloc"),
    Rule(op.DAG_CLEANUP, "update", "dag_bundle", by="name"),
    Rule(op.DAG_CLEANUP, "insert", "import_error dag_bundle sla_miss"),
    Rule(op.DAG_CLEANUP, "update delete", "import_error", by=_IMPORT_ERROR),
    Rule(op.DAG_CLEANUP, "update", "sla_miss", by="task_id dag_id execution_date"),
    Rule(op.DAG_CLEANUP, "delete", "dag_code serialized_dag", tail=". fileloc_hash not in"),
    Rule(op.DAG_CLEANUP, "delete", "dag_warning", by="dag_id warning_type"),
    Rule(op.DAG_CLEANUP, "delete", "dag_priority_parsing_request", by="id"),
    Rule(op.DAG_WARNING, "insert", "dag_warning"),
    Rule(op.DAG_WARNING, "update", "dag_warning", by="dag_id warning_type"),
    Rule(op.REPARSE, "insert", "dag_priority_parsing_request"),
    # Runs and tasks.
    Rule(op.RUN_INSERT, "insert", "dag_run"),
    Rule(op.TASK_INSERT, "insert", _TI),
    Rule(op.TASK_HISTORY, "insert", "task_instance_history task_fail hitl_detail_history"),
    Rule(op.RESCHEDULE, "insert", "task_reschedule"),
    Rule(op.XCOM_WRITE, "insert", "task_map"),
    Rule(op.XCOM_WRITE, "update", "task_map", by=_TASK_KEY),
    Rule(op.XCOM_DELETE, "delete", "xcom", by=f"{_TASK_KEY}, {_TASK_KEY} key"),
    Rule(op.XCOM_DELETE, "delete", "xcom", by="dag_run_id task_id map_index key"),
    Rule(op.FIELDS_WRITE, "update", _FIELDS, by=_TASK_KEY),
    Rule(op.FIELDS_CLEANUP, "delete", _FIELDS, tail="not in", by="dag_id task_id run_id"),
    Rule(op.TASK_RESET, "delete", _OF_A_TRY, by=f"ti_id, {_TASK_KEY}, {_TASK_KEY} try_number"),
    Rule(op.STATE_STORE, "insert", "task_state_store asset_state_store"),
    Rule(op.HUMAN_INPUT, "insert", "hitl_detail"),
    Rule(op.HUMAN_INPUT, "update", "hitl_detail", by="ti_id"),
    Rule(op.HUMAN_INPUT, "select", "hitl_detail", locks=True),
    Rule(op.TASK_STATE, "update", _TI, {"state": "awaiting_input"}, by="id"),
    Rule(
        op.MARKING,
        "select",
        _TI,
        by=f"{_TASK_KEY} state, dag_id run_id task_id state",
        tail="state is null for update",
    ),
    Rule(op.CLEARING, "update", _TI, {"max_tries": "", "state": ""}, by=_ONE_TASK),
    Rule(op.CLEARING, "update", _TI, {"state": "null restarting"}, by=_ONE_TASK),
    Rule(op.CLEARING, "update", _TI, {"context_carrier": ""}, by="id"),
    Rule(op.BACKFILL, "insert", "backfill", head="dag_id max_active_runs"),
    Rule(op.BACKFILL, "insert", "backfill_dag_run"),
    Rule(op.BACKFILL, "update", "backfill", by="id"),
    Rule(op.BACKFILL, "select", "backfill", head="reprocess_behavior", locks=True),
    Rule(op.BACKFILL, "update", "dag_run", {"backfill_id": ""}, by=_ONE_RUN),
    Rule(op.BACKFILL, "update", "dag_run", {"state": ""}, True, tail="backfill_dag_run"),
    Rule(op.TASK_CHANGE, "update", _TI, {"updated_at": ""}, by=_ONE_TASK),
    Rule(op.RUN_CHANGE, "update", "dag_run", {"updated_at": ""}, by="id"),
    Rule(op.TASK_READ, "select", _TI, not_in_tail="update", locks=True, is_cut=True),
    Rule(op.RUN_READ, "select", "dag_run", not_in_tail="update", locks=True, is_cut=True),
    Rule(op.DAG_READ, "select", "dag", not_in_tail="update", locks=True, is_cut=True),
    # Other applications have tables of these names too, so an insert must have Airflow's columns.
    Rule(op.CALLBACK, "insert", "callback callback_request", head="priority_weight"),
    Rule(op.CALLBACK, "insert", "deadline", head="deadline_time"),
    Rule(op.CALLBACK, "insert", "deadline_alert"),
    Rule(op.CALLBACK, "select", "callback callback_request deadline", locks=True),
    Rule(op.CALLBACK, "update delete", "callback callback_request deadline", by="id"),
    Rule(op.JOB_HEARTBEAT, "update", "job", {"latest_heartbeat": ""}, True, by="id"),
    Rule(op.JOB_STATE, "update", "job", {"end_date": ""}, by="id"),
    Rule(op.JOB_STATE, "insert", "job", head="job_type latest_heartbeat"),
    Rule(op.ADOPTION, "update", "job", {"state": ""}, by="job_type state latest_heartbeat"),
    Rule(op.AUDIT_LOG, "insert", "log", head="dttm event"),
    Rule(op.VARIABLE, "insert", "variable", head="val is_encrypted"),
    Rule(op.VARIABLE, "update", "variable", {"val": ""}, by="id"),
    Rule(op.VARIABLE, "delete", "variable", by="key, key team_name"),
    Rule(op.EDIT, "insert", "connection", head="conn_id conn_type"),
    Rule(op.EDIT, "insert", "slot_pool dag_run_note task_instance_note dag_favorite"),
    Rule(op.EDIT, "update delete", "connection slot_pool", by="id, pool"),
    Rule(op.EDIT, "update delete", "dag_run_note", by="dag_run_id"),
    Rule(op.EDIT, "update", "task_instance_note", by=f"ti_id, {_TASK_KEY}"),
    Rule(op.EDIT, "delete", "dag_favorite", by="dag_id user_id"),
    Rule(op.CONNECTION_TEST, "select", "connection_test_request", locks=True),
    Rule(op.ACCESS, "insert", _PERMISSIONS),
    Rule(op.ACCESS, "update delete", _PERMISSIONS, by="id"),
    Rule(op.ACCESS, "insert", "session", head="session_id data expiry"),
    Rule(op.ACCESS, "update", "session", {"data": ""}, by="id"),
    Rule(op.ACCESS, "update", "session", {"expiry": ""}, by="id"),
)
