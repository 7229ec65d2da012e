"""What the pages tell an engineer on call is true, and their commands do what they say."""

import html
import json
import re
import shlex
from datetime import timedelta
from urllib.parse import urljoin, urlsplit

import pytest
import time_machine

from tests.support.airflow_db import with_task, without_task
from tests.support.daemon import in_process, invoke
from tests.support.scene import HOSTILE_RUN
from tests.web.test_overview import UI, headline
from ti_watchdog.timestamps import utc_now
from ti_watchdog.words import moment

EVERY_CHECK = ("vanished", "audit", "vanished", "triggers", "incomplete")


@pytest.fixture
def site(stage):
    return stage("sqlite", deadlocks={"enabled": False}, vanished={"audit_window": "30d"})


def lose(airflow, run_id, dag_id="chain", days_ago=0, ending="success"):
    airflow.behind = timedelta(days=days_ago)
    run = airflow.start_run(dag_id, run_id)
    run.succeed("extract")
    run.cascade("wait")
    run.set("publish", "running")
    run.set("publish", ending)
    run.finish(ending)
    return run


def words_of(markup):
    main = re.search("<main>(.*)</main>", markup, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<.*?>", " ", main)).split())


def recover_commands(markup):
    return [html.unescape(each) for each in re.findall("<pre>(ti-watchdog recover.*?)<", markup)]


def runs_planned_by(command, airflow):
    url = airflow.database.reader_url
    result = in_process(*shlex.split(command)[1:], "--db-url", url, "--format", "json")
    assert result.exit_code == 1, result.output
    return sorted(plan["run_id"] for plan in json.loads(result.stdout))


def test_a_failed_run_whose_row_is_missing_is_told_from_failed_work(site):
    airflow, watch = site
    lose(airflow, "missing", ending="failed")
    back = lose(airflow, "back")
    watch.poll(*EVERY_CHECK)
    back.add_rows([("wait", -1)])
    back.set("wait", "failed")
    watch.poll()

    assert re.findall(r'"rowgroup">(.*)', watch.page("/runs")) == [
        "chain: Still lost, and the run failed",
        "chain: The row came back; its work, or work that depends on it, failed",
    ]


@pytest.mark.parametrize("query", ["", "?dag=ch*", "?dag=[^x]hain", "?dag=[!x]hain"])
def test_the_command_on_the_run_list_covers_runs_of_any_age(site, query):
    airflow, watch = site
    lose(airflow, "old", days_ago=8)
    lose(airflow, "new")
    watch.poll(*EVERY_CHECK)

    (command,) = recover_commands(watch.page(f"/runs{query}"))
    assert runs_planned_by(command, airflow) == ["new", "old"]
    assert runs_planned_by(f"{command} --since 7d", airflow) == ["new"]


def test_a_period_that_leaves_a_damaged_run_out_does_not_say_that_nothing_is_left(site):
    airflow, watch = site
    lose(airflow, "old", days_ago=8)
    watch.poll(*EVERY_CHECK)
    state = "--state-dir", watch.store.file.path.parent

    result = invoke("recover", airflow.database.reader_url, *state, "--since", "2d")
    assert result.stdout == "No run of this period is left to recover, but 1 earlier run is.\n"


@pytest.mark.parametrize(("run_id", "days_ago"), [("night", 0), ("night", 8), (HOSTILE_RUN, 20)])
def test_an_incident_offers_the_plan_first_and_of_its_own_run_alone(site, run_id, days_ago):
    airflow, watch = site
    lose(airflow, run_id, days_ago=days_ago)
    lose(airflow, "another")
    watch.poll(*EVERY_CHECK)
    (incident,) = (each for each in watch.incidents() if each.run_id == run_id)
    in_lines = re.compile(r"^ *(ti-watchdog recover .*)", re.MULTILINE).findall

    for plan, apply in (
        recover_commands(watch.page(f"/incidents/{incident.id}")),
        recover_commands(watch.cli("export", incident.id, "--format", "html")),
        in_lines(watch.cli("export", incident.id, "--format", "markdown")),
        in_lines(watch.cli("show", incident.id)),
    ):
        assert runs_planned_by(plan, airflow) == [run_id]
        assert apply == f"{plan} --apply --airflow-url URL --airflow-user NAME"
    assert "recover --apply" not in json.dumps(incident.to_json())


def test_cautions_come_first_and_only_commands_are_numbered(site):
    airflow, watch = site
    lose(airflow, "night")
    watch.poll(*EVERY_CHECK)
    page, text = watch.page(f"/incidents/{watch.only().id}"), watch.cli("show", watch.only().id)

    steps = re.findall(r'<ol class="steps".*?</ol>', page, re.DOTALL)
    assert len(steps) == len(re.findall(r"^  \d+\. .*\n    \S", text, re.MULTILINE)) > 2
    assert len(steps) == len(re.findall(r"^  \d+\. ", text, re.MULTILINE))
    assert all("<pre>" in step for step in steps)
    for shown in (page, text):
        assert shown.index("install the guard first") < shown.index("Read the plan")


def test_a_suspicion_is_not_recovered_unwarned_nor_once_its_row_is_back(site):
    airflow, watch = site
    run = airflow.start_run("chain")
    run.succeed("extract")
    airflow.publish("chain", with_task(without_task(run.version.document, "publish"), "added"))
    run.adopt_latest_version()
    run.delete_row("publish")
    run.succeed()
    run.finish()
    watch.poll(*EVERY_CHECK)
    assert "This loss is only suspected" in watch.page(f"/incidents/{watch.only().id}")

    run.add_rows([("publish", -1)])
    run.set("publish", "failed")
    watch.poll()
    state = "--state-dir", watch.store.file.path.parent
    assert (watch.only().evidence["work"], watch.only().damage) == ("failed", None)
    assert invoke("recover", airflow.database.reader_url, *state).exit_code == 0
    assert invoke("recover", airflow.database.reader_url, *state, watch.only().id).exit_code == 1


def test_work_that_failed_is_undone_everywhere_until_it_is_acknowledged(site):
    airflow, watch = site
    run = lose(airflow, "night")
    watch.poll(*EVERY_CHECK)
    run.add_rows([("wait", -1)])
    run.set("wait", "failed")
    watch.poll()
    incident_id = watch.only().id

    def statuses():
        pages = watch.page(), watch.page(f"/incidents/{incident_id}")
        pages += (watch.cli("export", "--format", "html"),)
        badges = {each for page in pages for each in re.findall(r'"badge (\w+)', page)}
        texts = watch.cli("show", incident_id), watch.cli("export", "--format", "markdown")
        told = {re.search(r"\((\w+), confirmed\)", text)[1] for text in texts}
        listed = [
            status
            for status in ("open", "undone", "acknowledged", "resolved")
            if incident_id in watch.page(f"/?status={status}").partition('id="incidents"')[2]
        ]
        return (badges | told) - {"ok", "disabled"}, listed

    assert statuses() == ({"undone"}, ["open", "undone"])
    slip = watch.page("/?status=resolved&work=failed")
    assert "an incident is undone or acknowledged, and not resolved" in slip
    run.clear("wait")
    run.set("wait", "running")
    watch.poll()
    watch.restart()
    run.defer("wait")
    watch.poll(*EVERY_CHECK)
    assert statuses() == ({"undone"}, ["open", "undone"])
    assert headline(watch) == ("warn", "Some lost work is still not done")
    watch.cli("ack", incident_id)
    assert statuses() == ({"acknowledged"}, ["acknowledged"])
    run.succeed("wait")
    run.clear("publish")
    run.succeed()
    run.finish()
    watch.poll()
    assert statuses() == ({"resolved"}, ["resolved"])


def test_acknowledging_all_lets_work_that_is_under_way_warn_later(site):
    airflow, watch = site
    run = airflow.start_run("chain")
    run.cascade("wait")
    watch.poll(*EVERY_CHECK)
    run.add_rows([("wait", -1)])
    watch.poll()
    assert headline(watch) == ("resolved", "Nothing is lost now")
    assert "1 row came back, and the work is under way" in watch.page()
    assert watch.only().id in watch.cli("list", "--status", "resolved")

    assert watch.cli("ack", "--all") == "No open incident matches.\n"
    run.set("wait", "failed")
    watch.poll()
    assert watch.gauge("unsettled_task_instances") == {("chain", "failed"): 1}


def edit_after_runs(airflow, run_ids):
    airflow.behind = timedelta(hours=2)
    for run_id in run_ids:
        run = airflow.start_run("chain", run_id)
        run.succeed()
        run.finish()
    airflow.behind = timedelta(0)
    airflow.publish("chain", with_task(airflow.sample("chain"), "added"))


def test_runs_that_could_not_be_judged_are_counted_and_lead_to_their_list(stage):
    airflow, watch = stage("sqlite", "2.11.2", deadlocks={"enabled": False}, airflow={"ui_url": UI})
    edit_after_runs(airflow, ["first", "<b>second</b>"])
    watch.poll(*EVERY_CHECK)

    assert headline(watch) == ("warn", "No loss of work is known, but 2 runs could not be judged")
    assert watch.readings["unjudged_runs"] == {(): 2}
    assert "but 2 runs could not be judged</h1>" in watch.page("/runs")
    assert "2 runs could not be judged" in watch.cli("export", "--format", "markdown")
    for path in ("/", "/runs", "/runs/"):
        link = re.search(r'id="unjudged"><a href="(.*?)"', watch.page(path))[1]
        listed = watch.page(urljoin(path, link))
        assert re.search("2 runs, because .* only the current structure", words_of(listed))
        assert "chain <b>second</b> DAG Run chain first DAG Run" in words_of(listed)
        assert f"{UI}/dags/chain/grid?dag_run_id=first" in listed

    airflow.sql("DELETE FROM dag_run")
    airflow.start_run("chain")
    watch.restart()
    watch.poll(*EVERY_CHECK, "audit", "vanished")
    assert headline(watch) == ("resolved", "Nothing is lost now")


def test_a_long_list_of_such_runs_is_cut_and_says_so(stage, monkeypatch):
    monkeypatch.setattr("ti_watchdog.vanished.audit.MOST_UNJUDGED_NAMED", 1)
    airflow, watch = stage("sqlite", "2.11.2")
    edit_after_runs(airflow, ["first", "second", "third"])
    watch.poll(*EVERY_CHECK)

    shown = words_of(watch.page("/unjudged"))
    assert shown.startswith("← Overview 3 runs could not be judged")
    assert "ti-watchdog audit --all-unjudged" in shown
    assert ("third" in shown, "second" in shown) == (True, False)


@pytest.mark.parametrize("form", ["html", "markdown"])
def test_a_report_says_when_the_database_was_last_seen(site, form):
    airflow, watch = site
    lose(airflow, "night")
    yesterday = utc_now() - timedelta(days=1)
    with time_machine.travel(yesterday, tick=False):
        watch.poll(*EVERY_CHECK)
    command = "incidents", "export", "--state-dir", watch.store.file.path.parent, "--format", form

    stopped = in_process(*command)
    since = f"since {moment(yesterday)} UTC"
    assert re.search(f"Database last seen.{{0,12}}{moment(yesterday)} UTC", stopped.stdout)
    assert f"has not seen the database {since}" in stopped.stdout
    assert f"has not seen the database {since}" in stopped.stderr

    watch.poll("triggers", "incomplete")
    assert f"has not looked for lost task instances {since}" in in_process(*command).stdout
    watch.poll()
    current = in_process(*command)
    assert (moment(yesterday) in current.stdout.partition("night")[0], current.stderr) == (True, "")
    assert "The watchdog has not" not in current.stdout


def test_a_failing_check_has_not_seen_the_database(site):
    airflow, watch = site
    airflow.start_run("chain")
    watch.poll()
    seen_at = watch.store.last_poll("vanished")
    airflow.sql("ALTER TABLE dag_run RENAME TO elsewhere")
    try:
        assert watch.runners["vanished"].run()
    finally:
        airflow.sql("ALTER TABLE elsewhere RENAME TO dag_run")

    assert watch.store.last_poll("vanished") == seen_at


@pytest.mark.parametrize("form", ["html", "markdown"])
def test_an_anonymized_report_says_so(incidents, form):
    assert "is anonymized" in incidents("export", "--format", form, "--anonymize").stdout
    assert "is anonymized" not in incidents("export", "--format", form).stdout


def test_an_address_may_end_in_a_slash_and_its_links_still_lead_somewhere(site):
    airflow, watch = site
    lose(airflow, "night")
    watch.poll(*EVERY_CHECK)
    incident_id = watch.only().id

    for path in ("/runs", "/unjudged", f"/incidents/{incident_id}"):
        targets = [
            [urljoin(each, link) for link in re.findall('(?:href|action)="([^"#]+)', page)]
            for each, page in ((path, watch.page(path)), (f"{path}/", watch.page(f"{path}/")))
        ]
        assert targets[0] == targets[1]
        for link in targets[1]:
            if not urlsplit(link).scheme:
                watch.page(html.unescape(link))
    assert watch.page("/api/v1/incidents/") == watch.page("/api/v1/incidents")


def test_no_sentence_shows_a_raw_backtick_and_a_name_keeps_its_own(incidents, scene):
    report = incidents("export", "--format", "html").stdout.partition("<main>")[2]
    sentences = re.sub("<(pre|script)\\b.*?</\\1>", "", report, flags=re.DOTALL)
    markdown = incidents("export", "--format", "markdown").stdout

    assert "<code>ti-watchdog recover</code>" in sentences
    assert "| `a` " in sentences
    assert "`" not in sentences.replace("`a`", "")
    assert "not with `ti-watchdog recover`," in markdown
    assert "\\`ti-watchdog" not in markdown
