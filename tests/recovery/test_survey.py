"""Which runs and losses `recover` makes plans for."""

import json
from datetime import timedelta

import pytest

from tests.support.airflow_db import with_task, without_task
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.recovery.damaged_run import read_case
from ti_watchdog.recovery.survey import Survey, Wanted
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.report.incidents import loss_id


def runs_of(plans):
    return [each["run_id"] for each in plans]


def id_of(run, *key):
    return loss_id(RunRef(run.id, run.dag_id, run.run_id), Key(*key))


def surveyed(site):
    watch, wanted = site.watch, Wanted(ids=(), since=None, dag_glob="*", run_id=None)
    return Survey(watch.database, CaseReader(watch.settings), watch.store, (), (), wanted).run()


def test_a_healthy_database_leaves_nothing_to_recover(site):
    run = site.airflow.start_run("chain")
    run.succeed()
    run.finish()

    assert site.plans(code=0) == []
    assert site.recover(code=0).stdout == "Nothing is left to recover.\n"
    assert site.apply() == {}


def test_the_json_has_the_fields_of_the_contract(site):
    run = site.damage("chain")

    (plan,) = site.plans()
    assert (
        plan.items()
        >= {
            "dag_id": "chain",
            "run_id": "run",
            "incident_ids": [id_of(run, "victim")],
            "reruns": ["victim"],
            "later_runs": [],
            "refused": None,
            "result": None,
        }.items()
    )
    assert [step["action"] for step in plan["steps"]] == ["clear"]


def test_runs_are_chosen_by_dag_run_age_or_id(site):
    one, _ = site.damage("chain", "one"), site.damage("mapped", "two")
    site.watch.poll("audit", "vanished")

    assert runs_of(site.plans("--dag", "m*")) == ["two"]
    assert runs_of(site.plans("--run", "one")) == ["one"]
    assert runs_of(site.plans(id_of(one, "victim")[:9], "--since", "1m")) == ["one"]
    assert runs_of(site.plans(f" {id_of(one, 'victim').upper()}")) == ["one"]
    recent = site.recover("--since", "1m", code=0)
    assert "Left out: 2 damaged runs. --since all" in recent.stderr


@pytest.mark.parametrize(("given", "error"), [("v-0000", "no incident"), ("v-", "more than one")])
def test_an_id_must_name_one_loss(site, given, error):
    site.damage("chain", "one")
    site.damage("chain", "two")

    assert error in site.recover(given, code=2).stderr


def test_an_id_from_an_audit_needs_no_state(site, tmp_path):
    run = site.damage("chain")
    site.state_dir = tmp_path

    assert runs_of(site.plans(id_of(run, "victim"))) == ["run"]
    assert "--state-dir" in site.recover("v-0000", code=2).stderr


def test_a_loss_that_only_memory_saw_needs_the_state_directory(site_on, tmp_path):
    site = site_on("3.1.7")
    run = site.airflow.start_run("mapped")
    run.succeed("make")
    run.expand("wait", 3)  # Nothing in the database gives the length.
    site.watch.poll()
    run.cascade("wait", 2)
    site.watch.poll()
    run.succeed()
    run.finish()
    site.watch.poll()

    (plan,) = site.plans()
    assert (plan["lost"], plan["reruns"]) == (["wait[2]"], ["publish", "wait[0]", "wait[2]"])
    assert not [text for text in plan["cautions"] if "too little" in text]
    site.state_dir = tmp_path
    assert site.plans(code=0) == []


def test_such_a_row_that_is_lost_once_more_does_not_pass_for_recovered(site_on):
    site = site_on("3.1.7")
    run = site.airflow.start_run("mapped", "run")
    run.succeed("make")
    run.expand("wait", 3)
    site.watch.poll()
    run.cascade("wait", 2)
    site.watch.poll()
    run.expand("wait", 3)
    site.watch.poll()
    (found,) = surveyed(site)
    assert (found.plan.lost, found.is_settled) == ((), False)

    run.cascade("wait", 2)

    case = read_case(site.watch.database, CaseReader(site.watch.settings), found.plan.run)
    assert found.damaged.look_at(case).lost == {Key("wait", 2)}


