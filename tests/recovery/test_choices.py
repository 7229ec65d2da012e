"""`recover --apply` asks before it repeats work, holds the DAG safely, and says what it means."""

import json
import signal
import subprocess
from datetime import timedelta

import pytest

from tests.recovery.stand_in import USER, at_write, is_step, results
from tests.support.airflow_db import shaped
from tests.support.daemon import COMMAND, environment, in_process
from tests.support.marks import at_full_size
from tests.support.processes import wait_for
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.recovery.notes import Notes

HOLD = [("leaf", "pause"), ("run", ["first"]), ("run", "first[-1] success"), ("leaf", "unpause")]


def test_with_yes_and_no_choice_the_run_is_refused_unchanged_and_both_flags_are_given(site):
    site.damage("leaf")
    site.consent = ["--unguarded"]

    run = site.apply(code=1)["run"]

    assert (run["result"], site.api.writes, site.api.notes) == ("refused", [], {})
    assert "--rerun leaf/victim" in run["refused"]
    assert "--done leaf/victim" in run["refused"]


@pytest.mark.parametrize(
    "release", ["2.11.2", at_full_size("3.1.7"), "3.3.1", at_full_size("3.4.1")]
)
@pytest.mark.parametrize(("flag", "ran"), [("--rerun", ["victim"]), ("--done", [])])
def test_no_other_task_runs_and_the_lost_one_only_if_chosen(site_on, release, flag, ran):
    site = site_on(release)
    run = site.damage("leaf")
    site.consent = ["--unguarded", flag, "victim"]

    assert results(site.apply()) == {"run": "recovered"}
    assert [task for _, task, _ in site.api.work] == ran
    assert {row.state for row in run.rows.values()} == {"success"}
    assert (len(run.rows), site.api.is_paused("leaf")) == (2, False)


def test_a_terminal_asks_once_for_each_task_of_a_dag(site):
    for dag_id, run_id in (("chain", "a"), ("chain", "b"), ("leaf", "c"), ("only", "d")):
        site.damage(dag_id, run_id)
    site.consent = ["--unguarded"]

    result = site.recover(*site.to_apply(), answer="y\nRerun\ndone\nleave\ny\n", code=1)

    assert result.stderr.count("needs a choice in") == 3
    assert "chain/victim needs a choice in 2 runs" in result.stderr
    assert "Carry out the plans for 3 runs?" in result.stderr
    assert [run_id for run_id, task, _ in site.api.work if task == "victim"] == ["a", "b"]
    assert result.stdout.endswith("4 runs: 3 recovered, 1 refused.\n")


@pytest.mark.parametrize("given", ["", "a/b/c", "leaf/", "first,victim"])
def test_a_flag_that_names_no_one_task_is_an_error(site, given):
    assert "expected one TASK or DAG/TASK" in site.recover("--rerun", given, code=2).stderr


def test_a_flag_that_matches_nothing_is_pointed_out(site):
    site.damage("mapped")

    said = site.recover("--rerun", "victim[1]", "--done", "lats", code=1).stderr
    assert "matches no task of these runs. Name the task without its index." in said
    assert "--done lats matches no task" in said


def test_a_dag_that_was_paused_stays_paused(site):
    site.damage("leaf")
    site.airflow.sql("UPDATE dag SET is_paused = TRUE")

    assert results(site.apply("--wait", "0s", code=1)) == {"run": "running"}
    assert (site.api.writes, site.api.is_paused("leaf")) == (HOLD[1:3], True)


def interrupted(site, at, how=signal.SIGKILL, answer=(502, {})):
    """What the command printed. With no `answer`, the step is taken all the same."""

    def kill():
        process.send_signal(how)
        if how == signal.SIGKILL:
            process.wait()
        return answer

    at_write(site, at, kill)
    command = COMMAND + site.arguments(*site.to_apply("--yes"))
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
    # The request outlives the command, and shares the test's connection to the database.
    wait_for(lambda: answer or len(site.api.writes) >= at, "the last step to be taken")
    with site.api.lock:
        site.api.intercept = lambda *_: None
    return output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "at"),
    [
        # These leave Airflow in each of its five states, and the others in one of those again.
        *(("before", 1), ("before", 2), ("after", 2), ("before", 4), ("after", 4)),
        *(at_full_size("after", 1), at_full_size("before", 3), at_full_size("after", 3)),
    ],
)
def test_killed_at_any_step_the_next_command_unpauses_and_repeats_nothing(site, when, at):
    site.damage("leaf")
    interrupted(site, at, answer=(502, {}) if when == "before" else None)
    if site.api.is_paused("leaf"):
        site.consent = []  # The first command's choice holds, and so does its --unguarded.

    assert results(site.apply()) == {"run": "recovered"}
    assert (site.api.work, site.api.is_paused("leaf")) == ([("run", "victim", -1)], False)
    assert site.api.notes["run"].count("ti-watchdog recover,") == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_command_that_is_told_to_stop_unpauses_the_dag_first(site, how):
    site.damage("leaf")

    interrupted(site, 2, how, answer=None)

    assert site.api.writes == HOLD


