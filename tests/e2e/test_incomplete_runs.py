"""Real Airflow leaves runs incomplete in each way, and each incident's advice mends its run.

Most of a story is waiting, so the stories of a release run side by side.
"""

import contextlib
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.sites import SITES, Site
from tests.e2e.stack import DAGS
from tests.e2e.watcher import Watcher
from tests.support.daemon import cli
from tests.support.processes import wait_for
from ti_watchdog.incomplete.view import TRIED_ON

pytestmark = pytest.mark.timeout(1200)

INCOMPLETE = "incomplete_run"
WAIT, MARCH = [("wait", -1)], "2024-03-01T00:00:00Z"
BUNDLES = [
    {
        "name": "dags",
        "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
        "kwargs": {},
    },
    {"name": "editions", "classpath": "editions.Editions", "kwargs": {}},
]
FLEETING = ("taken_away", "broken", "retired")
DESCRIPTION = "SELECT description FROM dag WHERE dag_id = :dag"
VERSIONS = "SELECT id FROM dag_version WHERE dag_id = :dag"
OF_RUN = "WHERE dag_id = :dag AND run_id = :run"
OLDEST = Site("2.7.3", "postgresql", "password")
STORIES = {}


def story(since="2"):
    def add(function):
        STORIES[function.__name__] = function, since
        return function

    return add


class Scene:
    def __init__(self, airflow, watchdog):
        self.airflow, self.watchdog = airflow, watchdog
        self.has_first_editions = threading.Barrier(2)

    def edit(self, dag_id, is_edited=True):
        self.airflow.set_knob(f"{dag_id}-edited", is_edited)
        wanted = [(f"edited: {is_edited}",)]
        self.airflow.wait(lambda: self.airflow.query(DESCRIPTION, dag=dag_id) == wanted, "the edit")

    def second_edition(self, dag_id):
        self.has_first_editions.wait(120)
        self.airflow.set_knob("edition", "second")
        self.airflow.wait(lambda: len(self.airflow.query(VERSIONS, dag=dag_id)) == 2, "a version")

    def pause(self, dag_id, is_paused=True):
        self.airflow.api("PATCH", f"dags/{dag_id}", is_paused=is_paused)

    def sql(self, statement, run):
        assert self.airflow.query(f"{statement} {OF_RUN}", dag=run.dag_id, run=run.run_id)

    def of(self, run):
        incidents = self.watchdog.incidents(INCOMPLETE)
        return [i for i in incidents if (i["dag_id"], i["run_id"]) == (run.dag_id, run.run_id)]

    def reported(self, run, cause, task_id=None):
        try:
            [incident] = wait_for(lambda: self.of(run), f"an incident of {run.path}", 150)
        finally:
            print(run.path, run.state(), run.rows())
        print(incident["summary"])
        assert (incident["cause"], incident["task_id"]) == (cause, task_id)
        return incident

    def resolved(self, run, resolution="mended"):
        self.watchdog.catch_up()
        assert [each["resolution"] for each in self.of(run)] == [resolution], run.rows()

    def is_silent_on(self, *runs):
        self.watchdog.catch_up()
        assert [each["summary"] for run in runs for each in self.of(run)] == []

    def clear(self, run, *task_ids, **options):
        """As the UI does."""
        run.clear(*task_ids, **{"reset_dag_runs": True, **options})


@story()
def a_task_is_removed_while_it_waits_to_retry(scene):
    run = scene.airflow.trigger("retrying", "first", fail=[("publish", -1)])
    run.reaches("up_for_retry", "publish")
    scene.edit("retrying")
    assert run.ended() == "success"
    incident = scene.reported(run, "task_removed_unfinished", "publish")
    assert "waiting for a retry" in incident["summary"]

    run.fail([])
    scene.edit("retrying", False)
    scene.clear(run, "publish", include_downstream=True)

    assert run.ended() == "success"
    scene.resolved(run)
    assert run.work_done()["publish", -1] == run.work_done()["finished", -1] == 2
    assert run.work_done()["not_begun", -1] == run.work_done()["extract", -1] == 1


