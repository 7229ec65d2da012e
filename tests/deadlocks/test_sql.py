"""Who issues a statement, and what of it may be shown."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymysql.converters import escape_string

from tests.support.collisions import CLEANUP, SWEEP
from ti_watchdog.deadlocks.metrics import REPORTS
from ti_watchdog.deadlocks.signatures import INNODB_ADVICE, signature_of
from ti_watchdog.deadlocks.sql.attribution import read_statement

TI = "UPDATE task_instance SET"
BY_ID = "WHERE task_instance.id = '0123456789abcdef0123456789abcdef'"
BY_KEY = "WHERE task_instance.dag_id = 'etl' AND task_instance.task_id = 'wait'"
EVENT = f"{TI} state='scheduled', updated_at='x', trigger_id=NULL, next_kwargs='{{}}' {BY_ID}"
QUEUEING = (
    f"{TI} state='queued', queued_dttm='x', queued_by_job_id=4 WHERE task_instance.id IN ('a')"
)
NO_TASK = "NOT EXISTS (SELECT 1 FROM task_instance WHERE task_instance.trigger_id = `trigger`.id)"
SELECT_TI = "SELECT task_instance.id FROM task_instance"
OLD_FIELDS = (
    "DELETE FROM rendered_task_instance_fields WHERE dag_id = %s AND run_id NOT IN "
    "(SELECT run_id FROM dag_run"
)

ISSUERS = {
    "triggerer: clean_unused": [
        CLEANUP,
        f"{TI} trigger_id=NULL WHERE task_instance.working_set IS true AND (task_instance.state "
        "!= 'deferred' OR task_instance.state IS NULL) AND task_instance.trigger_id IS NOT NULL",
        "/* pooled */ update `airflow`.`task_instance` set `trigger_id` = null\n"
        "where `state` <> 'deferred' and `trigger_id` is not null",
        "DELETE FROM `trigger` WHERE `trigger`.id IN (4, 5)",
        f"DELETE FROM `trigger` WHERE id IN (SELECT id FROM `trigger` WHERE {NO_TASK})",
        f"DELETE FROM `trigger` WHERE `trigger`.id IN (4, 5) AND {NO_TASK}",
        f"SELECT `trigger`.id FROM `trigger` WHERE {NO_TASK} FOR UPDATE OF `trigger` SKIP LOCKED",
    ],
    "scheduler: check_trigger_timeouts": [SWEEP],
    "scheduler: _remove_unreferenced_triggers": [
        "DELETE FROM `trigger` WHERE (`trigger`.id NOT IN (SELECT trigger_id FROM task_instance))",
        f"DELETE FROM `trigger` WHERE {NO_TASK}",
    ],
    "triggerer: airflow_ti_guard": [
        "/*M! SET a=1 FOR */ DELETE /*+ INDEX(`trigger` PRIMARY) */ FROM `trigger` WHERE id IN (4)",
        "UPDATE task_instance AS ti_guard FORCE INDEX (PRIMARY) SET trigger_id = NULL WHERE id = 1",
        "SELECT id FROM `trigger` AS ti_guard WHERE id IN (4, 5) FOR UPDATE SKIP LOCKED",
    ],
    "triggerer: assign_unassigned": ["UPDATE `trigger` SET triggerer_id=3 WHERE id IN (1)"],
    "triggerer: submit_event": [EVENT, EVENT.partition("}")[0]],
    "triggerer: submit_failure": [
        f"{TI} state='scheduled', trigger_id=NULL, next_method='__fail__', next_kwargs='' {BY_ID}"
    ],
    "api-server: defer_task": [
        "INSERT INTO `trigger` (classpath, kwargs) VALUES ('a.B', 'x')",
        f"{TI} state='deferred', trigger_id=9, next_method='go' {BY_ID}",
    ],
    "worker: defer_task": [f"{TI} state='deferred', trigger_id=9 {BY_KEY}"],
    "api-server: ti_run": [f"{TI} state='running', hostname='h', pid=1 {BY_ID}"],
    "api-server: ti_update_state": [
        f"{TI} end_date='x', duration=1.5, state='success' {BY_ID}",
        f"{SELECT_TI} {BY_ID} FOR UPDATE",
    ],
    "worker: refresh_from_db": [f"{SELECT_TI} {BY_KEY} LIMIT 1 FOR UPDATE"],
    "worker: delete_old_records": [f"{OLD_FIELDS} ORDER BY execution_date DESC LIMIT %s)"],
    "api-server: delete_old_records": [f"{OLD_FIELDS} ORDER BY run_after DESC LIMIT %s)"],
    "scheduler: _change_state_for_tis_without_dagrun": [
        f"UPDATE task_instance, dag_run SET task_instance.state=NULL {BY_KEY} "
        "AND dag_run.state != 'running'"
    ],
    "api-server: ti_heartbeat": [f"{TI} last_heartbeat_at='x', updated_at='x' {BY_ID}"],
    "api-server: ti_skip_downstream": [
        f"{TI} start_date='x', end_date='x', state='skipped' {BY_KEY}"
    ],
    "scheduler: schedule_tis": [
        f"{TI} state='scheduled', try_number=CASE WHEN (state IS NULL) THEN try_number + 1 "
        "ELSE try_number END WHERE task_instance.id IN ('a')"
    ],
    "scheduler: _executable_task_instances_to_queued": [
        QUEUEING,
        "SELECT task_instance.id FROM (SELECT task_instance.id AS id, task_instance.task_",
        "SELECT slot_pool.pool FROM slot_pool FOR UPDATE NOWAIT",
    ],
    "scheduler: expand_mapped_task": [
        f"{TI} map_index=0, updated_at='x' {BY_ID}",
        f"{SELECT_TI} {BY_KEY} AND task_instance.map_index >= 3 FOR UPDATE SKIP LOCKED",
    ],
    "scheduler: _evaluate_trigger_rule": [
        f"{TI} start_date='x', end_date='x', duration=0.0e0, state='skipped' {BY_ID}"
    ],
    "api-server: set_xcom": ["INSERT INTO xcom (`key`, value) VALUES ('return_value', '1')"],
    "scheduler: _verify_integrity_if_dag_changed": [f"{TI} dag_version_id='a' {BY_KEY}"],
    "scheduler: process_executor_events": [f"{SELECT_TI} {BY_KEY} FOR UPDATE SKIP LOCKED"],
    "scheduler: get_running_dag_runs_to_examine": [
        "SELECT dag_run.id FROM dag_run WHERE dag_run.state = 'running' FOR UPDATE SKIP LOCKED"
    ],
    "scheduler: update_state": ["UPDATE dag_run SET last_scheduling_decision='x' WHERE id = 1"],
    "dag-processor: update_dag_parsing_results_in_db": [
        "SELECT dag.dag_id FROM dag WHERE dag.dag_id IN ('etl') FOR UPDATE",
        "INSERT INTO dag (dag_id, is_paused, next_dag",
    ],
    "dag-processor: write_dag": ["INSERT INTO serialized_dag (id, data) VALUES ('a', '{}')"],
    "scheduler: calculate_dagrun_date_fields": [
        "UPDATE dag SET next_dagrun='x', next_dagrun_create_after='x' WHERE dag.dag_id = 'etl'"
    ],
    "dag-processor: _run_parsing_loop": [
        "DELETE FROM dag_schedule_asset_alias_reference WHERE dag_schedule_asset_alias_reference."
        "dag_id IN (SELECT dag.dag_id FROM dag WHERE dag.is_stale = 1)"
    ],
    "unknown: unknown": [
        None,
        "COMMIT",
        f"{TI} pool='other'",
        "UPDATE my_task_instance SET trigger_id=NULL WHERE state != 'x' AND trigger_id IS NOT NULL",
        f'INSERT INTO notes VALUES ("{CLEANUP}")',
    ],
}


@pytest.mark.parametrize(
    ("issuer", "sql"), [(issuer, sql) for issuer, texts in ISSUERS.items() for sql in texts]
)
def test_attribution(issuer, sql):
    statement = read_statement(sql)
    assert f"{statement.component}: {statement.operation.function}" == issuer


def test_known_pairs_have_one_signature_in_either_order_with_advice_and_a_series():
    cleanup = read_statement(CLEANUP).operation
    for rival, (_, signature) in zip((SWEEP, EVENT, QUEUEING), REPORTS.starts_at_zero, strict=True):
        other = read_statement(rival).operation
        assert signature_of([cleanup, other]) == signature_of([other, cleanup]) == signature
        assert INNODB_ADVICE[signature]


@pytest.mark.parametrize(
    ("sql", "masked"),
    [
        (
            f"{TI} state='queued', pid=7 WHERE dag_id = 'etl' AND map_index = -1 AND pool = 'etl'",
            f"{TI} state='queued', pid=? WHERE dag_id = 'etl' AND map_index = -1 AND pool = ?",
        ),
        (
            "INSERT INTO xcom (dag_id, value) VALUES ('etl', 'running'), ('b', _binary'\\0x')",
            "INSERT INTO xcom (dag_id, value) VALUES ('etl', ?), ('b', ?)",
        ),
        (
            f"{TI} executor_config=0x8005, a=X'AB', b=1.5e3 /* token=1 */ -- key",
            f"{TI} executor_config=?, a=?, b=? /* ? */ /* ? */",
        ),
        ("DELETE FROM sessions WHERE id = 123456", "DELETE FROM sessions WHERE id = ?"),
        (f"{TI} state='my password'", f"{TI} state=?"),
        (f"{TI} next_kwargs='it''s', a=\"b\"", f"{TI} next_kwargs=?, a=?"),
    ],
)
def test_identifiers_and_states_are_kept_and_the_rest_is_masked(sql, masked):
    assert read_statement(sql).masked == masked


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["'", '"', "\\", "`", " ", "\n", "*/", "=", ",", "dag_id", "HIDDEN"])),
    st.sampled_from([escape_string, lambda text: text.replace("\\", "\\\\").replace("'", "''")]),
    st.integers(0, 200),
)
def test_no_value_shows_however_it_is_quoted_and_wherever_it_is_cut(parts, escape, cut):
    value = escape("".join(parts) + "HIDDEN")
    sql = f"{TI} next_kwargs='{value}', next_method='{value}' {BY_KEY}"
    for text in (sql, sql[:cut]):
        assert "HID" not in (read_statement(text).masked or "")


@pytest.mark.parametrize(
    ("function", "columns", "condition"),
    [
        ("clean_unused", "updated_at trigger_id", "state != $9 AND trigger_id IS NOT NULL"),
        (
            "check_trigger_timeouts",
            "state scheduled_dttm trigger_id next_method next_kwargs",
            "state = $8 AND trigger_timeout < $9",
        ),
        ("defer_task", "state trigger_id trigger_timeout next_method next_kwargs", "id = $9"),
        ("submit_failure", "state scheduled_dttm trigger_id next_method next_kwargs", "id = $9"),
        ("submit_event", "state scheduled_dttm trigger_id next_kwargs", "id = $9"),
        ("submit_event", "state trigger_id next_kwargs", "dag_id = $9"),
        ("_executable_task_instances_to_queued", "state queued_dttm queued_by_job_id", "id = $9"),
        ("_reschedule_stuck_task", "state queued_dttm queued_by_job_id scheduled_dttm", "id = $9"),
        ("schedule_tis", "state try_number scheduled_dttm", "id IN ($9)"),
        ("schedule_tis", "state", "dag_id = $7 AND run_id = $8 AND task_id IN ($9)"),
        ("ti_run", "state hostname unixname pid", "id = $9"),
        ("ti_update_state", "end_date duration state next_method next_kwargs", "id = $9"),
        # In Airflow 2 a deferral and a trigger's failure write the same columns.
        ("unknown", "state trigger_id next_method next_kwargs", "dag_id = $9"),
        ("unknown", "state", "id = $9"),
    ],
)
def test_a_statement_with_no_values_is_named_by_its_columns(function, columns, condition):
    sql = f"{TI} {', '.join(f'{name}=$1::VARCHAR' for name in columns.split())} WHERE {condition}"
    assert read_statement(sql, engine="postgresql").operation.function == function
    for_mysql = re.sub(r"\$\d(::VARCHAR)?", "%s", sql)
    assert read_statement(for_mysql).operation.function == function


@pytest.mark.parametrize(
    ("sql", "masked"),
    [
        ('UPDATE "trigger" SET "kwargs" = \'x\'', 'UPDATE "trigger" SET "kwargs" = ?'),
        (f"{TI} a=E'it\\'s', b='c:\\dir', c=U&'\\0061'", f"{TI} a=?, b=?, c=?"),
        (f"{TI} a=$$it's$$, b=$é$ $$ $x$ $é$, c=$12", f"{TI} a=?, b=?, c=$12"),
        (f"{TI} a='{{}}'::jsonb #> ARRAY['k'] --it's", f"{TI} a=?::jsonb #> ARRAY[?] /* ? */"),
        (f"{TI} a=$body$ cut off", f"{TI} a=…"),
        (f"{TI} a='x\\' OR b='y'", f"{TI} a=…"),
        (f"{TI} a=1 /* outer /* inner */ still */", f"{TI} a=? …"),
        (f"{TI} state=E'running', dag_id=$$etl$$", f"{TI} state=?, dag_id=?"),
    ],
)
def test_postgresql_has_names_in_double_quotes_and_more_kinds_of_literal(sql, masked):
    assert read_statement(sql, engine="postgresql").masked == masked


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["'", '"', "\\", "$$", "$a$", " ", "\n", "--", "E", "=", "HIDDEN"])),
    st.sampled_from(
        [
            lambda text: "'" + text.replace("'", "''") + "'",
            lambda text: "E'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'",
            lambda text: "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'",
            lambda text: f"$tag${text}$tag$",
        ]
    ),
    st.integers(0, 200),
)
def test_no_value_shows_on_postgresql_however_it_is_quoted_or_cut(parts, quote, cut):
    value = quote("".join(parts) + "HIDDEN")
    sql = f"{TI} next_kwargs={value}, next_method={value} {BY_KEY}"
    for text in (sql, sql[:cut]):
        assert "HID" not in (read_statement(text, engine="postgresql").masked or "")


@pytest.mark.parametrize(
    ("condition", "row"),
    [
        ("dag_id = 'etl' AND task_id IN ('a') AND map_index = -1", ("etl", "a", -1)),
        ("dag_id = 'etl' AND task_id IN ('a', 'b') AND map_index IN (2)", ("etl", None, 2)),
        ("dag_id = 'a' OR dag_id = 'b' OR task_id != 'c' OR task_id NOT IN ('d')", (None,) * 3),
        pytest.param(f"map_index = {'1' * 5000}", (None,) * 3, id="a huge index"),
        ("dag_id = 'my password' AND task_id = $1", (None,) * 3),
    ],
)
def test_a_statement_names_a_task_only_where_it_gives_one_value(condition, row):
    named = read_statement(f"{TI} pid=1 WHERE {condition}", engine="postgresql").named_row()
    assert tuple(map(named.get, ("dag_id", "task_id", "map_index"))) == row


def test_on_postgresql_a_backslash_before_two_quotes_leaves_the_rest_in_doubt():
    """With standard_conforming_strings on, the literal goes on after them."""
    statement = read_statement(r"UPDATE t SET a='x\'' secret", engine="postgresql")

    assert statement.masked == "UPDATE t SET a=…"
