"""`ti-watchdog incidents`"""

import json

import pytest
from click.testing import CliRunner

from tests.support.processes import wait_for
from tests.support.scene import serving
from ti_watchdog.cli import main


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


def test_ack_reaches_a_running_daemons_log(incidents, scene, scene_copy):
    with serving(scene.url, scene_copy) as daemon:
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