@story()
def a_task_is_removed_while_it_runs(scene):
    run = scene.airflow.trigger("working", "first").reaches("running", "publish")
    scene.edit("working")
    assert run.ended() == "success"
    scene.reported(run, "task_removed_unfinished", "publish")

    scene.edit("working", False)
    scene.watchdog.catch_up()
    assert [each["status"] for each in scene.of(run)] == ["open"], run.rows()
    scene.airflow.set_knob("working-may-end", True)
    scene.clear(run, "publish", include_downstream=True)

    assert run.ended() == "success"
    scene.resolved(run)
    assert run.rows()["publish", -1] == "success"


@story()
def a_task_is_cleared_and_its_run_is_not(scene):
    run = scene.airflow.trigger("cleared", "first")
    run.ended()
    scene.clear(run, "load", reset_dag_runs=False)
    assert "waiting to run again" in scene.reported(run, "task_never_ran", "load")["summary"]

    scene.clear(run, "load")

    assert run.ended() == "success"
    scene.resolved(run)
    assert run.work_done() == {("wait", -1): 1, ("load", -1): 2}


@story()
def a_run_is_made_green_in_sql(scene):
    scene.pause("forced")
    run = scene.airflow.trigger("forced", "first")
    scene.sql("UPDATE dag_run SET state = 'success', end_date = CURRENT_TIMESTAMP(6)", run)
    scene.pause("forced", False)
    scene.reported(run, "task_never_ran")

    scene.clear(run, "wait", "load")

    assert run.ended() == "success"
    scene.resolved(run)
    assert run.journal() == [("wait", -1), ("load", -1)]


@story()
def a_task_becomes_mapped_before_it_begins(scene):
    run = scene.airflow.trigger("reshaped", "first").reaches("running", "wait")
    scene.edit("reshaped")
    scene.watchdog.catch_up()
    scene.airflow.set_knob("reshaped-may-end", True)
    assert run.ended() == "success"
    if scene.airflow.release >= "3.4":  # It expands the task.
        scene.is_silent_on(run)
        return
    scene.reported(run, "task_never_ran", "load")

    scene.clear(run, "load")

    assert run.ended() == "success"
    scene.resolved(run)
    assert run.work_done() == {("wait", -1): 1, ("load", 0): 1, ("load", 1): 1}


@story(since="3.1")
def an_active_run_is_cleared_onto_a_version_with_one_more_task(scene):
    run = scene.airflow.trigger("gaining", "first", hold=WAIT).reaches("deferred", "wait")
    scene.second_edition("gaining")
    run.let_go()
    scene.clear(run, "wait", run_on_latest_version=True)
    assert run.ended() == "success"
    if scene.airflow.release != "3.3.1":  # 3.1 leaves the run on its version, and 3.4 adds the row.
        scene.is_silent_on(run)
        return
    scene.reported(run, "task_never_created", "added")

    scene.clear(run, "wait", run_on_latest_version=True)

    assert run.ended() == "success"
    scene.resolved(run)
    assert run.work_done() == {("wait", -1): 2, ("added", -1): 1}


@story()
def a_task_waits_for_one_that_is_outside_its_dates(scene):
    run = scene.airflow.trigger("dated", "first", MARCH)
    assert run.ended() == "failed"
    incident = scene.reported(run, "failed_without_failed_task", "load")
    assert "waited for rates" in incident["summary"]

    scene.edit("dated")
    scene.clear(run, "load")

    assert run.ended() == "success"
    scene.resolved(run)
    assert run.journal() == [("rates", -1), ("load", -1)]


@story()
def a_task_is_to_expand_over_the_result_of_one_that_was_skipped(scene):
    run = scene.airflow.trigger("starved", "first")
    run.ended()
    if scene.airflow.release != "2.7.3":  # It skips the task.
        scene.is_silent_on(run)
        return
    assert "no result" in scene.reported(run, "failed_without_failed_task", "load")["summary"]

    scene.edit("starved")
    scene.clear(run, "load", include_downstream=True)

    assert run.ended() == "success"
    scene.resolved(run)


