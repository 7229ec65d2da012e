"""Asset watchers: ordinary changes raise nothing, and the advice brings a missing trigger back."""

import contextlib
import json

import pytest

from tests.e2e.sites import SITES
from tests.e2e.watcher import Watcher
from tests.support.daemon import cli
from ti_watchdog.triggers.view import WATCHERS_TRIED

CAUSE = "watcher_without_trigger"
GRACE = f"triggers.grace.{CAUSE}"
# Files are parsed only when they change or a test asks, and a changed DAG is stored late.
SETTINGS = {"core__min_serialized_dag_update_interval": 5}
ROWS = """
SELECT a.name, COUNT(*) FROM asset a JOIN {table} w ON w.asset_id = a.id GROUP BY a.name
"""
PARSED = "SELECT last_parsed_time FROM dag WHERE dag_id = 'on_file'"
STALE = "SELECT 1 FROM dag WHERE dag_id = 'on_file' AND (is_stale OR has_import_errors)"
RUNS = "SELECT 1 FROM dag_run WHERE dag_id = 'on_file'"
WITH_THE_WATCHER, WITHOUT_IT = '{"on_file": [inbox]}', '{"on_file": [Asset("inbox")]}'
ALL = {"inbox": 1, "left": 2, "right": 1, "deep": 1}

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module", params=WATCHERS_TRIED)
def airflow(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    with SITES[request.param].start(home, ["watchers.py"], **SETTINGS) as stack:
        yield stack


@pytest.fixture
def watchdog(request, airflow):
    """With no grace, so that only the count of parses stands between a change and an alert."""
    name = request.node.originalname
    with contextlib.closing(Watcher(airflow, "500ms", {GRACE: "0s"}, name)) as watcher:
        watcher.catch_up()
        yield watcher


def table(airflow):
    return "asset_watcher" if airflow.release >= "3.2" else "asset_trigger"


def rows(airflow):
    return dict(airflow.query(ROWS.format(table=table(airflow))))


def reviewed(watchdog):
    for _ in range(4):  # Two polls each, and every sixth takes a review.
        watchdog.settle("triggers")


def reparse(airflow, watchdog):
    before = airflow.query(PARSED)
    airflow.api("PUT", f"parseDagFile/{airflow.api('GET', 'dags/on_file')['file_token']}")
    airflow.wait(lambda: airflow.query(PARSED) != before, "the parse", 90)
    reviewed(watchdog)


def edit(airflow, watchdog, old, new):
    source = airflow.home / "dags" / "watchers.py"
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    reparse(airflow, watchdog)


def pause(airflow, dag_id, is_paused):
    airflow.api("PATCH", f"dags/{dag_id}?update_mask=is_paused", is_paused=is_paused)


def orphans(watchdog, **fields):
    wanted = {"cause": CAUSE, **fields}.items()
    return [each for each in watchdog.incidents("orphaned_trigger") if wanted <= each.items()]


def audited(airflow):
    done = cli("audit", "--db-url", airflow.database.reader_url, "--format", "json")
    assert "CANARY" not in done.stdout + done.stderr
    assert "Not every asset watcher" not in done.stderr
    return {each["id"] for each in json.loads(done.stdout) if each["cause"] == CAUSE}


def test_ordinary_changes_raise_nothing(airflow, watchdog):
    with contextlib.closing(Watcher(airflow, "1s", name="with_the_defaults")) as usual:
        reparse(airflow, watchdog)
        assert rows(airflow) == ALL

        for dag_id in ("on_file", "on_many"):  # `left` and `right` are shared with unpaused DAGs.
            pause(airflow, dag_id, True)
        reparse(airflow, watchdog)
        assert rows(airflow) == {"left": 2, "right": 1, "deep": 1}
        assert audited(airflow) == set()
        for dag_id in ("on_file", "on_many"):
            pause(airflow, dag_id, False)
        airflow.wait(lambda: orphans(watchdog, status="open"), "the wait for a parse", 30)
        reviewed(watchdog)
        reparse(airflow, watchdog)
        assert rows(airflow) == ALL

        added = '"on_new": [Asset("new", watchers=[watcher("fresh", "new")])],'
        edit(airflow, watchdog, "SCHEDULES = {", f"SCHEDULES = {{{added}")
        edit(airflow, watchdog, '"arrivals", "inbox"', '"renamed", "inbox"')
        edit(airflow, watchdog, 'watcher("other", "b")', 'watcher("other", "changed")')
        # Airflow 3.3.1 drops a changed watcher's trigger in one parse, and makes it in the next.
        reparse(airflow, watchdog)
        assert rows(airflow) == ALL | {"new": 1}
        edit(airflow, watchdog, ', watchers=[watcher("fresh", "new")]', "")
        edit(airflow, watchdog, '"renamed", "inbox"', '"arrivals", "inbox"')

        source = airflow.home / "dags" / "watchers.py"
        sound = source.read_text()
        source.write_text(f"{sound}\nraise ValueError\n")
        airflow.api("PUT", f"parseDagFile/{airflow.api('GET', 'dags/on_file')['file_token']}")
        airflow.wait(lambda: airflow.query(STALE), "the import error", 90)
        reviewed(watchdog)
        source.write_text(sound)
        for _ in range(3):
            reparse(airflow, watchdog)

        assert (rows(airflow), audited(airflow)) == (ALL, set())
        assert usual.events("incident") + usual.events("watchers_not_checked") == []
    assert orphans(watchdog, status="open") == []
    assert {each["confidence"] for each in watchdog.events("incident")} == {"suspected"}


def test_a_parse_brings_back_a_trigger_that_was_deleted(airflow, watchdog):
    reparse(airflow, watchdog)
    with airflow.without("dag-processor"):
        deep = "SELECT id FROM asset WHERE name = 'deep'"
        assert airflow.query(f"DELETE FROM {table(airflow)} WHERE asset_id IN ({deep})") == 1
        (found,) = airflow.wait(lambda: orphans(watchdog, status="open"), "the orphan", 30)
        assert (found["dag_id"], found["evidence"]["watcher"]["names"]) == ("on_time", ["nested"])

    reparse(airflow, watchdog)
    assert (rows(airflow), orphans(watchdog, status="open")) == (ALL, [])


def test_an_inlet_without_the_watcher_takes_its_trigger_until_it_gets_the_same(airflow, watchdog):
    edit(airflow, watchdog, WITH_THE_WATCHER, WITHOUT_IT)
    assert orphans(watchdog, confidence="confirmed") == []
    for _ in range(2):
        reparse(airflow, watchdog)
    (found,) = orphans(watchdog, status="open", confidence="confirmed")
    print(airflow.release, found["summary"])
    assert "watcher arrivals of asset inbox" in found["summary"]
    assert (found["dag_id"], audited(airflow)) == ("on_file", {found["id"]})
    assert airflow.release in found["evidence"]["advice"][-1]
    (airflow.home / "CANARY-inbox").touch()
    reviewed(watchdog)
    assert airflow.query(RUNS) == []

    edit(airflow, watchdog, WITHOUT_IT, WITH_THE_WATCHER)
    assert orphans(watchdog, status="open") == []
    airflow.wait(lambda: airflow.query(RUNS), "the run for the file that was waiting", 90)
