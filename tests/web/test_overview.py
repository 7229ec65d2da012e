"""The pages claim no more than the checks know, and say it in plain words."""

import re
from dataclasses import replace

import pytest

from tests.support.daemon import in_process, invoke
from tests.support.scene import commit
from ti_watchdog.incident import Kind
from ti_watchdog.timestamps import utc_now

UI = "https://airflow.example.com"
AT_ONCE = {"grace": {"unowned_trigger": "0s"}}


def headline(watch):
    return re.search(r'"verdict (\w+)".*?<h1>(.*?)</h1>', watch.page(), re.DOTALL).groups()


def tiles(watch):
    found = re.findall(r'<a class="card".*?>(.*?)</a>', watch.page(), re.DOTALL)
    return [" ".join(re.sub("<.*?>", "", each).split()) for each in found]


def test_a_count_is_not_known_while_its_check_is_off_or_failing(stage):
    _, watch = stage("sqlite", deadlocks={"enabled": False})
    watch.poll("vanished", "audit")
    assert tiles(watch)[2:] == [
        "Not known orphaned triggers: the check is failing",
        "Not known incomplete runs: the check is failing",
        "Not known deadlocks: the check is switched off",
    ]
    assert headline(watch) == ("warn", "Nothing is lost now")

    watch.poll("triggers", "incomplete")
    assert tiles(watch)[:4] == [
        "0 suspected losses",
        "0 acknowledged losses",
        "0 orphaned triggers",
        "0 incomplete runs",
    ]
    assert headline(watch) == ("resolved", "Nothing is lost now")


@pytest.mark.parametrize("flavor", ["postgresql"])
def test_an_open_orphan_is_a_warning_and_one_of_anything_is_singular(stage, scene, flavor):
    airflow, watch = stage(flavor, triggers=AT_ONCE, deadlocks={"storm_interval": "0s"})
    airflow.start_run("chain").defer("wait")
    commit(watch.store, [replace(scene.deadlock, detected_at=utc_now())])
    watch.poll("vanished", "audit", "deadlocks", "incomplete", "triggers", "triggers")

    assert headline(watch) == ("warn", "1 orphaned trigger may be holding up work")
    assert tiles(watch)[2:] == [
        "1 orphaned trigger",
        "0 incomplete runs",
        "1 deadlock seen in 24 hours",
    ]


def test_a_loss_is_told_in_plain_words(incidents, scene):
    shown = " ".join(incidents("show", scene.sales.id).stdout.split())

    assert "Why it went The task had deferred, and the database deletes a task's row when" in shown
    assert "How we know The watchdog had seen the row, the DAG calls for it and it left" in shown
    assert "Run state Still running Run started by A person or a program" in shown
    assert "Rows before 6 (1 deferred, 5 finished or not started)" in shown


@pytest.mark.parametrize(
    ("release", "address"),
    [("2.11.2", "/dags/chain/grid?dag_run_id=night"), ("3.3.1", "/dags/chain/runs/night")],
)
def test_every_link_has_the_form_of_the_release_that_is_watched(stage, release, address):
    airflow, watch = stage("sqlite", release, triggers=AT_ONCE, airflow={"ui_url": UI})
    airflow.start_run("chain", "night").defer("wait")
    watch.poll("triggers", "triggers")
    state, html = ("--state-dir", watch.store.file.path.parent), ("--format", "html")
    settings = {"airflow.ui_url": UI}

    pages = [
        watch.page(f"/incidents/{watch.only(Kind.ORPHANED).id}"),
        in_process("incidents", "export", *state, *html, settings=settings).stdout,
        invoke("audit", airflow.database.reader_url, *html, settings=settings).stdout,
    ]

    assert [re.findall(r'href="([^"]*)">Run<', page) for page in pages] == [[UI + address]] * 3