@story()
def a_task_waits_for_an_index_that_was_removed(scene):
    run = scene.airflow.trigger("shrunk", "first", MARCH)
    run.ended()
    scene.airflow.set_knob("length", 2)
    scene.clear(run)
    run.ended()
    if scene.airflow.release >= "3.3":  # It passes over the removed index.
        scene.is_silent_on(run)
        return
    incident = scene.reported(run, "failed_without_failed_task", "load")
    assert "waited for shard[2]" in incident["summary"]

    scene.airflow.api("DELETE", run.path)
    scene.resolved(run, "run_deleted")
    again = scene.airflow.trigger("shrunk", "again", MARCH)

    assert again.ended() == "success"
    assert again.journal()[-1] == ("load", -1)


@story(since="3.1")
def pinned_runs_lose_their_version(scene):
    airflow = scene.airflow
    running = airflow.trigger("unversioned", "running", hold=WAIT).reaches("deferred", "wait")
    scene.pause("unversioned")
    running.clear("wait")
    queued = airflow.trigger("unversioned", "queued", MARCH)
    scene.second_edition("unversioned")
    for run in (queued, running):
        # What deleting the version leaves, once no row holds it.
        scene.sql("UPDATE task_instance SET dag_version_id = NULL", run)
        scene.sql("UPDATE dag_run SET created_dag_version_id = NULL", run)
    running.let_go()
    scene.pause("unversioned", False)
    if airflow.release >= "3.3.2":
        airflow.wait(lambda: queued.state() != "queued", "the run to start")
        scene.is_silent_on(queued, running)
        return
    assert "never start" in scene.reported(queued, "dag_version_gone")["summary"]
    assert "never end" in scene.reported(running, "dag_version_gone")["summary"]

    with pytest.raises(AssertionError, match="409"):
        airflow.api("DELETE", running.path)
    scene.sql("UPDATE dag_run SET state = 'failed'", running)
    for run in (queued, running):
        airflow.api("DELETE", run.path)
    again = airflow.trigger("unversioned", "again", MARCH)

    assert again.ended() == "success"
    assert again.journal() == [("wait", -1), ("added", -1)]
    scene.resolved(queued, "run_deleted")
    assert scene.of(running)[0]["status"] == "resolved"


def without_its_dag(scene, dag_id, spoil):
    run = scene.airflow.trigger(dag_id, "first", hold=WAIT).reaches("deferred", "wait")
    spoil(path := scene.airflow.home / "dags" / f"{dag_id}.py")
    return run, path, scene.reported(run, "dag_gone")


def goes_on_with_its_file(scene, run, path):
    shutil.copy(DAGS / "fleeting.py", path)
    scene.airflow.wait(lambda: scene.of(run)[0]["resolution"], "the DAG to be parsed")
    run.mark_task("wait", "success")
    assert run.ended() == "success"
    scene.resolved(run)
    assert run.journal() == [("load", -1)]


@story()
def a_dags_file_is_taken_away(scene):
    run, path, _ = without_its_dag(scene, "taken_away", lambda path: path.unlink())
    goes_on_with_its_file(scene, run, path)


@story()
def a_dags_file_is_broken(scene):
    run, path, incident = without_its_dag(
        scene, "broken", lambda path: path.write_text(f"import absent\n{path.read_text()}")
    )
    assert "import error" in incident["summary"]
    goes_on_with_its_file(scene, run, path)


@story()
def a_dag_is_retired_with_a_run_under_way(scene):
    run, _, _ = without_its_dag(scene, "retired", lambda path: path.unlink())

    if scene.airflow.is_airflow_2:
        scene.airflow.api("DELETE", run.path)
        scene.resolved(run, "run_deleted")
    else:
        run.mark("failed")
        scene.resolved(run)


@story()
def runs_and_tasks_are_marked(scene):
    airflow, runs = scene.airflow, []
    for state in ("success", "failed"):
        whole, part = (
            airflow.trigger("marked", f"{of}_{state}", hold=WAIT) for of in ("run", "task")
        )
        queued = airflow.trigger("marked", f"queued_{state}")
        queued.mark(state)
        whole.reaches("deferred", "wait").mark(state)
        part.reaches("deferred", "wait").mark_task("wait", state)
        runs += [whole, part, queued]
    assert {run.ended() for run in runs} == {"success", "failed"}
    runs[0].mark("failed")
    runs[3].mark("success")
    scene.is_silent_on(*runs)


