"""`audit` names the same rows before and after Airflow 2's database is migrated to Airflow 3."""

import pytest

from tests.e2e import watcher
from tests.e2e.sites import BRISK
from tests.e2e.stack import Stack
from tests.support import airflow_release
from tests.support.servers import start_server

OLD, NEW = "2.11.2", "3.1.7"
VICTIMS = {"leaf": ("victim", -1), "inner": ("victim", -1), "mapped": ("victim", 2)}


def lose(run, key):
    run.reaches("deferred", *key).let_go()
    run.lose(key)
    run.ended()
    return (run.dag_id, run.run_id, *key)


def lose_rows(airflow):
    for dag_id, key in VICTIMS.items():
        run = airflow.trigger(dag_id, "damaged", hold=[key])
        yield lose(run, key)

    key = VICTIMS["leaf"]
    run = airflow.trigger("leaf", "cleared_then_damaged")
    run.ended()
    run.hold([key])
    run.clear(reset_dag_runs=True)
    yield lose(run, key)

    run = airflow.trigger("leaf", "damaged_then_cleared", hold=[key])
    yield lose(run, key)
    run.clear(reset_dag_runs=True)
    run.ended()


def run_healthily(airflow):
    runs = [airflow.trigger(dag_id, name) for dag_id in VICTIMS for name in ("healthy", "cleared")]
    assert {run.ended() for run in runs} == {"success"}
    for run in runs[1::2]:
        run.clear(reset_dag_runs=True)
    assert {run.ended() for run in runs} == {"success"}
    assert [set(run.work_done().values()) for run in runs] == [{1}, {2}] * len(VICTIMS)

    # The log keeps the first run's events of index 2, which the second run never has.
    airflow.set_knob("length", 3)
    first = airflow.trigger("resized", "used_again")
    first.ended()
    airflow.api("DELETE", first.path)
    airflow.set_knob("length", 2)
    second = airflow.trigger("resized", "used_again")
    second.ended()
    assert second.work_done()["shard", 2] == 1
    assert ("shard", 2) not in second.rows()


def named(database):
    return {watcher.key_of(each): each["confidence"] for each in watcher.audit(database)}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """The rows that were lost, and what `audit` named at each stage."""
    with start_server("postgresql") as server:
        database = server.create_database(release=None)
        home = tmp_path_factory.mktemp("old")
        with Stack(OLD, home, database, ["recovery.py", "resized.py"], **BRISK) as old:
            run_healthily(old)
            lost = list(lose_rows(old))
        stages = {"before": named(database)}

        dags = home / "dags"
        new_home = tmp_path_factory.mktemp("new")
        new = airflow_release.configure(NEW, new_home, database, core__dags_folder=dags)
        new.env["PYTHONPATH"] = str(dags)
        new.run("airflow", "db", "migrate")
        stages["migrated"] = named(database)
        new.run("airflow", "dags", "reserialize")
        stages["reserialized"] = named(database)
        return lost, stages


@pytest.mark.parametrize("stage", ["before", "migrated", "reserialized"])
def test_audit_names_exactly_the_lost_rows(story, stage):
    lost, stages = story

    assert stages[stage] == dict.fromkeys(lost, "confirmed")
