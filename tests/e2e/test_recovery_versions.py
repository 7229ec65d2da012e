"""With a versioned bundle and `rerun_with_latest_version`, new code runs only if announced."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.e2e.damage import SHAPES, damage
from tests.e2e.recover import recover
from tests.e2e.sites import SITES
from tests.e2e.stack import DAGS, WITH_ONE_VERSION

POLL_INTERVAL = "500ms"
BUNDLES = [{"name": "editions", "classpath": "editions.Editions", "kwargs": {}}]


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
    with SITES["3.3.1"].start(home, ["pinned.py"], **settings) as stack:
        yield stack


@pytest.fixture(scope="module")
def story(airflow, watchdog):
    names = ("middle_index", "inner", "only_row")
    runs = damage(airflow, [watchdog], {name: (SHAPES[name], name) for name in names})
    airflow.set_knob("edition", "second")
    # Airflow overwrites a version that no row names.
    airflow.wait(lambda: airflow.query(WITH_ONE_VERSION) == [("only_task",)], "new versions", 30)
    for path in airflow.home.glob("editions-of-*"):
        path.write_text("")
    return SimpleNamespace(runs=runs, applied=recover(airflow, watchdog))


@pytest.mark.parametrize(("name", "edition"), [("middle_index", "first"), ("inner", "second")])
def test_a_run_moves_to_newer_code_only_if_it_must_and_says_so(airflow, story, name, edition):
    damaged = story.runs[name]
    plan = story.applied.plan_of(damaged)

    assert plan["result"] == "recovered", plan
    damaged.assert_recovered(plan["reruns"])
    editions = airflow.home / f"editions-of-{damaged.run.dag_id}"
    assert set(editions.read_text().split()) == {edition}
    is_announced = any("The run moves to the DAG's latest" in each for each in plan["cautions"])
    assert is_announced == (edition == "second")


def test_a_pinned_run_with_no_row_left_is_refused(story):
    """Airflow restores it only through a clear, and there is no row to clear."""
    damaged = story.runs["only_row"]
    plan = story.applied.plan_of(damaged)

    assert plan["result"] == "refused"
    assert "new run" in plan["refused"]
    damaged.assert_untouched()
