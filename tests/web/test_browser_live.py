"""An open page stays current or says that it is stale, and its form agrees with its list."""

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.support.processes import wait_for
from tests.support.scene import commit, loss, resolved
from tests.web.browser import expect_texts, show, texts
from ti_watchdog.store.store import Store

pytestmark = pytest.mark.system

QUICKLY = {"interval": "200ms"}
SELECT_WORD = "getSelection().selectAllChildren(arguments[0])"
SELECTED = "return getSelection().toString()"
TYPING = "const box = document.activeElement; return [box.name, box.value, box.selectionStart]"
TOP_OF = "return Math.round(arguments[0].getBoundingClientRect().top)"
LISTED = "#incidents td a"


def field(browser, name):
    return browser.find_element(By.NAME, name)


def chosen(browser, name):
    return Select(field(browser, name)).first_selected_option.text


def press_filter(browser):
    browser.execute_script("window.isOld = true")
    browser.find_element(By.CSS_SELECTOR, "form button").click()
    is_new = "return !window.isOld && document.readyState == 'complete'"
    wait_for(lambda: browser.execute_script(is_new), "a request", 30, pause=0.05)


def test_open_pages_follow_an_outage_of_mysql(browser, airflow_on, start):
    airflow = airflow_on("mysql-8.0", options=[])
    run = airflow.start_run("chain")
    run.defer("wait")
    daemon = start(airflow, {"poll.interval": QUICKLY["interval"]})
    site = f"http://127.0.0.1:{daemon.port}"
    daemon.settle()
    show(browser, f"{site}/?status=open#incidents", height=400)
    expect_texts(browser, ".resolved h1", ["Nothing is lost now"])
    field(browser, "dag").send_keys("cha")
    overview = browser.current_window_handle

    run.cascade("wait")
    expect_texts(browser, "h1", ["1 task instance is lost, in 1 run"])
    (incident,) = daemon.stored()
    browser.switch_to.new_window("window")
    show(browser, f"{site}/incidents/{incident['id']}")
    browser.execute_script(SELECT_WORD, browser.find_element(By.CSS_SELECTOR, ".eyebrow code"))

    airflow.tables.close()
    airflow.database.server.stop()
    stale = "This page may be stale. The check for lost task instances is failing. See why"
    expect_texts(browser, "#blind", [stale])
    assert browser.execute_script(SELECTED) == incident["id"]
    of_incident = browser.current_window_handle
    browser.switch_to.window(overview)
    expect_texts(browser, ".tiles b", ["Not known", "0", *["Not known"] * 3])
    assert browser.execute_script(TOP_OF, browser.find_element(By.ID, "blind")) == 0

    airflow.database.server.start()
    run.delete()
    expect_texts(browser, ".resolved h1", ["Nothing is lost now"])
    airflow.tables.close()
    airflow.database.server.stop()
    expect_texts(browser, ".warn h1", ["Whether anything is lost is not known"])
    assert browser.execute_script(TYPING) == ["dag", "cha", 3]
    browser.switch_to.window(of_incident)
    expect_texts(browser, ".eyebrow .badge", ["resolved"])
    browser.close()
    browser.switch_to.window(overview)


def test_a_refresh_leaves_alone_what_a_person_is_reading(browser, serve):
    daemon = serve(poll=QUICKLY)
    store, rows = daemon.state.store(), [loss(number) for number in range(30)]
    commit(store, rows)
    show(browser, f"{daemon.url}/?status=open", height=500)
    link = browser.find_element(By.LINK_TEXT, "etl / t10")
    browser.execute_script(f"arguments[0].focus(); {SELECT_WORD}", link)
    place = browser.execute_script(TOP_OF, link)

    commit(store, [*map(loss, range(30, 35)), resolved(rows[29]), resolved(rows[11])])

    expect_texts(browser, "#incidents h2", ["Incidents 33"])
    numbers = [number for number in range(34, -1, -1) if number not in (29, 11)]
    assert texts(browser, LISTED) == [f"etl / t{number}" for number in numbers]
    assert browser.switch_to.active_element == link
    assert browser.execute_script(SELECTED) == "etl / t10"
    assert browser.execute_script("return scrollY") > 0
    assert abs(browser.execute_script(TOP_OF, link) - place) < 60  # One row near it has gone.


