"""An asset watcher with no trigger, and the ordinary moments in which one has none."""

import html
import json

import pytest

from tests.support.airflow_release import RELEASES
from tests.support.assets import FILE, Assets, asset, both, either, watcher
from tests.support.daemon import INCIDENT, doctor, in_process
from tests.support.marks import MARIADB
from tests.support.queries import documents_among, queries
from tests.support.waits import DAY, HOUR, add_triggerer, audited, earlier, opened
from ti_watchdog.errors import ReadTimeoutError
from ti_watchdog.incident import Kind
from ti_watchdog.triggers import watchers
from ti_watchdog.triggers.metrics import ORPHANED, from_store

CAUSE = "watcher_without_trigger"
NO_GRACE = {"grace": {CAUSE: 0}}
QUEUE = "company.triggers.QueueTrigger"
INBOX = asset("inbox", "arrivals")
OF_3 = [each for each in RELEASES if each > "3"]


@pytest.fixture
def site(stage, usual_flavor):
    def build(flavor=usual_flavor, release="3.3.1", **settings):
        airflow, watch = stage(flavor, release, **{"triggers": NO_GRACE, **settings})
        return airflow, Assets(airflow), watch

    return build


def missing(watch):
    """`{(DAG, asset, *watchers): confidence}`"""
    watch.poll("triggers", "triggers")
    found = [each for each in watch.incidents(Kind.ORPHANED, "open") if each.cause == CAUSE]
    return {
        (each.dag_id, facts["asset"], *facts["names"]): each.confidence
        for each in found
        if (facts := each.evidence["watcher"])
    }


def gauge(watch):
    return from_store(watch.store)[ORPHANED][(CAUSE,)]


def audit(airflow, *options):
    return in_process("audit", "--db-url", airflow.database.reader_url, *options)


@pytest.mark.parametrize("release", OF_3)
@pytest.mark.parametrize("flavor", ["sqlite", "mysql-8.0", "postgresql", MARIADB])
def test_it_is_confirmed_after_two_parses_and_ends_with_its_row(site, flavor, release):
    airflow, assets, watch = site(flavor, release)
    assets.declare("on_file", INBOX, compressed=flavor == "postgresql")
    assets.declare("healthy", asset("other", "departures"))
    owner = add_triggerer(airflow)
    assets.watch("other", "departures")

    for confidence in ("suspected", "suspected", "confirmed"):
        assert missing(watch) == {("on_file", "inbox", "arrivals"): confidence}
        assert gauge(watch) == (confidence == "confirmed")
        assets.parse("on_file")
    assert CAUSE in audited(watch)
    watch.restart()
    assert missing(watch) == {("on_file", "inbox", "arrivals"): "confirmed"}

    assets.watch("inbox", "arrivals")
    airflow.sql('UPDATE "trigger" SET triggerer_id = :owner', owner=owner)
    assert (opened(watch), audited(watch), gauge(watch)) == ([], [], 0)


def test_a_dag_that_is_no_longer_parsed_is_confirmed_at_once_and_by_an_audit(site):
    airflow, assets, watch = site(triggers={})
    with earlier(airflow, DAY):
        assets.declare("on_file", INBOX)

    assert missing(watch) == {("on_file", "inbox", "arrivals"): "confirmed"}
    result = audit(airflow, "--format", "json")
    (found,) = json.loads(result.stdout)
    assert (result.exit_code, found["id"]) == (1, watch.only(Kind.ORPHANED).id)
    assert json.loads(audit(airflow, "--format", "json", "--dag", "other").stdout) == []


@pytest.mark.parametrize("parsed_ago", [HOUR, DAY])
def test_unpausing_raises_nothing_within_the_grace_period(site, parsed_ago):
    airflow, assets, watch = site(triggers={})
    with earlier(airflow, parsed_ago):
        assets.declare("on_file", INBOX)
    assets.set("on_file", is_paused=True)
    assert missing(watch) == {}

    assets.set("on_file", is_paused=False)
    assert missing(watch) == missing(watch) == {}


