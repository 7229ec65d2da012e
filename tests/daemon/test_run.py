"""`ti-watchdog run`, as a process."""

import json
import re

import pytest

from tests.support.daemon import INCIDENT, Daemon, cli
from tests.support.processes import wait_for
from tests.support.servers import READER_PASSWORD

SECRET_COLUMNS = (
    r"\b(kwargs|next_kwargs|executor_config|conf|extra|value|(?i:query_sample_text))\b"
    r"|SELECT \*|\.\*"
)


@pytest.mark.slow
def test_a_loss_reaches_the_log_the_metrics_and_the_api_and_no_secret_does(airflow, start):
    run = airflow.start_run("chain", "nightly")
    run.succeed("extract")
    run.defer("wait", triggerer_id=airflow.add_job("TriggererJob"))
    daemon = start(airflow, kind=Daemon)
    daemon.expect("watched_task_instances", 3)
    wait_for(lambda: daemon.get("/readyz")[0] == 200, "readiness")
    assert daemon.metric("vanished_task_instances_total", cause="trigger_cascade") == 0
    assert daemon.metric("orphaned_triggers") == 0
    assert daemon.metric("exposure", fault="trigger_cascade", exposed="yes") == 1

    run.cascade("wait")
    daemon.expect("open_vanished_task_instances", 1, dag_id="chain", outcome="run_active")
    run.finish("failed")
    daemon.expect("open_vanished_task_instances", 1, outcome="failed_without_failed_task")
    assert daemon.metric("vanished_task_instances_total", cause="trigger_cascade") == 1
    assert daemon.metric("last_vanished_timestamp_seconds") > 0
    (stored,) = daemon.stored()
    served = [daemon.get(path)[1] for path in ("/metrics", "/", f"/incidents/{stored['id']}")]

    assert daemon.terminate() == 0
    logged = daemon.events("incident")
    assert [line["outcome"] for line in logged] == ["run_active", "failed_without_failed_task"]
    assert logged[-1] == stored | {"event": "incident", "database": logged[0]["database"]}
    INCIDENT.validate(logged[-1])
    assert (daemon.stderr, len(daemon.events("stopped"))) == ("", 1)
    state = b"".join(path.read_bytes() for path in daemon.state_dir.iterdir()).decode("latin-1")
    assert not re.search(f"SECRET|{READER_PASSWORD}", "".join([*daemon.lines, *served, state]))


@pytest.mark.slow
def test_it_only_reads_takes_no_lock_and_asks_for_no_secret(airflow_on, start):
    airflow = airflow_on(options=["--general-log", "--log-output=TABLE"])
    run = airflow.start_run("mapped")
    run.produce("make", 2)
    run.expand("wait", 2)
    run.defer("wait", 0)
    run.cascade("wait", 1)
    daemon = start(airflow, {"triggers.grace.unowned_trigger": 0})
    daemon.expect("open_vanished_task_instances", 1)
    daemon.expect("orphaned_triggers", 1)
    daemon.settle("audit")
    daemon.terminate()

    sent = airflow.sql(
        "SELECT thread_id, CONVERT(argument USING utf8mb4) FROM mysql.general_log"
        " WHERE user_host LIKE '%reader%' AND command_type = 'Query'"
    )
    statements = {" ".join(text.split()) for _, text in sent}
    assert len({thread for thread, _ in sent}) == 5
    assert {text.split()[0] for text in statements} == {
        "SELECT",
        "SET",
        "START",
        "ROLLBACK",
        "SHOW",
    }
    assert [text for text in statements if "summary_by_digest" in text]
    assert all("READ ONLY" in text for text in statements if text.startswith("START"))
    assert not [text for text in statements if re.search("FOR (UPDATE|SHARE)|LOCK IN", text)]
    assert not [text for text in statements if re.search(SECRET_COLUMNS, text)]


def test_a_dead_triggerers_thousand_triggers_do_not_flood_the_log(airflow, start):
    triggerer = airflow.add_job("TriggererJob", age=600)
    run = airflow.start_run("mapped")
    run.expand("wait", 1000)
    airflow.together(lambda: [run.defer("wait", n, triggerer_id=triggerer) for n in range(1000)])
    daemon = start(airflow, {"triggers.grace.unowned_trigger": 0})
    daemon.expect("orphaned_triggers", 1000, cause="unowned_trigger")
    daemon.expect("undelivered_changes", 0)
    daemon.terminate()

    assert len(daemon.events("incident")) == 10
    assert [entry["count"] for entry in daemon.events("incidents_not_logged")] == [990]
    INCIDENT.validate(daemon.events("incident")[0])