def test_a_page_says_that_the_watchdog_is_gone_until_it_is_back(browser, start, scene):
    daemon = start(scene.url, {"vanished.enabled": False})
    wait_for(lambda: daemon.get("/")[0] == 200, "the pages")
    commit(Store(daemon.state_dir), [loss(1)])
    show(browser, f"http://127.0.0.1:{daemon.port}/incidents/{loss(1).id}")
    assert texts(browser, "#stale") == []

    daemon.kill()
    (banner,) = wait_for(lambda: texts(browser, "#stale"), "the banner", pause=0.05)
    assert banner.startswith("This page is stale: it shows how things stood at 20")
    assert browser.title.startswith("Stale")

    daemon.start()
    expect_texts(browser, "#stale", [])
    assert not browser.title.startswith("Stale")


def test_an_error_of_the_watchdog_marks_the_page_and_keeps_the_form(browser, serve, tmp_path):
    (token := tmp_path / "token").write_text("sesame")
    daemon = serve(poll=QUICKLY, http={"token_file": token})
    show(browser, daemon.url.replace("//", "//anyone:sesame@"))
    field(browser, "dag").send_keys("etl")
    commit(daemon.state.store(), [loss(1)])
    expect_texts(browser, LISTED, ["etl / t1"])

    token.unlink()

    (banner,) = wait_for(lambda: texts(browser, "#stale"), "the banner", pause=0.05)
    assert "token_file cannot be read" in banner
    assert browser.execute_script(TYPING) == ["dag", "etl", 3]


def test_the_form_and_the_list_agree(browser, serve):
    daemon = serve()
    store = daemon.state.store()
    commit(store, [loss(1), resolved(loss(2)), loss(3, dag_id="billing")])
    store.acknowledge(loss(3).id, "ops")

    show(browser, f"{daemon.url}/?status=open,resolved")
    press_filter(browser)
    assert chosen(browser, "status") == "open or undone or resolved"
    assert texts(browser, LISTED) == ["etl / t2", "etl / t1"]

    commit(store, [loss(4)])
    press_filter(browser)
    assert texts(browser, LISTED) == ["etl / t4", "etl / t2", "etl / t1"]

    Select(field(browser, "status")).select_by_visible_text("any")
    field(browser, "dag").send_keys("billing ")
    assert texts(browser, ".unapplied") == ["Press Filter to apply this."]
    press_filter(browser)
    assert (texts(browser, LISTED), texts(browser, ".unapplied")) == (["billing / t3"], [])

    browser.back()
    expect_texts(browser, LISTED, ["etl / t4", "etl / t2", "etl / t1"])
    assert chosen(browser, "status") == "open or undone or resolved"
    assert field(browser, "dag").get_attribute("value") == ""


def test_a_slip_is_named_beside_the_kept_form(browser, serve):
    daemon = serve()
    commit(daemon.state.store(), [loss(1), resolved(loss(2))])
    show(browser, f"{daemon.url}/?stauts=open")
    browser.find_element(By.CSS_SELECTOR, ".problem a").click()
    expect_texts(browser, LISTED, ["etl / t1"])

    field(browser, "since").send_keys("24")
    press_filter(browser)
    assert texts(browser, ".problem") == ["Since 24 needs a unit: 24h, 24d or 24m."]
    assert (texts(browser, LISTED), chosen(browser, "status")) == ([], "open or undone")

    field(browser, "since").send_keys(" hours")
    press_filter(browser)
    assert texts(browser, LISTED + ", .problem") == ["etl / t1"]


def test_an_orphan_of_airflow_2_turns_the_page_to_a_warning(browser, airflow_on, serve):
    airflow = airflow_on("sqlite", "2.11.2")
    daemon = serve(
        airflow.database.reader_url,
        checks=["vanished"],
        poll=QUICKLY,
        triggers={"grace": {"unowned_trigger": "0s"}},
        airflow={"ui_url": "https://airflow.example.com"},
    )
    show(browser, daemon.url)
    expect_texts(browser, ".resolved h1", ["Nothing is lost now"])

    airflow.start_run("chain", "night").defer("wait")

    expect_texts(browser, ".warn h1", ["1 orphaned trigger may be holding up work"])
    assert texts(browser, ".tiles b") == ["0", "0", "1", "Not known", "Not known"]
    assert texts(browser, "#notices") == [""]
    address = browser.find_element(By.CSS_SELECTOR, LISTED).get_attribute("href")
    show(browser, address[:-12])
    assert browser.current_url == address
    assert browser.find_element(By.LINK_TEXT, "Run").get_attribute("href") == (
        "https://airflow.example.com/dags/chain/grid?dag_run_id=night"
    )
