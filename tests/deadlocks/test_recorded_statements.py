"""No statement that a real Airflow sent is unknown, and none of anyone else's is Airflow's."""

import functools
import re
from collections import defaultdict
from itertools import product

import pytest

from tests.deadlocks import recorded
from ti_watchdog.deadlocks.sql import operations as op
from ti_watchdog.deadlocks.sql import senders as by
from ti_watchdog.deadlocks.sql.attribution import read_statement

SITES = [(release, flavor) for release in recorded.RELEASES for flavor in recorded.ENGINES]
KEPT_BY_THE_SERVER = {"innodb": 3000, "postgresql": 1023}
# What grows with the user's data: a value that is written, a list, and the rows of an INSERT.
USERS_OWN = "next_kwargs|conf|data|val|content|stacktrace|source_code|rendered_fields|params_input"
LENGTHENED = {
    "^$": "",
    rf"\b({USERS_OWN})='x'(?!.*trigger_timeout <)": rf"\1='{'x' * 4000}'",
    r"IN \(('x'|1)": "IN (" + r"\1, " * 1000 + r"\1",
    r"VALUES \(": f"VALUES ('{'x' * 4000}', ",
}
each_site = pytest.mark.parametrize(("release", "flavor"), SITES)

# Senders that Airflow's source shows, and that the examples and chores do not bring about.
FROM_THE_SOURCE = {
    op.GUARD: "scheduler",
    op.RUN_UPDATE: "dag-processor",
    op.DEFERRAL: "scheduler",
    op.RUN_LOCK: "api-server",
    op.HUMAN_INPUT: "triggerer",
    op.CLEARING: "scheduler worker",
    op.ACCESS: "api-server",
}


@functools.cache
def attributed(release, flavor):
    engine, is_airflow_2 = recorded.ENGINES[flavor], release.startswith("2.")
    statements = recorded.read(release, flavor)
    return [(each, read_statement(each.sql, is_airflow_2, engine)) for each in statements]


def everywhere():
    return [pair for site in SITES for pair in attributed(*site)]


def misattributed(pairs):
    return [
        f"{each.component} ({each.functions}), not {read.components}: {each.sql[:300]}"
        for each, read in pairs
        if each.component not in read.components
    ]


@each_site
def test_the_recording_has_every_component(release, flavor):
    own = {"worker", "webserver"} if release.startswith("2.") else {"api-server"}

    components = {each.component for each in recorded.read(release, flavor)}
    assert components == {"scheduler", "triggerer", "dag-processor", "cli", *own}


@each_site
def test_each_statement_is_laid_to_the_component_that_sent_it(release, flavor):
    assert misattributed(attributed(release, flavor)) == []


@each_site
def test_so_it_is_in_a_pasted_text_which_names_no_release(release, flavor):
    engine = recorded.ENGINES[flavor]
    statements = recorded.read(release, flavor)

    assert misattributed((s, read_statement(s.sql, engine=engine)) for s in statements) == []


def cut_short(release, flavor):
    engine = recorded.ENGINES[flavor]
    for each, (short, long) in product(recorded.read(release, flavor), LENGTHENED.items()):
        sql = re.sub(short, long, each.sql).replace("'x'", f"'{'x' * 32}'")
        if each.form == "server" and len(sql) > (kept := KEPT_BY_THE_SERVER[engine]):
            # Only PostgreSQL's parser knows that it was cut.
            yield each, read_statement(sql[:kept], None, engine, engine == "postgresql")


@each_site
def test_so_it_is_when_the_server_cuts_it_short(release, flavor):
    cut = list(cut_short(release, flavor))

    assert len(cut) > 100
    assert misattributed(cut) == []


def test_no_operation_names_a_component_that_does_not_send_it():
    """A command can run any component's code, as `airflow dags test` does."""
    seen = defaultdict(set)
    for each, read in everywhere():
        seen[read.operation].add(each.component)

    unseen = {
        operation: {sender.component for sender in operation.senders} - components - {"cli"}
        for operation, components in seen.items()
    }
    assert {each.description: " ".join(sorted(left)) for each, left in unseen.items() if left} == {
        each.description: names for each, names in FROM_THE_SOURCE.items()
    }
    assert [each for each in seen if each.senders[0].component not in seen[each]] == []


