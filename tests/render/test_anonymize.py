"""An anonymized export keeps what happened, and no name."""

import csv
import io
import json
import re
from dataclasses import replace

import pytest

from tests.deadlocks.saved import STATUS, STDERR, TEXTS, TRACEBACKS
from tests.support.daemon import INCIDENT
from tests.support.scene import EXPORT_FORMATS, commit, loss, publish
from tests.support.servers import SCHEMAS
from tests.support.waits import MINUTE, add_triggerer, waited, waiting
from ti_watchdog.deadlocks.pasted import explain_text
from ti_watchdog.deadlocks.sql.attribution import read_statement
from ti_watchdog.incident import Kind
from ti_watchdog.render.airflow_tables import EVERY_COLUMN, EVERY_INDEX, EVERY_TABLE
from ti_watchdog.render.anonymize import Anonymizer
from ti_watchdog.triggers.model import OrphanCause

NAMES = (
    "daily_sales warehouse wait_for_rates build_ledger publish_report notify_finance shard_ "
    "snapshot acme node-1 onerror nightly etl admin 127.0.0.1 airflow_1 alice ticket"
)
# A time, a heartbeat's age, or a hash
CHANGING = re.compile(r'\d{4}-\d\d-\d\d[T ][\d:.]+|(?<=_age_seconds": )[-\d.]+|\b[0-9a-f]{20}\b')


@pytest.mark.parametrize("form", EXPORT_FORMATS)
def test_anonymize_leaves_no_name(incidents, scene, form):
    incidents("ack", scene.sales.id, "--by", "alice", "--note", "see ticket 7")
    output = incidents("export", "--format", form, "--anonymize").stdout
    assert [name for name in NAMES.split() if name in output] == []
    assert "dag_1" in output
    assert "trigger_cleanup_vs_timeout_sweep" in output


def test_an_export_for_programs_says_that_it_is_anonymized(incidents):
    def export(form, *options):
        return incidents("export", "--format", form, *options).stdout

    lines = [json.loads(line) for line in export("jsonl", "--anonymize").splitlines()]
    rows = csv.DictReader(io.StringIO(export("csv", "--anonymize")))
    for line in lines:
        INCIDENT.validate(line)
    assert [line["anonymized"] for line in lines] == [True] * 7
    assert json.loads(export("json", "--anonymize")) == lines
    assert [row["anonymized"] for row in rows] == ["true"] * 7
    assert [form for form in ("jsonl", "json", "csv") if "anonymized" in export(form)] == []


def test_a_runs_group_cannot_confirm_a_guess_at_its_names_but_still_finds_its_graph(
    incidents, scene
):
    names = Anonymizer()
    groups = [names.incident(each).group for each in (scene.sales, scene.large, scene.sales)]

    assert groups == [f"run:{number:020}" for number in (1, 2, 1)]
    assert incidents("export", "--format", "html", "--anonymize").stdout.count('class="graph"') == 4


def history(stage, names):
    """Every format of a story with every kind of sentence, without its times and ids.

    Lists of tasks are sorted, so `names` must be.
    """
    first, lost, early, late, dag, run_id, host, user = names
    airflow, watch = stage("sqlite", triggers={"grace": dict.fromkeys(OrphanCause, 0)})
    triggerer = add_triggerer(airflow, hostname=host)
    airflow.sql("DELETE FROM job WHERE id <> :job", job=triggerer)
    for _ in range(5):
        waited(airflow, MINUTE)
    waiting(airflow, triggerer)
    publish(airflow, dag, {first: [lost], lost: [early, late], early: [], late: []})
    silent, back, orphaned = (airflow.start_run(dag, name) for name in (run_id, first, lost))
    for run in (silent, back):
        run.succeed(first)
        run.cascade(lost)
        run.succeed(early, late)
    orphaned.set(early, "deferred")
    watch.poll("vanished", "triggers", "triggers")
    silent.finish()
    back.add_rows([(lost, -1)])
    watch.poll()
    report = (
        STATUS.replace("`.`task_instance`", f"`.`{user}`")
        .replace("127.0.0.1 admin", f"{host} {user}")
        .replace("IS NOT NULL", f"IS NOT NULL AND task_id IN ('{lost}') AND dag_id = '{dag}'")
    )
    commit(watch.store, explain_text(report))
    in_order = (
        sorted(watch.incidents(kind), key=lambda each: (each.cause, each.outcome)) for kind in Kind
    )
    ids = [each.id for of_kind in in_order for each in of_kind]
    watch.cli("ack", ids[2], "--by", user)
    exports = (watch.cli("export", *ids, "--anonymize", "--format", f) for f in EXPORT_FORMATS)
    return [CHANGING.sub("0", each).splitlines() for each in exports]