def test_an_audit_only_suspects_a_dag_that_may_just_have_been_unpaused(site):
    airflow, assets, _ = site()
    with earlier(airflow, HOUR):
        assets.declare("on_file", INBOX)

    result = audit(airflow)
    assert (result.exit_code, "suspected" in result.stdout) == (0, True)
    assert "The next parse" in result.stdout


ENDINGS = {
    "paused": lambda _, assets: assets.set("on_file", is_paused=True),
    "stale": lambda _, assets: assets.set("on_file", is_stale=True),
    "an import error": lambda _, assets: assets.set("on_file", has_import_errors=True),
    "deleted": lambda airflow, _: airflow.delete_dag("on_file"),
    "an inactive asset": lambda airflow, _: airflow.sql("DELETE FROM asset_active"),
    "no watcher": lambda _, assets: assets.declare("on_file", asset("inbox")),
    # Airflow leaves the reference behind when a file's last asset goes.
    "no asset": lambda airflow, _: airflow.publish("on_file", airflow.sample("chain")),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_is_over_once_airflow_would_make_no_trigger(site, ending):
    airflow, assets, watch = site()
    assets.declare("on_file", INBOX)
    assert opened(watch) == [CAUSE]

    ENDINGS[ending](airflow, assets)
    assert opened(watch) == audited(watch) == []


def test_only_the_unpaused_dags_that_declare_it_are_named(site):
    _, assets, watch = site()
    for dag_id, condition in {"a": INBOX, "b": INBOX, "paused": INBOX, "c": asset("inbox")}.items():
        assets.declare(dag_id, condition)
    assets.set("paused", is_paused=True)

    assert sorted(missing(watch)) == [("a", "inbox", "arrivals"), ("b", "inbox", "arrivals")]


def test_watchers_are_found_at_any_depth_and_beside_a_time_schedule(site):
    _, assets, watch = site()
    others = {"__type": "asset_alias", "name": "x"}, {"__type": "asset_ref", "name": "y"}
    condition = either(asset("plain"), both(INBOX, either(asset("deep", "nested"), *others)), INBOX)
    cron = {"__type": "airflow.timetables.trigger.CronTriggerTimetable", "__var": {}}
    assets.declare(
        "mixed", condition, "airflow.timetables.assets.AssetOrTimeSchedule", timetable=cron
    )

    assert sorted(missing(watch)) == [("mixed", "deep", "nested"), ("mixed", "inbox", "arrivals")]


@pytest.mark.parametrize(
    ("release", "declared", "rows", "expected"),
    [
        ("3.3.1", ["a", "b"], [], [("a",), ("b",)]),
        ("3.3.1", ["a", "b"], [("a", FILE)], [("b",)]),
        ("3.1.7", ["a", "b"], [("a", FILE)], [("a", "b")]),
        ("3.1.7", ["a", watcher("b", QUEUE)], [("a", FILE)], [("b",)]),
        ("3.3.1", ["a"], [("of another DAG", QUEUE)], [("a",)]),
        ("3.3.1", ["renamed"], [("a", FILE)], []),
        ("3.3.1", ["renamed", "b"], [("a", FILE)], [("b", "renamed")]),
        ("3.3.1", ["a", watcher("twin", path="a")], [("twin", FILE)], []),
        ("3.0.6", ["a", watcher("twin", path="a")], [("twin", FILE)], []),
    ],
)
def test_each_watcher_is_matched_with_a_row_as_far_as_the_release_allows(
    site, release, declared, rows, expected
):
    _, assets, watch = site(release=release)
    assets.declare("on_file", asset("inbox", *declared))
    for row in rows:
        assets.watch("inbox", *row)

    assert sorted(key[2:] for key in missing(watch)) == expected


def test_every_surface_names_it_but_for_an_anonymized_one_and_none_has_its_arguments(site):
    airflow, assets, watch = site()
    with earlier(airflow, DAY):
        assets.declare("on_file", asset("inbox", watcher("arrivals", QUEUE)))
    missing(watch)
    found = watch.only(Kind.ORPHANED)
    INCIDENT.validate(found.to_json())

    page = html.unescape(watch.page(f"/incidents/{found.id}"))
    assert "#airflowassetwatcherwithouttrigger" in page
    for text in (page, " ".join(watch.cli("show", found.id).split()), watch.cli("export")):
        assert "watcher arrivals of asset inbox had no trigger" in text
        assert ("Reparse" in text, QUEUE in text, "SECRET" in text) == (True, True, False)
    for form in ("jsonl", "html"):
        shared = watch.cli("export", "--anonymize", "--format", form)
        assert "watcher watcher_1 of asset asset_1" in shared
        assert [name for name in ("on_file", "inbox", "arrivals", QUEUE) if name in shared] == []


def documents_read(watch):
    with queries() as sent:
        watch.poll("triggers")
    return documents_among(sent)


def test_only_new_hashes_of_dags_on_assets_are_read_and_a_few_at_a_time(site, monkeypatch):
    monkeypatch.setattr(watchers, "DOCUMENTS_PER_LOOK", 2)
    airflow, assets, watch = site()
    airflow.publish("chain")
    for dag_id in "abcde":
        assets.declare(dag_id, INBOX)
    assert [documents_read(watch) for _ in range(4)] == [2, 2, 1, 0]
    assert audited(watch) == [CAUSE] * 5

    watch.restart()
    watch.poll("triggers")
    assert len(watch.incidents(Kind.ORPHANED, "open")) == len(missing(watch)) == 5
    airflow.sql("UPDATE serialized_dag SET dag_hash = 'rewritten' WHERE dag_id = 'c'")
    assert [documents_read(watch) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("fault", ["damaged", "too large"])
def test_a_dag_that_cannot_be_read_is_named_and_keeps_its_incident(site, fault):
    airflow, assets, watch = site()
    assets.declare("on_file", INBOX)
    assert opened(watch) == [CAUSE]
    assets.declare("on_file", INBOX | {"watchers": ["SECRET"] if fault == "damaged" else []})

    def time_out(_, sql):
        if "data_compressed" in sql and fault == "too large":
            raise ReadTimeoutError("too slow")

    with queries(time_out):
        assert opened(watch) == [CAUSE]
        assert "could not be read: on_file" in audit(airflow).stdout
    assert documents_read(watch) == 0
    ((event, fields),) = watch.events
    assert event == "watchers_not_checked"
    assert fields["reason"] == "1 serialized DAG could not be read: on_file"


@pytest.mark.slow
def test_without_its_grant_the_check_goes_on_and_says_what_it_cannot_see(airflow_on, watch_of):
    airflow = airflow_on("postgresql")
    url, assets = airflow.database.reader_url, Assets(airflow)
    watch = watch_of(url, triggers={"grace": {CAUSE: 0, "unreferenced_trigger": 0}})
    assets.declare("on_file", INBOX)
    assert opened(watch) == [CAUSE]
    airflow.sql(f"REVOKE SELECT ON asset_active FROM {airflow.database.reader}")
    watch.runners["triggers"].run()  # Until this fails, it goes by the tables that it last saw.
    airflow.add_trigger()

    assert opened(watch) == ["unreferenced_trigger", CAUSE]
    reasons = [fields["reason"] for _, fields in watch.events]
    assert reasons == ["the account lacks SELECT on asset_active"]
    result = audit(airflow)
    assert (result.exit_code, reasons[0] in result.stdout) == (0, True)
    grants = doctor(url)[1]["grants"]
    assert (grants["level"], "asset watcher" in grants["detail"]) == ("warning", True)
    airflow.sql(grants["fix"])
    assert doctor(url)[1]["grants"]["level"] == "ok"
    assert CAUSE in audit(airflow).stdout