@pytest.mark.parametrize(
    ("senders", "expected"),
    [
        ((by.SCHEDULER_RETRIES, by.WORKER_RETRIES), "retried"),
        ((by.SCHEDULER_SWEEPS, by.TRIGGERER_CLEANS, by.WORKER_LOCKS), "retried"),
        ((by.SCHEDULER_EXITS, by.TRIGGERER_EXITS, by.TRIGGERER_DELETES, by.WATCHER), "once"),
        ((by.WORKER_FAILS, by.TASK_OUTCOME, by.TASK_OUTLET, by.WEB_REQUEST), "once"),
    ],
)
def test_a_statement_is_said_to_be_retried_only_if_it_was_sent_in_a_retry_loop(senders, expected):
    claims = [
        (each.retried, read.operation.description, each.component, each.functions)
        for each, read in everywhere()
        for sender in read.operation.senders
        if sender in senders and sender.component == each.component and each.form == "server"
    ]

    assert claims
    assert {claim for claim in claims if claim[0] != expected} == set()


@pytest.mark.parametrize("engine", ["innodb", "postgresql"])
@pytest.mark.parametrize(
    "sql",
    [
        # A person at a prompt.
        "DELETE FROM dag_run WHERE dag_id = 'etl'",
        "DELETE FROM task_instance WHERE id = 'a'",
        "DELETE FROM xcom",
        "DELETE FROM asset_dag_run_queue",
        "UPDATE dag SET is_paused = true",
        "UPDATE dag SET next_dagrun = NULL WHERE dag_id = 'etl'",
        "UPDATE dag_run SET state = 'failed' WHERE id = 4",
        "UPDATE task_instance SET state = NULL WHERE dag_id = 'etl' AND run_id = 'nightly'",
        "UPDATE task_instance SET state = 'failed', end_date = now() WHERE dag_id = 'etl'",
        "SELECT * FROM task_instance WHERE dag_id = 'etl' FOR UPDATE",
        "SELECT * FROM dag WHERE dag_id = 'etl' FOR UPDATE",
        "UPDATE job SET state = 'failed' WHERE state = 'running'",
        "SELECT * FROM dag_version FOR UPDATE",
        "SELECT * FROM task_instance WHERE pool = 'etl' FOR UPDATE",
        "INSERT INTO task_instance SELECT * FROM task_instance_backup",
        "INSERT INTO xcom (dag_id, value) SELECT dag_id, value FROM xcom_backup",
        "CREATE TABLE log_backup AS SELECT * FROM log",
        "ALTER TABLE task_instance ADD COLUMN team text",
        f"DELETE FROM dag_run WHERE id IN ({', '.join(map(str, range(500)))})",
        # A maintenance DAG, with Airflow's own models.
        "DELETE FROM log WHERE log.dttm <= '2026-01-05'",
        "DELETE FROM xcom WHERE xcom.dag_id = 'etl' AND xcom.timestamp <= '2026-01-05'",
        "DELETE FROM task_instance WHERE task_instance.start_date <= '2026-01-05'",
        "DELETE FROM dag_run WHERE dag_run.dag_id NOT IN ('etl', 'sales')",
        "DELETE FROM job WHERE job.latest_heartbeat <= '2026-01-05'",
        "DELETE FROM import_error WHERE import_error.timestamp <= '2026-01-05'",
        "UPDATE task_instance SET pool='a', updated_at='x' WHERE task_instance.pool = 'b'",
        f"SELECT {'task_instance.pool, ' * 70}1 FROM task_instance WHERE 1 = 1 FOR UPDATE",
        # Another application, whose tables have the same names.
        "INSERT INTO log (level, message) VALUES (1, 'a')",
        "INSERT INTO job (title) VALUES ('a')",
        "INSERT INTO session (token) VALUES ('a')",
        "INSERT INTO asset (serial_number) VALUES ('a')",
        "UPDATE asset SET price=1 WHERE asset.id = 4",
        "UPDATE job SET title='a' WHERE job.id = 4",
        "SELECT pg_advisory_xact_lock(4)",
    ],
    ids=lambda sql: sql[:70],
)
def test_what_airflow_does_not_send_stays_unknown(sql, engine):
    assert read_statement(sql, engine=engine).operation is op.UNKNOWN