@story()
def a_task_of_a_run_from_before_an_edit_is_marked(scene):
    run = scene.airflow.trigger("grown", "first")
    run.ended()
    scene.edit("grown")
    scene.watchdog.catch_up()
    run.mark_task("wait", "success" if scene.airflow.is_airflow_2 else "failed")
    assert (("added", -1) in run.rows()) == scene.airflow.is_airflow_2
    time.sleep(65)  # Until the run no longer counts as changing.
    scene.is_silent_on(run)


@story()
def a_run_times_out(scene):
    run = scene.airflow.trigger("timed", "first", hold=WAIT)
    assert run.ended() == "failed"
    assert "failed" not in run.rows().values()
    scene.is_silent_on(run)


@story()
def a_dag_is_paused_and_its_run_given_up(scene):
    run = scene.airflow.trigger("paused", "first", hold=WAIT).reaches("deferred", "wait")
    scene.pause("paused")
    queued = scene.airflow.trigger("paused", "second")
    run.mark_task("wait", "success")
    scene.is_silent_on(run, queued)
    run.mark("failed")
    queued.mark("failed")
    scene.is_silent_on(run, queued)


@story()
def tasks_are_taken_out_before_they_begin_or_after_they_finish(scene):
    run = scene.airflow.trigger("trimmed", "first").reaches("running", "wait")
    scene.edit("trimmed")
    run.reaches("removed", "not_begun")
    scene.airflow.set_knob("trimmed-may-end", True)
    assert run.ended() == "success"
    assert run.rows()["finished", -1] == "removed"
    scene.is_silent_on(run)


@pytest.fixture(scope="module", params=TRIED_ON)
def site(request, tmp_path_factory):
    """The stories that apply to this release, each as a future, and the scene."""
    release, home = request.param, tmp_path_factory.mktemp("airflow")
    for edition in ("first", "second"):
        (home / "editions" / edition).mkdir(parents=True)
        shutil.copy(DAGS / "versioned.py", home / "editions" / edition)
    settings = {
        "core__min_serialized_dag_fetch_interval": 0,
        "dag_processor__dag_bundle_config_list": json.dumps(BUNDLES),
        "dag_processor__min_file_process_interval": 8,
        "dag_processor__stale_dag_threshold": 20,
        "scheduler__dag_dir_list_interval": 5,
        "scheduler__min_file_process_interval": 8,
        "scheduler__parsing_cleanup_interval": 10,
        "scheduler__stale_dag_threshold": 20,
    }
    with SITES.get(release, OLDEST).start(home, ["unfinished.py"], **settings) as airflow:
        for name in FLEETING:
            shutil.copy(DAGS / "fleeting.py", home / "dags" / f"{name}.py")
        for dag_id in (*FLEETING, "timed", *(() if airflow.is_airflow_2 else ("unversioned",))):
            airflow.wait(lambda dag_id=dag_id: airflow.query(DESCRIPTION, dag=dag_id), dag_id)
        grace = {"incomplete.grace": "15s", "log.lines_per_group": 100}
        with (
            contextlib.closing(Watcher(airflow, "500ms", grace)) as watchdog,
            ThreadPoolExecutor(len(STORIES)) as threads,
        ):
            scene, stories = Scene(airflow, watchdog), {}
            for name, (function, since) in STORIES.items():
                if since <= release:
                    stories[name] = threads.submit(function, scene)
                    time.sleep(1)  # Or the API server runs out of connections.
            yield scene, stories


@pytest.mark.applies(where=lambda site, name: STORIES[name][1] <= site)
@pytest.mark.parametrize("name", STORIES)
def test_story(site, name):
    site[1][name].result()


def test_afterwards_audit_finds_no_incomplete_run_and_no_loss_was_confirmed(site):
    scene, stories = site
    for each in stories.values():
        each.exception()
    done = cli("audit", "--db-url", scene.airflow.database.reader_url, "--format", "json")

    assert [each["summary"] for each in json.loads(done.stdout) if each["kind"] == INCOMPLETE] == []
    assert [each["summary"] for each in scene.watchdog.incidents("vanished_task_instance")] == []