@pytest.mark.slow
def test_a_dag_is_unpaused_even_if_its_run_was_deleted_after_the_kill(site):
    run = site.damage("leaf")
    interrupted(site, 2)
    run.delete()

    assert "has paused leaf" in site.recover("--dag", "other", code=0).stderr
    assert results(site.apply()) == {"run": "nothing_to_do"}
    assert (site.api.is_paused("leaf"), site.apply()) == (False, {})


@pytest.mark.slow
def test_a_pause_that_a_person_made_after_a_kill_is_not_taken_for_ours(site):
    site.damage("leaf")
    site.api.is_scheduling = False
    interrupted(site, 4, answer=None)
    site.airflow.sql("UPDATE dag SET is_paused = TRUE")
    site.airflow.sql("UPDATE dag_run SET start_date = :now", now=site.airflow.now())

    site.apply("--wait", "0s", code=1)

    assert site.api.is_paused("leaf")


@pytest.mark.parametrize(
    ("dag_id", "at", "stays_paused"), [("leaf", 2, False), ("leaf", 3, True), ("stranded", 3, True)]
)
def test_after_a_refusal_the_dag_stays_paused_only_if_that_prevents_harm(
    site, dag_id, at, stays_paused
):
    site.damage(dag_id)

    def refuse_from_that_step(*request):
        is_due = len(site.api.writes) == at - 1 and "is_paused" not in request[1]
        return is_due and is_step(*request) and (400, {})

    site.api.intercept = refuse_from_that_step

    detail = site.apply(code=2)["run"]["detail"]

    assert site.api.is_paused(dag_id) == ("STILL PAUSED" in detail) == stays_paused
    assert site.api.work == []


def test_the_run_gets_a_note_and_keeps_the_one_that_it_had(site):
    for run_id, note in (("short", "Ask SECRET-finance"), ("full", "x" * 990), ("long", "x" * 900)):
        site.damage("leaf", run_id)
        site.api.notes[run_id] = note

    assert set(results(site.apply()).values()) == {"recovered"}

    notes = site.api.notes
    assert notes["short"].startswith("Ask SECRET-finance\n\nti-watchdog recover, 20")
    for words in ("had lost the task instance of victim", "must not run: first"):
        assert words in notes["short"]
    assert notes["full"] == "x" * 990
    assert (notes["long"][:913], len(notes["long"])) == ("x" * 900 + "\n\nti-watchdog", 1000)


def test_another_failed_task_is_named_and_the_command_stops_advising_itself(site):
    airflow = site.airflow
    airflow.publish("dag", shaped(airflow, "victim join", "broken join"))
    airflow.behind = timedelta(minutes=5)
    run = airflow.start_run("dag", "run")
    run.set("broken", "failed")
    run.set("join", "upstream_failed")
    run.cascade("victim")
    run.finish("failed")
    site.api.knows(run)
    site.watch.poll("audit", "vanished")

    ended = site.apply(code=1)["run"]

    assert ended["result"] == "failed"
    assert ended["detail"].startswith("The lost work is done, but broken has failed")
    site.watch.poll()
    assert (site.plans(code=0), site.watch.only().evidence["work"]) == ([], "done")


@pytest.mark.parametrize(
    ("flavor", "release", "is_refused"),
    [("mysql-8.0", "3.3.1", True), ("mysql-8.0", "3.1.7", False), ("postgresql", "3.3.1", False)],
)
def test_an_airflow_that_is_known_to_be_exposed_is_refused(site_on, flavor, release, is_refused):
    site = site_on(release, flavor=flavor)
    site.damage("chain")
    site.consent = ["--rerun", "*"]
    assert ("--unguarded" in site.recover(code=1).stderr) == is_refused

    run = site.apply(code=int(is_refused))["run"]

    assert ("Airflow is exposed" in (run["refused"] or "")) == is_refused
    assert bool(site.api.writes) != is_refused


