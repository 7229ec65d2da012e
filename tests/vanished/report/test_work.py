"""When a row is back, whether its work and what depends on it are settled."""

import pytest

from tests.support.airflow_db import shaped
from ti_watchdog.metadb.dag_runs import RunRef
from ti_watchdog.recovery.damaged_run import read_case
from ti_watchdog.vanished.model import Key
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.report.work import Works


def judged(watch, run, *key):
    ref = RunRef(run.id, run.dag_id, run.run_id)
    state = Works(read_case(watch.database, CaseReader(watch.settings), ref)).of(Key(*key))
    return state.work, sorted(map(str, state.to_redo))


@pytest.mark.parametrize(
    ("story", "work", "to_redo"),
    [
        ("", "running", []),
        ("child=success", "running", ["child"]),
        ("back=success", "running", []),
        ("back=success child=success end", "done", []),
        ("child=success back=success", "children_not_rerun", ["child"]),
        ("back=success end", "children_not_rerun", ["child"]),
        ("back=failed child=upstream_failed end", "failed", ["back"]),
        ("back=success child=failed end", "failed", ["child"]),
        ("child=upstream_failed back=success end", "children_not_rerun", ["child"]),
        ("back=running back=skipped child=skipped end", "done", []),
        ("end", "failed", ["back", "child"]),
        # Skipped by a mark before the run started again, or by a branch since.
        ("child=skipped end again back=success end", "children_not_rerun", ["child"]),
        ("end again child=skipped back=success end", "done", []),
    ],
)
def test_the_work_by_what_has_happened_in_which_order(stage, story, work, to_redo):
    airflow, watch = stage()
    airflow.publish("dag", shaped(airflow, "back child"))
    run = airflow.start_run("dag")
    for event in story.split():
        if "=" in event:
            run.set(*event.split("="))
        else:
            {"end": run.finish, "again": run.requeue}[event]()

    assert judged(watch, run, "back") == (work, to_redo)


def test_in_a_mapped_group_only_the_same_index_has_to_run_again(stage):
    airflow, watch = stage()
    run = airflow.start_run("grouped")
    run.produce("make", 3)
    run.expand("group.first", 3)
    run.expand("group.second", 3)
    run.succeed("group.second", "publish", "group.first")

    assert judged(watch, run, "group.first", 1)[1] == ["group.second[1]", "publish"]
