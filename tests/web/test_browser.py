"""The pages and the HTML report in a real browser."""

import re
import shutil

import pytest
from click.testing import CliRunner
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.support.processes import wait_for
from tests.support.scene import serving
from tests.web.browser import show, texts
from ti_watchdog.cli import main

pytestmark = pytest.mark.system

AIRFLOW = "https://airflow.example.com"
COLOURS = """
const style = getComputedStyle(document.body);
return [style.backgroundColor, style.color];
"""
OVERFLOW = "return document.documentElement.scrollWidth - innerWidth"
FETCHED = "return performance.getEntriesByType('resource').map(entry => entry.name)"
TEXT_OUTSIDE_ITS_BOX = """
return [...document.querySelectorAll('.node text')].filter(text =>
    text.getBoundingClientRect().right >
    text.parentNode.querySelector('rect').getBoundingClientRect().right
).map(text => text.textContent);
"""


@pytest.fixture(scope="module")
def site(scene, tmp_path_factory):
    directory = shutil.copytree(scene.directory, tmp_path_factory.mktemp("site") / "state")
    with serving(scene.url, directory, airflow={"ui_url": AIRFLOW}) as daemon:
        yield daemon.url


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


@pytest.mark.parametrize(("scheme", "width"), [("light", 1240), ("dark", 400)])
def test_every_page_fits_loads_nothing_and_follows_the_scheme(browser, site, scene, scheme, width):
    for path in ("/", *(f"/incidents/{incident.id}" for incident in scene.all.values())):
        show(browser, site + path, scheme, width)
        background, ink = map(brightness, browser.execute_script(COLOURS))
        assert (ink - background if scheme == "dark" else background - ink) > 150
        assert browser.execute_script(OVERFLOW) <= 0, path
        assert browser.execute_script(FETCHED) == []
        assert browser.execute_script(TEXT_OUTSIDE_ITS_BOX) == []
        assert browser.get_log("browser") == []
        assert texts(browser, "img") == []


def test_from_the_overview_to_a_copied_command(browser, site, scene):
    show(browser, site)
    assert texts(browser, "h1") == ["4 task instances are lost, in 4 runs"]
    browser.find_element(By.LINK_TEXT, "wait_for_rates").click()

    assert texts(browser, ".node.lost .label") == ["wait_for_rates"]
    assert texts(browser, ".node.past .label") == ["build_ledger", "publish_report"]
    assert texts(browser, ".timeline span")[-2:] == [
        "The row was last seen, deferred (try 1)",
        "The row was found missing",
    ]
    assert browser.find_element(By.LINK_TEXT, "Run").get_attribute("href") == (
        f"{AIRFLOW}/dags/daily_sales/runs/scheduled__2026-01-05T02%3A00%3A00%2B00%3A00"
    )

    permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"]
    browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": permissions})

    def copied(selector):
        button = browser.find_element(By.CSS_SELECTOR, selector)
        button.click()
        wait_for(lambda: button.text == "Copied", "the copy", pause=0.02)
        return browser.execute_script("return navigator.clipboard.readText()")

    assert copied(".steps button").startswith(f"ti-watchdog recover {scene.sales.id} ")
    browser.find_element(By.CSS_SELECTOR, ".by-hand summary").click()
    commands = [step["command"] for step in scene.sales.evidence["recovery"]["steps"]]
    assert copied(".by-hand button") == next(filter(None, commands))


def test_the_filters(browser, site):
    show(browser, site)
    Select(browser.find_element(By.NAME, "kind")).select_by_visible_text("Lost task instance")
    browser.find_element(By.NAME, "dag").send_keys("ware*\n")
    wait_for(lambda: "dag=ware" in browser.current_url, "the filtered page")
    assert sorted(texts(browser, "#incidents td a")) == [
        "warehouse / load.shard_400",
        "warehouse / snapshot",
    ]
    assert browser.find_element(By.NAME, "dag").get_attribute("value") == "ware*"


@pytest.mark.parametrize("name", ["large", "wide"])
def test_a_run_of_a_thousand_tasks_fits_one_screen(browser, site, scene, name):
    incident = scene.all[name]
    show(browser, f"{site}/incidents/{incident.id}")
    assert texts(browser, ".node.focus .label") == [incident.task_id]
    assert len(browser.find_elements(By.CSS_SELECTOR, ".squares i")) == 1000
    graph, frame, squares = (
        browser.find_element(By.CLASS_NAME, part).rect for part in ("graph", "picture", "squares")
    )
    assert graph["width"] <= frame["width"]
    assert squares["y"] + squares["height"] < 1080
    assert browser.execute_script("return document.body.scrollHeight") < 3 * 1080


def test_a_deadlock_shows_who_held_and_who_waited(browser, site, scene):
    show(browser, f"{site}/incidents/{scene.deadlock.id}")
    assert texts(browser, ".cycle .title") == [
        "The triggerer's trigger clean-up",
        "task_instance.PRIMARY",
        "The scheduler's time-out sweep",
        "task_instance.ti_trigger_id",
    ]
    assert texts(browser, ".cycle .lost .label") == ["scheduler: check_trigger_timeouts"]
    assert texts(browser, ".cycle .note") == ["waited for", "held by"] * 2


def test_the_report_stands_alone(browser, scene, tmp_path):
    report = tmp_path / "report.html"
    arguments = ["incidents", "export", "--state-dir", scene.directory, "-o", report]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    show(browser, report.as_uri())
    assert texts(browser, "h1") == [
        "4 lost task instances (4 open), 1 orphaned trigger (1 open), 1 deadlock"
        " and 1 incomplete run (1 open)"
    ]
    assert len(browser.find_elements(By.CSS_SELECTOR, "article svg")) == 5
    assert (browser.execute_script(FETCHED), browser.get_log("browser")) == ([], [])
    assert texts(browser, "img") == []