@pytest.mark.parametrize(
    "names",
    [
        "done end failed run the of on task_1",
        "Task dag_1 task_1 task_2 run manual__4711 triggerer between",
        "and back it row vanished deferred heartbeats transaction",
    ],
)
def test_histories_that_differ_only_in_their_names_give_the_same_export(stage, names):
    ordinary = history(stage, [f"acme_{letter}" for letter in "abcdefgh"])

    assert history(stage, names.split()) == ordinary
    assert "acme" not in str(ordinary)
    lines = list(map(json.loads, ordinary[0]))
    assert [line["summary"] for line in lines] == [
        "Task task_1 vanished from run run_1 of dag_1, and its row was created again; "
        "the work is under way.",
        "Task task_1 vanished from run run_2 of dag_1, 2 downstream tasks ran anyway, "
        "and the run succeeded without it.",
        "At 0 UTC, task task_2 in run run_3 of dag_1 was deferred, but had no trigger to wake it.",
        "At 0 UTC, triggerer 1 on host_1 was sending heartbeats, but none of its 3 deferrals had "
        "been seen to end, and 3 had waited far longer than usual.",
        "Deadlock on table_1 between the triggerer's trigger clean-up and the scheduler's "
        "time-out sweep; InnoDB rolled back the scheduler's time-out sweep.",
    ]
    assert lines[0]["evidence"]["warning"] == (
        "The row is back, but task_2, task_3 ran without it and did not run again."
    )


@pytest.mark.parametrize(
    ("run_id", "is_kept"),
    [
        ("scheduled__2026-01-05T02:00:00+00:00", True),
        ("manual__2026-01-05T02:00:00.123456+05:30", True),
        ("operator_triggered__2026-01-05T02:00:00+00:00", True),
        *(
            (f"{kind}__2026-01-05T02:00:00.123456+00:00"[:30] + "…", True)
            for kind in ("scheduled", "manual", "backfill", "asset_triggered", "dataset_triggered")
        ),
        ("manual__4711", False),
        ("manual__4711…", False),
        ("manual__555-0100", False),
        ("manual__10.20.30.40", False),
        ("backfill__2026-01-05", False),
        ("manual__2026-01-05T4711", False),
        ("manual__2026-01-05T02:00:00+00:00-4711", False),
        ("manual__2026-01-05T02:00:00+00:00_payments", False),
    ],
)
def test_only_a_run_id_that_is_wholly_of_airflows_making_is_kept(run_id, is_kept):
    shared = Anonymizer().incident(loss(1, run_id=run_id))

    assert shared.run_id == (run_id if is_kept else "run_1")
    assert f" from run {shared.run_id} of dag_1, " in shared.summary


def test_a_row_of_a_loop_keeps_its_tasks_stand_in_and_its_pass():
    reruns = ["t1", "t1[2]", "t1 (pass 3)", "t1[2] (pass 3)"]
    recovery = {"airflow_release": "3.4.1", "steps": [], "reruns": reruns, "reruns_total": 4}

    shared = Anonymizer().incident(loss(1, evidence={"recovery": recovery}))

    assert shared.evidence["recovery"]["reruns"] == [row.replace("t1", "task_1") for row in reruns]


@pytest.mark.parametrize(
    ("classpath", "is_kept"),
    [
        ("airflow.triggers.temporal.DateTimeTrigger", True),
        ("airflow.providers.amazon.aws.triggers.s3.S3KeyTrigger", True),
        ("airflow.providers.acme.triggers.Rates", False),
    ],
)
def test_only_airflows_own_trigger_classes_are_kept(scene, classpath, is_kept):
    trigger = scene.orphan.evidence["trigger"] | {"classpath": classpath}
    orphan = replace(scene.orphan, evidence=scene.orphan.evidence | {"trigger": trigger})

    shared = Anonymizer().incident(orphan).evidence["trigger"]["classpath"]

    assert shared == (classpath if is_kept else "class_1")


def with_side(deadlock, engine="innodb", **fields):
    side = deadlock.evidence["transactions"][0] | fields
    return replace(
        deadlock,
        evidence=deadlock.evidence | {"transactions": [side], "victim": 1, "engine": engine},
    )