@pytest.mark.parametrize(
    "permission", ["can_edit on DAGs", "can_edit on Task Instances", "can_read on DAG Runs"]
)
def test_a_missing_permission_is_named_before_anything_changes_and_by_doctor(site, permission):
    site.damage("leaf")
    url = site.airflow.database.reader_url

    def doctor():
        account = ["--airflow-url", site.api.url, *site.sign_in]
        findings = in_process("doctor", "--db-url", url, "--format", "json", *account).stdout
        return json.loads(findings)[-1]

    assert (doctor()["name"], doctor()["level"]) == ("api_account", "ok")
    site.api.lacks = {permission}

    assert f"the API account lacks {permission}." in site.apply(code=2)["run"]["refused"]
    assert f"lacks {permission}." in doctor()["detail"]
    assert (site.api.writes, site.api.notes) == ([], {})


def test_doctor_needs_an_address_for_an_account_and_ignores_an_address_alone(site):
    doctor = ("doctor", "--db-url", site.airflow.database.reader_url)
    assert "needs --airflow-url" in in_process(*doctor, "--airflow-user", USER).stderr

    result = in_process(*doctor, "--airflow-url", site.api.url)
    assert ("api_account" in result.stdout, site.api.requests) == (False, [])


@pytest.mark.slow
def test_the_wait_also_ends_while_another_command_has_the_dag(site):
    run = site.damage("chain")
    notes = Notes(site.state_dir)
    assert notes.claim(RunRef(run.id, run.dag_id, run.run_id))

    options = site.to_apply("--yes", "--wait", "100ms", "--format", "json")
    done = subprocess.run(
        COMMAND + site.arguments(*options), env=environment(), capture_output=True, timeout=60
    )
    notes.close()

    [ended] = json.loads(done.stdout)
    assert (ended["result"], "Another `recover`" in ended["detail"]) == ("running", True)
    assert site.api.writes == []


def test_the_runs_of_one_dag_are_mended_one_after_the_other_and_oldest_first(site):
    for run_id in ("b_older", "a_newer"):
        site.damage("chain", run_id)

    site.apply()

    assert [run_id for run_id, *_ in site.api.work] == ["b_older"] * 2 + ["a_newer"] * 2


@pytest.mark.parametrize("release", ["2.11.2", "3.3.1", "3.4.1"])
@pytest.mark.parametrize("flavor", ["sqlite", "mysql-8.0", "postgresql"])
def test_the_plan_names_later_runs_waiting_dags_assets_and_callbacks(site_on, release, flavor):
    site = site_on(release, flavor=flavor)
    airflow, word = site.airflow, "dataset" if release < "3" else "asset"
    document = shaped(airflow, "victim last", mapped=["victim"], last={"on_success_callback": "f"})
    document["dag"]["has_on_success_callback"] = True
    airflow.publish("mapped", document)
    earlier = airflow.start_run("mapped", "earlier", logical_date=airflow.now().replace(year=2020))
    site.damage("mapped").emit("last")
    later, waiting = (airflow.start_run("mapped", name) for name in ("later", "not_yet"))
    for run in (earlier, later):
        run.expand("victim", 3)
        run.succeed()
        run.finish()
    waiting.expand("victim", 3)
    senses = {"sense": {"external_dag_id": "mapped"}, "other": {"external_dag_id": "elsewhere"}}
    airflow.publish("report", shaped(airflow, "sense", "other", **senses))
    report = airflow.start_run("report", "daily")
    for task in senses:
        report.set(task, "up_for_reschedule", operator="ExternalTaskSensor")
    uri = "s3://user:SECRET@lake/orders?token=SECRET"
    airflow.sql(f"UPDATE {word} SET {'uri' if release < '3' else 'name'} = :uri", uri=uri)
    reference = {f"{word}_id": airflow.sql(f"SELECT id FROM {word}")[0][0], "dag_id": "report"}
    airflow.together(lambda: airflow.tables.insert(f"dag_schedule_{word}_reference", **reference))

    [plan] = site.plans()

    assert plan["later_runs"] == ["later"]
    assert plan["cautions"][:5] == [
        "Later runs have run these tasks since: later. This run's older data may overwrite theirs.",
        "Asset events fire again: s3://lake/orders, on which report is scheduled.",
        "The callbacks of last fire again.",
        "The DAG's own callback fires again when the run ends.",
        "Waiting for this DAG, and perhaps for this run: report.sense (run daily).",
    ]
