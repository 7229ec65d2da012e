"""Another database takes the place of the one that is watched."""

import os
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.airflow_db import Airflow
from tests.support.servers import execute
from tests.support.watch import Watch
from ti_watchdog.errors import DatabaseError, UnreachableError

NOT_KNOWN = "<h1>Whether anything is lost is not known</h1>"
both_journals = pytest.mark.parametrize("journal", ["DELETE", "WAL"])


class Site:
    def __init__(self, airflow_on, directory, journal, release):
        self.airflow, self.other = (airflow_on("sqlite", release) for _ in range(2))
        self.path, self.other_path = (Path(each.database.engine.url.database) for each in self)
        for each in self:
            execute(each.database.engine, [f"PRAGMA journal_mode = {journal}"])
        self.airflow.start_run("chain", "old", id=2).succeed("extract")
        # It is not of the last day and its id is neither watched nor new, so it needs an audit.
        self.other.behind = timedelta(days=2)
        damaged = self.other.start_run("chain", "new", id=1)
        damaged.cascade("wait")
        damaged.finish()
        self.other.behind = timedelta(0)
        self.watch = Watch(self.airflow.database.reader_url, directory)
        self.watch.poll("audit", "vanished")
        self.stop_airflow()

    def __iter__(self):
        return iter((self.airflow, self.other))

    def stop_airflow(self):
        for each in self:
            each.tables.close()
            each.database.engine.dispose()


@pytest.fixture
def site_with(airflow_on, cleanup, tmp_path):
    def build(journal="DELETE", release="3.1.7"):
        """Airflow 3.1 logs no task events, so only the file itself shows that it is another."""
        site = Site(airflow_on, tmp_path / "state", journal, release)
        cleanup.callback(site.watch.close)
        return site

    return build


@both_journals
@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.truncate(path, 0)], ids=["rm", "0"])
def test_a_file_that_is_gone_is_blindness_until_there_is_a_new_one(site_with, journal, remove):
    site = site_with(journal)
    remove(site.path)
    left = site.path.exists() and site.path.read_bytes()
    for _ in range(2):
        with pytest.raises(UnreachableError, match=r"the file (does not exist|is empty)"):
            site.watch.poll()
    assert NOT_KNOWN in site.watch.page()
    assert (site.path.exists() and site.path.read_bytes()) == left

    shutil.copyfile(site.other_path, site.path)
    site.watch.poll()
    assert NOT_KNOWN in site.watch.page()
    site.watch.poll("audit", "vanished")
    assert site.watch.lost() == {("new", "wait", -1): "confirmed"}


@both_journals
@pytest.mark.parametrize(("put", "release"), [(os.replace, "3.1.7"), (shutil.copyfile, "3.3.1")])
def test_a_file_that_is_replaced_between_two_polls_is_read(site_with, journal, put, release):
    site = site_with(journal, release)
    put(site.other_path, site.path)
    site.watch.poll("vanished", "audit", "vanished")

    assert site.watch.lost() == {("new", "wait", -1): "confirmed"}


def test_rows_that_only_the_old_file_had_are_not_lost(site_with, tmp_path):
    site = site_with()
    run = site.airflow.start_run("mapped")
    run.expand("wait", 1)
    backup = shutil.copyfile(site.path, tmp_path / "backup")
    run.expand("wait", 3)
    site.watch.poll()
    os.replace(shutil.copyfile(backup, f"{site.path}.new"), site.path)
    site.watch.poll("vanished", "audit", "vanished")

    assert site.watch.lost() == {}
    sign = {"sign": "the SQLite file has been replaced"}
    assert site.watch.events == [("database_went_back_in_time", sign)]
    assert "<h1>Nothing is lost now</h1>" in site.watch.page()


def test_a_file_of_something_else_is_blindness(site_with):
    site = site_with()
    site.path.write_bytes(b"x" * site.path.stat().st_size)

    with pytest.raises(DatabaseError, match="not a database"):
        site.watch.poll()


def test_airflow_can_put_its_write_ahead_log_away_between_two_polls(site_with):
    assert not Path(f"{site_with('WAL').path}-wal").exists()


@pytest.mark.parametrize("flavor", ["sqlite", "mysql-8.0", "postgresql"])
def test_a_run_with_the_id_and_name_of_one_from_before_a_reset_has_lost_nothing(stage, flavor):
    airflow, watch = stage(flavor, "3.1.7")
    run = airflow.start_run("mapped", "scheduled")
    run.produce("make", 3)
    run.expand("wait", 3)
    watch.poll()
    airflow.database.reset()
    again = Airflow(airflow.database)
    again.start_run("mapped", "scheduled", id=run.id)
    again.tables.close()
    watch.poll("vanished", "audit", "vanished")

    assert watch.incidents() == []
    assert watch.readings["watched_task_instances"] == {(): 3}