def test_an_acknowledgement_in_the_config_outlives_the_state_directory(airflow, start):
    airflow.start_run("chain").cascade("extract")
    (found,) = json.loads(
        cli("audit", "--db-url", airflow.database.reader_url, "--format", "json").stdout
    )
    daemon = start(airflow, {"incidents.acknowledged": f"{found['id']}:confirmed"})
    daemon.settle()

    assert [(each["id"], each["status"]) for each in daemon.stored()] == [
        (found["id"], "acknowledged")
    ]
    assert daemon.metric("open_vanished_task_instances") is None


def test_dag_labels_are_capped(airflow, start):
    for number in range(4):
        airflow.publish(f"dag_{number}", airflow.sample("chain"))
        airflow.start_run(f"dag_{number}").cascade("extract")
    daemon = start(airflow, {"metrics.max_label_values": 1})

    daemon.expect("open_vanished_task_instances", 3, dag_id="__other__")
    assert daemon.metric("open_vanished_task_instances") == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda url: url.replace(READER_PASSWORD, "wrong-Passw0rd"), "Access denied"),
        (lambda url: url.rpartition("/")[0] + "/performance_schema", "not an Airflow"),
    ],
)
def test_a_database_error_is_one_line_a_check_and_does_not_end_it(airflow, start, spoil, cause):
    daemon = start(spoil(airflow.database.reader_url))
    daemon.expect_failure(cause)
    wait_for(lambda: daemon.metric("check_errors_total", check="vanished") > 3, "retries")

    assert (daemon.get("/healthz")[0], daemon.get("/readyz")[0]) == (200, 503)
    assert daemon.metric("check_last_success_timestamp_seconds", check="vanished") == 0
    assert daemon.terminate() == 0
    assert [entry["check"] for entry in daemon.events("check_failing")].count("vanished") == 1
    assert "Passw0rd" not in "".join(daemon.lines)
    assert daemon.stderr == ""


def test_checks_that_cannot_run_say_so_and_leave_it_ready(airflow_on, start):
    daemon = start(airflow_on("sqlite"), {"triggers.enabled": "false"})

    daemon.expect_state("unsupported", "deadlocks")
    daemon.expect_state("disabled", "triggers")
    wait_for(lambda: daemon.get("/readyz")[0] == 200, "readiness")


def test_it_takes_airflows_own_connection_setting(airflow, start):
    url = airflow.database.reader_url.replace("+pymysql", "+mysqldb") + "?charset=utf8mb4"
    daemon = start(None, AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=url)

    daemon.expect_state("ok")


@pytest.mark.slow
def test_it_follows_migrations_while_it_runs(airflow_on, start):
    """Each release's tables, with the same run in them, are swapped in at a stroke."""
    airflows = [airflow_on(release=release) for release in ("2.11.2", "3.3.1", "3.4.1")]
    runs = [airflow.start_run("mapped", "long") for airflow in airflows]
    for run in runs:
        run.expand("wait", 2)
    home = airflows[0].database.name
    daemon = start(airflows[0])
    daemon.expect("watched_task_instances", 4)
    for airflow in airflows[1:]:
        other = airflow.database.name
        airflow.sql(f"CREATE DATABASE {other}_before")
        ours, theirs = (airflow.sql(f"SHOW TABLES FROM {name}") for name in (home, other))
        moves = [f"{home}.`{table}` TO {other}_before.`{table}`" for (table,) in ours]
        moves += [f"{other}.`{table}` TO {home}.`{table}`" for (table,) in theirs]
        airflow.sql(f"RENAME TABLE {', '.join(moves)}")
        airflow.sql(f"DROP DATABASE {other}_before")
        daemon.settle()
    assert daemon.stored() == []

    airflows[0].sql("DELETE FROM task_instance WHERE region_index = 1")
    daemon.expect("open_vanished_task_instances", 1)
    (incident,) = daemon.stored()
    assert (incident["map_index"], incident["evidence"]["witnesses"][0]) == (1, "memory")
    assert incident["evidence"]["recovery"]["airflow_release"] == "3.4.0 or later"
