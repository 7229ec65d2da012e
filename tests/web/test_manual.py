"""The daemon serves the runbooks, every link on them leads somewhere, and each incident has one."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from itertools import product
from urllib.parse import urldefrag, urljoin

import pytest

from tests.deadlocks.saved import STATUS
from tests.deploy.test_alerts import ALERTS
from tests.support.processes import request
from tests.support.programs import CHECKOUT
from tests.support.scene import loss, resolved, serving
from tests.web.browser import show, texts
from ti_watchdog.deadlocks.pasted import explain_text
from ti_watchdog.incident import Confidence, Kind, Status, Work
from ti_watchdog.render.kinds import runbook_of
from ti_watchdog.triggers.model import OrphanCause
from ti_watchdog.vanished.evidence import Cause, Outcome

PAGES = sorted(path.name for path in (CHECKOUT / "docs").glob("*.md"))
PROXY = "https://proxy.invalid/team/dog/"
(DEADLOCK,) = explain_text(STATUS)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.ids, self.links, self.sources = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        found = {
            "id": self.ids,
            "src": self.sources,
            **({"href": self.links} if tag == "a" else {}),
        }
        for name, value in attributes:
            assert name != "style", "the content policy forbids it"
            found.get(name, []).append(value)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    settings = {"http": {"token": "open-sesame"}, "airflow": {"name": "CANARY"}}
    with serving("sqlite:///unused.db", tmp_path_factory.mktemp("state"), **settings) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def pages(daemon):
    """By their addresses behind a proxy, as they are served without the token."""
    answers = {name: request(f"{daemon.url}/docs/{name}") for name in PAGES}
    assert {status for status, _ in answers.values()} == {200}
    assert [name for name, (_, text) in answers.items() if "CANARY" in text] == []
    return {f"{PROXY}docs/{name}": Page(text) for name, (_, text) in answers.items()}


def leads_somewhere(pages, address):
    page, anchor = urldefrag(address)
    return page in pages and (not anchor or pages[page].ids.count(anchor) == 1)


def test_no_link_is_dead_or_leaves_a_proxys_prefix(pages):
    links = {
        urljoin(address, link)
        for address, page in pages.items()
        for link in page.links
        if not link.startswith("https://")
    }

    assert f"{PROXY}docs/guard.md#install" in links
    assert [link for link in links - {PROXY} if not leads_somewhere(pages, link)] == []
    assert {source[:15] for page in pages.values() for source in page.sources} == {
        "data:image/png;"
    }


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_no_link_into_the_manual_is_dead(pages, name):
    links = re.findall(r"\]\((docs/[\w-]+\.md.*?)\)", (CHECKOUT / name).read_text())

    assert links
    assert [link for link in links if not leads_somewhere(pages, PROXY + link)] == []


def test_every_alerts_anchor_is_on_the_page(pages):
    anchors = {alert["annotations"]["runbook_url"].partition("#")[2] for alert in ALERTS}

    assert len(anchors) == len(ALERTS)
    assert anchors <= set(pages[f"{PROXY}docs/runbooks.md"].ids)


@pytest.mark.parametrize("name", ["none.md", "images", "..%2Fpyproject.toml", "..%2FREADME.md"])
def test_nothing_but_the_manual_is_open(daemon, name):
    assert request(f"{daemon.url}/docs/{name}")[0] == 404
    assert request(f"{daemon.url}/")[0] == 401


def test_the_runbooks_have_a_short_address(daemon):
    assert '<h1 id="runbooks">' in request(f"{daemon.url}/runbooks")[1]


def orphan(cause, **fields):
    return replace(loss(1), kind=Kind.ORPHANED, cause=cause, outcome=None, evidence={}, **fields)


def back(work):
    return resolved(loss(1, outcome="recreated", evidence={"work": work}))


def test_every_incident_has_a_section(pages):
    incidents = [DEADLOCK]
    for status, confidence in product(Status, Confidence):
        stage = {"status": status, "confidence": confidence}
        incidents += [orphan(cause, **stage) for cause in OrphanCause]
        incidents.append(loss(1, kind=Kind.INCOMPLETE, **stage))
        incidents += [
            loss(1, cause=cause, outcome=outcome, evidence={"work": work}, **stage)
            for cause, outcome, work in product(Cause, Outcome, (None, *Work))
        ]

    addresses = {PROXY + runbook_of(each) for each in incidents}
    assert {each.kind for each in incidents} == set(Kind)
    assert [each for each in addresses if not leads_somewhere(pages, each)] == []


@pytest.mark.parametrize(
    ("incident", "section"),
    [
        (loss(1), "airflowtaskinstancevanished"),
        (loss(1, outcome="failed"), "airflowtaskinstancevanished"),
        (loss(1, outcome="silent_success"), "airflowrunsucceededwithlostwork"),
        (loss(1, outcome="stranded", status=Status.ACKNOWLEDGED), "airflowruncanneverend"),
        (loss(1, outcome="record_only"), "airflowtaskrecordlost"),
        (loss(1, outcome="stranded", confidence=Confidence.SUSPECTED), "a-suspected-loss"),
        (resolved(loss(1, outcome="silent_success")), "an-incident-that-is-over"),
        (back("running"), "work-that-is-under-way"),
        (back("done"), "an-incident-that-is-over"),
        (back("failed"), "airflowlostworknotredone"),
        (back("stalled"), "airflowlostworknotredone"),
        (back("children_not_rerun"), "airflowlostworknotredone"),
        (orphan("unowned_trigger"), "airflowdeferredtasksstranded"),
        (orphan("unowned_trigger", confidence=Confidence.SUSPECTED), "a-suspected-orphan"),
        (orphan("stalled_triggerer", confidence=Confidence.SUSPECTED), "airflowtriggererstalled"),
        (orphan("unreferenced_trigger"), "a-leftover-trigger"),
        (resolved(orphan("unowned_trigger")), "an-incident-that-is-over"),
        (DEADLOCK, "a-deadlock"),
    ],
)
def test_an_incident_has_the_section_that_fits_it_now(incident, section):
    assert runbook_of(incident) == f"docs/runbooks.md#{section}"


@pytest.mark.parametrize("cause", OrphanCause)
def test_an_orphans_section_names_its_cause(cause):
    anchor = runbook_of(orphan(cause)).partition("#")[2]
    sections = (CHECKOUT / "docs" / "runbooks.md").read_text().split("\n## ")

    (section,) = (s for s in sections if s.lower().replace(" ", "-").startswith(f"{anchor}\n"))
    assert cause in section


@pytest.mark.system
def test_a_link_opens_its_runbook_on_a_phone(daemon, browser):
    show(browser, f"{daemon.url}/runbooks#airflowdeferredtasksstranded", width=360, height=700)

    top = "return document.querySelector(':target').getBoundingClientRect().top"
    assert texts(browser, ":target") == ["AirflowDeferredTasksStranded"]
    assert -1 < browser.execute_script(top) < 100
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    assert browser.get_log("browser") == []
