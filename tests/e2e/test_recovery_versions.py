"""With a versioned bundle and `rerun_with_latest_version`, new code runs only if announced."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.e2e.recover import recover
from tests.e2e.stack import DAGS, WITH_ONE_VERSION
from tests.e2e.twins import STORIES, Trial, airflow_for, damage, start_twins, twin_of

POLL_INTERVAL = "500ms"
BUNDLES = [{"name": "editions", "classpath": "editions.Editions", "kwargs": {}}]
NAMES = ("fan_out", "inner", "only_task")


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    for edition in ("first", "second"):
        (home / "editions" / edition).mkdir(parents=True)
        shutil.copy(DAGS / "pinned.py", home / "editions" / edition)
    settings = {
        "dag_processor__dag_bundle_config_list": json.dumps(BUNDLES),
        "dag_processor__min_file_process_interval": 5,
    }
    shapes = {dag_id: name for name in NAMES for dag_id in (name, twin_of(STORIES[name]))}
    with airflow_for("3.3.2", home, shapes, "pinned.py", **settings) as stack:
        yield stack


@pytest.fixture(scope="module")
def story(airflow, watchdog):
    twins = start_twins(airflow, [STORIES[name] for name in NAMES])
    runs = {name: Trial(airflow, name, STORIES[name]) for name in NAMES}
    damage(airflow, [watchdog], runs.values())
    airflow.set_knob("edition", "second")
    airflow.wait(lambda: not airflow.query(WITH_ONE_VERSION), "new versions", 30)
    for path in airflow.home.glob("editions-of-*"):
        path.write_text("")
    # This soon after its start, the scheduler may not have shown its guard yet.
    applied = recover(airflow, watchdog, "--rerun=*", "--unguarded")
    return SimpleNamespace(runs=runs, twins=twins, applied=applied)


@pytest.mark.parametrize(("name", "edition"), [("fan_out", "first"), ("inner", "second")])
def test_a_run_moves_to_newer_code_only_if_it_must_and_says_so(airflow, story, name, edition):
    damaged = story.runs[name]
    plan = story.applied.plan_of(damaged)

    assert plan["result"] == "recovered", plan["detail"]
    damaged.assert_is_like(story.twins[twin_of(damaged.story)], plan["reruns"])
    editions = airflow.home / f"editions-of-{damaged.run.dag_id}"
    assert set(editions.read_text().split()) == {edition}
    is_announced = any("The run moves to the DAG's latest" in each for each in plan["cautions"])
    assert is_announced == (edition == "second")


def test_a_pinned_run_with_no_row_left_is_refused(story):
    """Airflow restores it only through a clear, and there is no row to clear."""
    damaged = story.runs["only_task"]
    plan = story.applied.plan_of(damaged)

    assert plan["result"] == "refused"
    assert "new run" in plan["refused"]
    damaged.assert_untouched()
