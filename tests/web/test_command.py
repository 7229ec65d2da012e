"""`ti-watchdog incidents`"""

import csv
import io
import json
import re
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from tests.support.processes import wait_for
from tests.web.scene import commit, loss, serving
from ti_watchdog.cli import main
from ti_watchdog.outputs.anonymize import Anonymizer
from ti_watchdog.outputs.totals import Totals
from ti_watchdog.store.store import Store

FORMATS = ("jsonl", "json", "csv", "html", "markdown")
NAMES = (
    "daily_sales warehouse wait_for_rates build_ledger publish_report notify_finance shard_ "
    "snapshot acme node-1 onerror nightly etl admin 127.0.0.1 airflow_1 alice ticket"
)


@pytest.fixture
def directory(scene, tmp_path):
    return shutil.copytree(scene.directory, tmp_path / "state")


@pytest.fixture
def incidents(directory):
    def run(*arguments, exit_code=0):
        words = ["incidents", *map(str, arguments), "--state-dir", str(directory)]
        result = CliRunner().invoke(main, words, color=True)
        assert result.exit_code == exit_code, result.output
        return result

    return run


def statuses(incidents):
    return {e["id"]: e["status"] for e in json.loads(incidents("list", "--format", "json").stdout)}


def test_list_filters_and_pages(incidents, scene):
    assert statuses(incidents).keys() == {each.id for each in scene.all.values()}
    filters = ("--kind", "vanished", "--dag", "daily*", "--status", "open", "--since", "1h")
    first = incidents("list", *filters, "--limit", "1")
    second = incidents("list", *filters, "--limit", "1", "--cursor", first.stderr.split()[-1])
    shown = {page.stdout.splitlines()[1].split()[0] for page in (first, second)}
    assert (shown, second.stderr) == ({scene.sales.id, scene.hostile.id}, "")
    assert incidents("list", "--until", "2001-01-01", "--format", "json").stdout == "[]\n"


def test_show_gives_the_evidence_and_commands_that_can_be_copied(incidents, scene):
    output = incidents("show", scene.sales.id[:9]).stdout
    lines = [line.strip() for line in output.splitlines()]
    assert scene.sales.evidence["recovery"]["steps"][-1]["command"] in lines
    assert "build_ledger, publish_report" in output
    shown = json.loads(incidents("show", scene.sales.id, "--format", "json").stdout)
    assert shown == [scene.sales.to_json()]


def test_no_output_steers_a_terminal_or_holds_a_secret(incidents, scene):
    outputs = [incidents("list"), incidents("show", *(each.id for each in scene.all.values()))]
    outputs += [incidents("export", "--format", form) for form in FORMATS]
    for output in outputs:
        assert "onerror" in output.stdout
        assert not re.search("\x1b|\u202e|SECRET|s3cret", output.stdout)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "v-"], "more than one"),
        (["show", "x"], "no incident x"),
        (["list", "--since", "soon"], "bad value for since"),
        (["ack"], "either ids, or filters"),
        (["export", "-o", "/absent/out.csv"], "No such file"),
    ],
)
def test_a_mistake_is_named(incidents, arguments, cause):
    assert cause in incidents(*arguments, exit_code=2).stderr


def test_a_directory_without_state_is_not_an_empty_list(tmp_path):
    result = CliRunner().invoke(main, ["incidents", "list", "--state-dir", str(tmp_path)])
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "no state in" in result.stderr


def test_ack_reaches_a_running_daemons_log(incidents, scene, directory):
    with serving(scene.url, directory) as daemon:
        incidents("ack", scene.sales.id, "--by", "alice", "--note", "re-ran it")
        (line,) = wait_for(
            lambda: [each for each in daemon.lines if each.get("status") == "acknowledged"], "ack"
        )
    assert (line["id"], line["acknowledgement"]["note"]) == (scene.sales.id, "re-ran it")


def test_ack_by_filter_and_all_or_nothing_by_id(incidents, scene):
    before = statuses(incidents)
    incidents("ack", scene.sales.id, "v-unknown", exit_code=2)
    assert "is resolved" in incidents("ack", scene.deadlock.id).stdout
    assert statuses(incidents) == before
    incidents("ack", "--dag", "warehouse")
    changed = dict.fromkeys((scene.large.id, scene.wide.id), "acknowledged")
    assert statuses(incidents) == before | changed


@pytest.mark.parametrize("separator", ",;")
def test_no_csv_cell_is_a_formula(incidents, separator):
    text = incidents("export", "--format", "csv").stdout
    rows = list(csv.reader(io.StringIO(text), delimiter=separator))
    assert len(rows) == 7
    assert {cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))} <= {"-1"}


def test_names_stay_text_in_markdown(incidents, scene):
    text = incidents("export", "--format", "markdown").stdout
    html = MarkdownIt().enable("table").render(text)
    assert "<img" not in html
    assert "@x" not in text.partition("```")[0]
    assert html.count("<h2>") == len(scene.all)
    assert '<code class="language-sql">UPDATE task_instance' in html


@pytest.mark.parametrize("form", FORMATS)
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


def test_exports_hold_every_incident_of_a_mass_loss(incidents, directory, tmp_path):
    many = [loss(number) for number in range(1200)]
    commit(Store(directory), many)
    for name in ("all.jsonl", "all.csv", "all.html"):
        incidents("export", "--run", "run_1", "-o", tmp_path / name)
        ids = set(re.findall(r"v-[0-9a-f]{20}", (tmp_path / name).read_text()))
        assert ids == {incident.id for incident in many}
    report = incidents("export", "--format", "markdown").stdout
    assert "1,204 lost task instances" in report
    assert len(report) < 65536


def test_a_mass_loss_crowds_no_other_run_or_kind_out_of_the_examples(scene):
    totals = Totals(examples=4)
    for incident in (*map(loss, range(50)), scene.sales, scene.deadlock):
        totals.add(incident)
    assert len(totals.examples) == 4
    assert {scene.sales.id, scene.deadlock.id} < {each.id for each in totals.examples}