def test_a_release_that_logs_too_little_says_so(site_on):
    site = site_on("3.1.7")
    site.damage("chain")

    assert "logged too little to show whether victim had finished" in site.recover(code=1).stdout


def test_the_plan_comes_from_the_database_and_not_from_the_stored_incident(site):
    run = site.damage("stranded")
    site.watch.poll("audit", "vanished")
    run.mark("last", "skipped")
    run.finish("failed")

    assert "mark it failed" in json.dumps(site.watch.only().evidence["recovery"])
    assert [step["action"] for step in site.plans()[0]["steps"]] == ["clear"]


def test_an_acknowledged_loss_is_left_out_unless_it_is_named(site):
    stored, listed = site.damage("chain", "stored"), site.damage("chain", "listed")
    site.watch.poll("audit", "vanished")
    site.watch.store.acknowledge(id_of(stored, "victim"), "on-call")

    assert runs_of(site.plans()) == ["listed"]
    entry = f"{id_of(listed, 'victim')}:confirmed"
    result = site.recover(code=0, settings={"incidents.acknowledged": entry})
    assert "Left out: 2 acknowledged incidents." in result.stderr
    assert runs_of(site.plans(id_of(stored, "victim"))) == ["stored"]


def test_an_acknowledged_row_that_comes_back_with_another_needs_a_choice(site):
    run = site.airflow.start_run("chain")
    run.succeed("extract")
    run.cascade("wait")
    run.cascade("publish")
    run.finish()

    (plan,) = site.plans(settings={"incidents.acknowledged": f"{id_of(run, 'publish')}:confirmed"})
    assert (plan["lost"], plan["reruns"]) == (["wait"], ["publish", "wait"])
    assert [each["task_id"] for each in plan["needs_choice"]] == ["publish", "wait"]


def test_a_suspected_loss_is_left_out(site):
    run = site.airflow.start_run("chain")
    run.succeed("extract")
    site.airflow.publish("chain", with_task(without_task(run.version.document, "publish"), "added"))
    run.adopt_latest_version()
    run.delete_row("publish")
    run.succeed()
    run.finish()

    assert "Left out: 1 suspected incident." in site.recover(code=0).stderr
    assert site.plans(id_of(run, "publish"))[0]["lost"] == ["publish"]


def test_a_row_that_lost_only_its_record_is_not_run_again(site):
    run = site.airflow.start_run("chain", "run")
    run.succeed()
    run.finish()
    run.delete_row("wait")

    (plan,) = site.plans(code=0)
    assert (plan["record_only"], plan["lost"], plan["steps"]) == (["wait"], [], [])
    assert site.apply()["run"]["result"] == "nothing_to_do"
    assert site.api.requests == []


def test_children_that_were_not_run_again_get_a_plan_from_the_state_directory(site):
    run = site.damage("mapped")
    site.watch.poll("audit", "vanished")
    run.clear("victim", 0)
    run.expand("victim", 3)
    run.succeed("victim")
    run.finish()
    site.watch.poll()

    (plan,) = site.plans()
    assert (plan["lost"], plan["reruns"]) == ([], ["last"])
    assert plan["incident_ids"] == [site.watch.only().id]


def test_a_state_directory_that_is_misspelt_or_has_a_broken_note_is_an_error(site):
    (site.state_dir / "recover").mkdir()
    (site.state_dir / "recover" / "broken.json").write_text("{")
    assert "cannot read the note" in site.recover(code=2).stderr

    site.state_dir /= "misspelt"
    assert "there is no state directory" in site.recover(code=2).stderr


def test_nothing_is_sent_if_no_note_can_be_kept(site):
    site.damage("chain")
    (site.state_dir / "recover").touch()

    assert "cannot keep notes" in site.error()
    assert site.api.writes == []


def test_runs_that_its_assets_started_are_listed_and_not_touched(site):
    run = site.damage("mapped")
    with site.api.lock:
        site.airflow.behind = timedelta(minutes=5)
        run.emit("last", site.airflow.start_run("timed", "report"))
        site.airflow.behind = timedelta(0)

    assert "Not touched  started by its assets: timed (report)" in site.recover(code=1).stdout
    assert site.apply()["run"]["started_runs"] == [{"dag_id": "timed", "run_id": "report"}]
    assert [path for _, path, _ in site.api.requests if "timed" in path] == []
