"""An anonymized export keeps what happened, and no name."""

from dataclasses import replace

import pytest

from tests.support.scene import EXPORT_FORMATS, loss
from ti_watchdog.render.anonymize import Anonymizer

NAMES = (
    "daily_sales warehouse wait_for_rates build_ledger publish_report notify_finance shard_ "
    "snapshot acme node-1 onerror nightly etl admin 127.0.0.1 airflow_1 alice ticket"
)


@pytest.mark.parametrize("form", EXPORT_FORMATS)
def test_anonymize_leaves_no_name(incidents, scene, form):
    incidents("ack", scene.sales.id, "--by", "alice", "--note", "see ticket 7")
    output = incidents("export", "--format", form, "--anonymize").stdout
    assert [name for name in NAMES.split() if name in output] == []
    assert "dag_1" in output
    assert "trigger_cleanup_vs_timeout_sweep" in output


def test_anonymize_keeps_the_story(scene):
    statement = "UPDATE airflow_1.xcom SET state='failed' WHERE dag_id = 'etl' AND x IN ('other')"
    first, second = scene.deadlock.evidence["transactions"]
    sides = [{**first, "statement": statement}, second]
    names = Anonymizer()
    deadlock = names.incident(replace(scene.deadlock, evidence={"transactions": sides}))
    assert deadlock.evidence["transactions"][0]["statement"] == (
        "UPDATE schema_1.xcom SET state='failed' WHERE dag_id = 'dag_1' AND x IN ('name_1')"
    )
    row = names.incident(loss(1, task_id="open", summary="Task open[2] of etl, reopened."))
    assert (row.dag_id, row.status, row.summary) == (
        "dag_1",
        "open",
        f"Task {row.task_id}[2] of dag_1, reopened.",
    )