@pytest.mark.parametrize(
    ("engine", "statement", "shared"),
    [
        (
            "innodb",
            "UPDATE log.xcom SET state='failed' WHERE dag_id = 'x' AND task_id IN ('failed', 'x')",
            "UPDATE schema_1.xcom SET state='failed' WHERE dag_id = 'dag_2' "
            "AND task_id IN ('task_2', 'task_3')",
        ),
        (
            "innodb",
            "UPDATE dag_run JOIN `acme stock` ON acme_rank(`acme stock`.sku) = @acme SET acme_a=1",
            "UPDATE dag_run JOIN `table_1` ON name_1(`table_1`.name_2) = @name_3 SET name_4=?",
        ),
        (
            "innodb",
            "DELETE FROM job WHERE (dag_id, run_id) IN (('a', 'manual__7')) AND id IN "
            "(SELECT id FROM state, team_4711 JOIN `end`) AND x = 'cut",
            "DELETE FROM job WHERE (dag_id, run_id) IN (('dag_2', 'run_2')) AND id IN "
            "(SELECT id FROM table_1, name_1 JOIN `table_2`) AND name_2 = …",
        ),
        (
            "postgresql",
            'UPDATE "acme".slot_pool SET slots=$1 WHERE acme.slot_pool.id = %(acme_id)s',
            'UPDATE "schema_1".slot_pool SET slots=$1 WHERE schema_1.slot_pool.id = %(name_1)s',
        ),
        (
            "postgresql",
            "SELECT dag_run_1.id AS dag_run_1_id, count(*) AS count_1 FROM dag_run AS dag_run_1 "
            "WHERE dag_id IN (%(dag_id_1_1)s) FOR UPDATE OF dag_run SKIP LOCKED",
            None,
        ),
        ("innodb", "INSERT INTO xcom (id) VALUES (4) ON DUPLICATE KEY UPDATE value = NULL", None),
        ("innodb", "UPDATE acme_stock SET job = NULL", "statement_1"),
    ],
)
def test_a_statement_keeps_only_the_words_of_sql_and_of_airflow(scene, engine, statement, shared):
    masked = read_statement(statement, engine=engine).masked
    names = Anonymizer()
    names.incident(loss(1))
    deadlock = with_side(scene.deadlock, engine, statement=masked, holds=[], waits_for=None)
    deadlock = replace(deadlock, dag_id=None, run_id=None, task_id=None)

    [side] = names.incident(deadlock).evidence["transactions"]

    assert side["statement"] == (shared or masked)


@pytest.mark.parametrize(
    "text", [STATUS, TEXTS["mariadb-10.11-log"], STDERR, TRACEBACKS["postgresql-16"]], ids=range(4)
)
def test_airflows_own_statements_keep_all_but_their_values(text):
    def words_of(deadlock):
        sides = deadlock.evidence["transactions"]
        return [re.sub("'[^']*'", "", side["statement"] or "") for side in sides]

    deadlock = explain_text(text)[0]
    assert any(words_of(deadlock))
    assert words_of(Anonymizer().incident(deadlock)) == words_of(deadlock)


def test_a_field_that_a_later_release_stored_is_replaced():
    stored = loss(1, evidence={"owner": {"names": ["the acme team"], "count": 1}})

    assert Anonymizer().incident(stored).evidence["owner"] == {"names": ["text_1"], "count": 1}


@pytest.mark.parametrize(
    ("place", "shared"),
    [
        (("task_instance", "ti_state"), ("task_instance", "ti_state")),
        (("task_instance", "acme_by_team"), ("task_instance", "index_1")),
        (("the", "by_team"), ("table_1", "index_1")),
    ],
)
def test_only_airflows_own_tables_and_indexes_keep_their_names(scene, place, shared):
    table, index = place
    lock = scene.deadlock.evidence["transactions"][0]["waits_for"] | {
        "table": table,
        "index": index,
    }
    deadlock = with_side(scene.deadlock, holds=[lock])

    deadlock = Anonymizer().incident(
        replace(deadlock, evidence=deadlock.evidence | {"table": table})
    )

    [lock] = deadlock.evidence["transactions"][0]["holds"]
    assert (lock["table"], lock["index"]) == shared
    assert deadlock.summary.startswith(f"Deadlock on {shared[0]} involving the triggerer's ")


def test_the_names_that_are_kept_are_those_of_airflows_schemas():
    schemas = "".join(path.read_text() for path in SCHEMAS.glob("*/*.sql"))

    assert set(re.findall(r'CREATE TABLE (?:public\.)?[`"]?(\w+)', schemas)) == EVERY_TABLE
    assert set(re.findall(r"[(,] `(\w+)` [a-z]", schemas)) == EVERY_COLUMN
    assert {"PRIMARY", *re.findall(r"KEY `(\w+)`", schemas)} == EVERY_INDEX
