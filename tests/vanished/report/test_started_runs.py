"""The impact names the runs that assets started from tasks that ran past the hole."""

from datetime import timedelta

import pytest

from tests.support.airflow_release import RELEASES
from tests.support.daemon import INCIDENT, doctor
from tests.support.scene import EXPORT_FORMATS
from tests.support.watch import Watch
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.recovery.damaged_run import read_case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.report.aftermath import Aftermath, StartedRun

REPORT = {"dag_id": "limited", "run_id": "board_report"}


def run_past_a_hole(airflow):
    run = airflow.start_run("mapped")
    run.produce("make", 2)
    run.expand("wait", 2)
    run.cascade("wait", 1)
    run.succeed()
    run.finish()
    return run


def started(watch):
    return watch.only().evidence["impact"].get("started_runs", [])


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql", "sqlite"])
def test_only_runs_started_past_the_hole_are_named(stage, flavor, release):
    airflow, watch = stage(flavor, release)
    run, whole = run_past_a_hole(airflow), airflow.start_run("chain")
    run.emit("publish", airflow.start_run(**REPORT))
    run.emit("publish")
    run.emit("make", airflow.start_run("limited", "before_the_hole"))
    whole.emit("publish", airflow.start_run("limited", "of_another_run"))
    watch.poll("audit", "vanished")

    assert (started(watch), watch.only().evidence["impact"]["started_runs_total"]) == ([REPORT], 1)
    INCIDENT.validate(watch.only().to_json())
    ref = RunRef(run.id, run.dag_id, run.run_id)
    case = read_case(watch.database, CaseReader(watch.settings), ref)
    assert Aftermath(case, [Key("wait", 1)], {"wait"}).started_runs() == [StartedRun(**REPORT)]


@pytest.mark.parametrize("release", ["2.11.2", "3.3.1"])
def test_an_event_through_an_alias_counts(stage, release):
    airflow, watch = stage(release=release)
    run_past_a_hole(airflow).emit("publish", airflow.start_run(**REPORT), through_alias=True)
    watch.poll("audit", "vanished")

    assert started(watch) == [REPORT]


def test_an_event_of_an_earlier_try_does_not_count(stage):
    airflow, watch = stage()
    airflow.behind = timedelta(minutes=1)
    run = airflow.start_run("chain")
    run.succeed()
    run.emit("publish", airflow.start_run("limited", "sound"))
    airflow.behind = timedelta(0)
    run.clear("wait")
    run.clear("publish")
    run.cascade("wait")
    run.succeed("publish")
    run.emit("publish", airflow.start_run(**REPORT))
    watch.poll()

    assert started(watch) == [REPORT]


def test_a_run_that_starts_after_the_damaged_one_has_ended_is_added_and_stays(stage):
    airflow, watch = stage()
    run = run_past_a_hole(airflow)
    watch.poll("audit", "vanished")
    assert started(watch) == []
    run.emit("publish", airflow.start_run(**REPORT))
    watch.poll()
    assert "limited / board_report" in watch.cli("show", watch.only().id)

    run.clear("publish")
    watch.poll()
    run.add_rows([("wait", 1)])
    run.succeed("wait", "publish")
    run.emit("publish", airflow.start_run("limited", "after_the_recovery"))
    run.finish()
    watch.poll()
    assert (watch.only().evidence["work"], started(watch)) == ("done", [REPORT])


def test_an_export_holds_no_extra_and_an_anonymized_one_no_name(stage):
    airflow, watch = stage()
    run_past_a_hole(airflow).emit("publish", airflow.start_run(**REPORT))
    watch.poll("audit", "vanished")

    for form in set(EXPORT_FORMATS) - {"csv"}:
        plain = watch.cli("export", "--format", form)
        shared = watch.cli("export", "--format", form, "--anonymize")
        assert ("board_report" in plain, "SECRET" in plain) == (True, False)
        assert [name for name in REPORT.values() if name in shared] == []
        assert "dag_2" in shared


@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql"])
def test_without_a_grant_the_loss_is_found_and_says_what_it_cannot_see(
    airflow_on, cleanup, tmp_path, flavor
):
    airflow = airflow_on(flavor)
    name, reader = airflow.database.name, airflow.database.reader
    run_past_a_hole(airflow).emit("publish", airflow.start_run(**REPORT))
    if flavor != "postgresql":
        airflow.sql(f"REVOKE SELECT ON {name}.* FROM {reader}")
        for (each,) in airflow.sql("SHOW TABLES"):
            airflow.sql(f"GRANT SELECT ON `{each}` TO {reader}")
    airflow.sql(f"REVOKE SELECT ON asset_event FROM {reader}")
    watch = Watch(airflow.database.reader_url, tmp_path)
    cleanup.callback(watch.close)
    watch.poll("audit", "vanished")

    assert (watch.only().outcome, started(watch)) == ("silent_success", None)
    assert "may not read the asset tables" in watch.cli("show", watch.only().id)
    grants = doctor(airflow.database.reader_url)[1]["grants"]
    assert (grants["level"], "asset_event" in grants["detail"]) == ("warning", True)
