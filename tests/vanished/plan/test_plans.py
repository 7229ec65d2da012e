"""Which steps a run's plan has. `make e2e` shows that Airflow answers them so."""

import functools
import json

import pytest

from tests.support.airflow_db import with_task, without_task
from tests.support.plans import (
    FAILED_ONLY,
    LATEST,
    LIMITED,
    RELEASES,
    SETUP,
    STAGED,
    TEARDOWN,
    brief_plan,
    lose_and_finish,
    lose_the_middle,
    others_in,
    pasted,
    plan_of,
    start,
    steps_of,
)


@pytest.fixture
def stage(stage):
    """The planner sends no SQL, so the server makes no difference here."""
    return functools.partial(stage, flavor="sqlite")


@pytest.fixture(autouse=True)
def _no_state_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


def start_group(airflow):
    run = airflow.start_run("grouped")
    run.produce("make", 3)
    run.expand("fixed.only", 2)
    run.expand("group.first", 3)
    run.expand("group.second", 3)
    return run


@pytest.mark.parametrize(
    ("release", "steps"),
    [
        ("2.11.2", ["create_rows", "mark_run queued"]),
        ("3.1.7", [f"clear child {LATEST}"]),
        ("3.4.1", [f"clear child {LATEST}"]),
    ],
)
def test_a_failed_run_is_mended_without_running_any_other_task_again(stage, release, steps):
    airflow, _ = stage(release=release)
    lose_the_middle(airflow).finish("failed")

    plan = plan_of(airflow)
    assert (steps_of(plan), plan["reruns"], plan["first_runs"]) == (steps, ["victim"], ["child"])


@pytest.mark.parametrize(
    ("release", "exactly", "steps"),
    [
        ("3.3.1", None, ["await_end", f"clear child {LATEST}"]),
        ("3.4.1", "3.4.0", [f"clear child {LATEST}"]),
        ("3.4.1", None, [f"clear child {LATEST}"]),
    ],
)
def test_an_active_run_is_waited_for_only_before_3_4(stage, release, exactly, steps):
    airflow, _ = stage(release=release)
    lose_the_middle(airflow)

    settings = {"airflow.release": exactly} if exactly else {}
    assert brief_plan(airflow, **settings) == (steps, [])


@pytest.mark.parametrize(
    ("release", "steps"),
    [
        ("2.11.2", ["create_rows"]),
        ("3.3.1", ["mark_run failed", f"clear child victim {LATEST}"]),
        ("3.4.1", [f"clear child {LATEST}"]),
    ],
)
def test_a_stranded_run_is_marked_failed_only_where_it_must_be(stage, release, steps):
    airflow, _ = stage(release=release)
    lose_the_middle(airflow, child=LIMITED)

    assert brief_plan(airflow) == (steps, [])


@pytest.mark.parametrize("release", ["3.1.7", "3.3.1"])
def test_a_stranded_run_is_ended_without_tearing_down_or_setting_up_again(stage, release):
    airflow, _ = stage(release=release)
    lose_the_middle(airflow, "child down", "first down", first=SETUP, child=LIMITED, down=TEARDOWN)

    ending = ["mark_row skipped", "mark_run failed", f"clear child down first victim {LATEST}"]
    steps = ["pause", "await_scheduler", *ending, "mark_row success", "unpause"]
    assert brief_plan(airflow) == (steps, [])


def test_a_task_that_was_skipped_meanwhile_is_cleared(stage):
    airflow, _ = stage(release="2.11.2")
    run = lose_the_middle(airflow, child=LIMITED)
    run.mark("child", "skipped")
    run.finish("failed")

    assert brief_plan(airflow) == (["create_rows", "clear child"], [])


@pytest.mark.parametrize(
    ("release", "steps"),
    [
        ("2.11.2", [f"clear last {STAGED}", "mark_row failed", f"clear job {FAILED_ONLY}"]),
        ("3.0.6", [f"clear last {STAGED}", "clear job[0]"]),
        ("3.1.7", [f"clear last {STAGED}", "clear job[0]"]),
        ("3.3.1", ["clear job[0] last"]),
    ],
)
def test_one_sibling_brings_an_index_back(stage, release, steps):
    """Beside another task, 3.0 and 3.1.0 would take the index for its whole task."""
    airflow, _ = stage(release=release)
    lose_and_finish(start(airflow, "job last", mapped=["job"]), ("job", 1))

    assert brief_plan(airflow) == (steps, ["job[0]", "last"])


def test_airflow_2_announces_the_other_failed_indexes(stage):
    airflow, _ = stage(release="2.11.2")
    run = start(airflow, "job", mapped=["job"])
    run.set("job", "failed", 2)
    lose_and_finish(run, ("job", 1))

    assert brief_plan(airflow) == ([f"clear job {FAILED_ONLY}"], ["job[2]"])


def test_airflow_2_marks_no_index_when_that_would_clear_a_failed_task_too(stage):
    airflow, _ = stage(release="2.11.2")
    run = start(airflow, "job eager", mapped=["job"], eager={"trigger_rule": "always"})
    run.set("eager", "failed")
    lose_and_finish(run, ("job", 1))

    assert brief_plan(airflow) == (["clear job"], ["job"])


@pytest.mark.parametrize("release", RELEASES)
def test_setup_and_teardown_run_again_around_a_lost_index(stage, release):
    airflow, _ = stage(release=release)
    run = start(airflow, "up job down", "up down", mapped=["job"], up=SETUP, down=TEARDOWN)
    lose_and_finish(run, ("job", 1))

    job = "job" if "3" < release < "3.2" else "job[0]"
    plan = plan_of(airflow, "--rerun", "job")
    assert others_in(plan) == ["down", job, "up"]
    assert [each["task_id"] for each in plan["needs_choice"]] == ["up"]
    # Were the teardown cleared first, a stop would leave no sign that the resource is gone.
    assert "up" in steps_of(plan)[0].split()
    assert "Setup and teardown run again around the lost work: down, up." in plan["cautions"]


def test_a_teardown_waits_for_everything_that_runs_again(stage):
    """`side` is cleared for the teardown's sake: it lies between `child` and `down`."""
    airflow, _ = stage(release="3.2.0")
    chains = "job child side down", "up child", "up down", "up other down"
    run = start(airflow, *chains, mapped=["job"], up=SETUP, down=TEARDOWN)
    lose_and_finish(run, ("job", 1))

    assert others_in(plan_of(airflow)) == ["child", "down", "job[0]", "side", "up"]


@pytest.mark.parametrize("release", ["3.1.7", "3.3.1"])
def test_a_resource_that_is_still_up_is_not_set_up_again(stage, release):
    airflow, _ = stage(release=release)
    run = lose_the_middle(airflow, "child down", "first down", first=SETUP, down=TEARDOWN)
    run.finish("failed")

    assert brief_plan(airflow) == ([f"clear down {LATEST}"], [])


def test_no_clear_races_a_teardown_in_an_active_run(stage):
    airflow, _ = stage(release="3.4.1")
    run = start(airflow, "up job down", "up down", mapped=["job"], up=SETUP, down=TEARDOWN)
    run.succeed("up")
    run.cascade("job", 1)
    run.succeed("job")

    assert steps_of(plan_of(airflow)) == ["await_end", "clear down job[0] up"]


@pytest.mark.parametrize(
    ("release", "first", "then"),
    [
        (
            "2.11.2",
            ["mark_row failed", f"clear group.first {FAILED_ONLY}"],
            ["group.second publish"],
        ),
        (
            "3.0.6",
            [f"clear group.second[0] {STAGED}", "clear group.first[0]"],
            ["group.second[1]", "publish"],
        ),
        ("3.3.1", ["clear group.first[0] group.second[0]"], ["group.second[1] publish"]),
    ],
)
def test_a_mapped_groups_children_are_cleared_once_the_index_is_back(stage, release, first, then):
    airflow, _ = stage(release=release)
    lose_and_finish(start_group(airflow), ("group.first", 1))

    second = ["group.second"] if release < "3" else ["group.second[0]", "group.second[1]"]
    steps = [*first, "await_rows", *(f"clear {tasks}" for tasks in then), "mark_run queued"]
    assert brief_plan(airflow) == (steps, ["group.first[0]", *second, "publish"])


def test_an_index_below_a_lost_index_is_created_only_after_its_parent_has_run(stage):
    airflow, _ = stage()
    lose_and_finish(start_group(airflow), ("group.first", 1), ("group.second", 1))

    steps = ["clear group.first[0]", "await_end", "clear group.second[0] publish"]
    assert steps_of(plan_of(airflow)) == steps


@pytest.mark.parametrize("release", RELEASES)
def test_an_only_row_comes_back_without_deleting_the_run(stage, release):
    airflow, _ = stage(release=release)
    lose_and_finish(start(airflow, "victim"), "victim")

    steps = ["mark_run success", "clear victim"] if release < "3" else ["mark_run queued"]
    assert brief_plan(airflow) == (steps, [])


def test_one_plan_mends_every_hole(stage):
    airflow, _ = stage()
    run = start(airflow, "first leaf", "job last", "victim last", mapped=["job"])
    lose_and_finish(run, "leaf", "victim", ("job", 2))

    plan = plan_of(airflow)
    assert steps_of(plan) == [f"clear job[0] last {LATEST}"]
    assert (plan["lost"], len(plan["incident_ids"])) == (["job[2]", "leaf", "victim"], 3)


def test_a_child_that_never_waits_for_its_parents_is_left_alone(stage):
    airflow, _ = stage()
    run = start(airflow, "job alert after", mapped=["job"], alert={"trigger_rule": "always"})
    lose_and_finish(run, ("job", 1))

    assert others_in(plan_of(airflow)) == ["job[0]"]


def test_a_pinned_run_keeps_its_code_whatever_the_site_prefers(stage):
    airflow, _ = stage()
    run = start(airflow, "first job", mapped=["job"], columns={"bundle_version": "abc"})
    lose_and_finish(run, ("job", 1))
    airflow.publish("dag", with_task(run.version.document, "added"))

    plan = plan_of(airflow)
    assert plan["steps"][0]["request"]["body"]["run_on_latest_version"] is False
    assert (plan["first_runs"], [text for text in plan["cautions"] if "code" in text]) == ([], [])


@pytest.mark.parametrize("release", ["2.11.2", "3.0.6", "3.3.1"])
def test_newer_code_and_its_new_tasks_are_announced(stage, release):
    airflow, _ = stage(release=release)
    run = lose_and_finish(start(airflow, "first leaf"), "leaf")
    airflow.publish("dag", with_task(run.version.document, "added"))

    plan = plan_of(airflow, "--rerun", "*")
    assert steps_of(plan)[-1] == "mark_run queued"
    assert (plan["refused"], plan["reruns"], plan["first_runs"]) == (None, ["leaf"], ["added"])
    assert [each["task_id"] for each in plan["needs_choice"]] == ["added"]
    assert (
        "The run moves to the DAG's latest version, and so to its newer code." in plan["cautions"]
    )


def test_a_task_that_the_dag_has_dropped_cannot_come_back(stage):
    airflow, _ = stage()
    run = lose_and_finish(start(airflow, "first leaf"), "leaf")
    airflow.publish("dag", without_task(run.version.document, "leaf"))

    assert plan_of(airflow)["refused"].startswith("The DAG no longer has leaf")


@pytest.mark.parametrize("release", ["2.11.2", "3.3.1"])
def test_nor_run_again_once_its_row_is_back(stage, release):
    airflow, watch = stage(release=release)
    run = start(airflow, "first leaf", "first other")
    run.succeed("first")
    run.cascade("leaf")
    watch.poll()
    run.add_rows([("leaf", -1)])
    run.set("leaf", "failed")
    watch.poll()
    airflow.publish("dag", without_task(run.version.document, "leaf"))
    run.adopt_latest_version()
    airflow.publish("dag", with_task(run.version.document, "added"))
    run.cascade("other")
    watch.poll()

    assert watch.lost() == {(run.run_id, "other", -1): "confirmed"}
    (incident,) = (each for each in watch.incidents() if each.task_id == "other")
    assert incident.evidence["recovery"]["steps"][0]["text"].startswith(
        "The DAG no longer has leaf"
    )


def test_a_pinned_run_of_3_0_needs_a_person(stage):
    airflow, _ = stage(release="3.0.6")
    lose_and_finish(start(airflow, "first leaf", columns={"bundle_version": "abc"}), "leaf")

    plan = plan_of(airflow)
    assert plan["steps"] == []
    assert "tied to a version of its DAG bundle" in plan["refused"]


def test_a_backfill_of_airflow_2_is_not_left_queued_for_good(stage):
    airflow, _ = stage(release="2.11.2")
    lose_and_finish(start(airflow, "first leaf", columns={"run_type": "backfill"}), "leaf")

    assert "does not run a backfill's tasks" in plan_of(airflow)["refused"]


def test_a_loop_that_went_on_without_its_parent_needs_a_person(stage):
    airflow, _ = stage(release="3.4.1")
    airflow.start_loop("run", passes=2)
    airflow.sql("DELETE FROM task_instance WHERE task_id = 'extract'")
    airflow.sql("UPDATE task_instance SET state = 'success'")

    assert "a task in a loop: body." in plan_of(airflow)["refused"]


def test_a_teardown_that_lost_only_its_record_has_torn_down(stage):
    airflow, _ = stage(release="3.2.0")
    run = start(airflow, "up job down", "up down", mapped=["job"], up=SETUP, down=TEARDOWN)
    lose_and_finish(run, ("job", 1)).delete_row("down")

    assert others_in(plan_of(airflow)) == ["down", "job[0]", "up"]


def test_no_plan_clears_its_way_into_another_dag(stage):
    airflow, _ = stage(release="2.11.2")
    marker = {"_task_type": "ExternalTaskMarker"}
    lose_and_finish(start(airflow, "job marker", mapped=["job"], marker=marker), ("job", 1))

    assert "Clearing marker would clear tasks of another DAG" in plan_of(airflow)["refused"]


@pytest.mark.parametrize(
    ("release", "exactly", "caution"),
    [
        ("3.3.1", "3.3.2", None),
        ("3.3.1", "3.3.0", "These steps have not been run on Airflow 3.3.0."),
        ("3.2.0", None, "These steps have not been run on Airflow 3.2.0 or later, before 3.3.0."),
    ],
)
def test_a_plan_says_if_it_has_not_been_run_on_the_release(stage, release, exactly, caution):
    airflow, _ = stage(release=release)
    lose_and_finish(start(airflow, "job", mapped=["job"]), ("job", 1))

    cautions = plan_of(airflow, **({"airflow.release": exactly} if exactly else {}))["cautions"]
    assert [each for each in cautions if "been run" in each] == ([caution] if caution else [])


@pytest.mark.parametrize("release", ["2.11.2", "3.0.6", "3.3.1"])
def test_the_curl_lines_make_the_requests_of_the_plan(stage, release, tmp_path):
    airflow, watch = stage(release=release)
    lose_and_finish(start(airflow, "job last", mapped=["job"]), ("job", 1))
    watch.poll("audit", "vanished")

    made = [
        {"method": call[3], "path": call[4], "body": json.loads(call[-1])}
        for call in pasted(watch.only(), tmp_path)
    ]
    assert made == [step["request"] for step in plan_of(airflow)["steps"]]
    assert ("basic_auth" in watch.cli("show", watch.only().id)) == (release < "3")


@pytest.mark.slow
def test_the_commands_for_a_chain_of_5000_tasks_fit_in_an_argument(stage, tmp_path):
    airflow, watch = stage()
    names = [f"load_one_partition_of_the_table_{number:04}" for number in range(5000)]
    run = start(airflow, " ".join(["job", *names]), mapped=["job"])
    run.cascade("job", 1)
    airflow.sql("UPDATE task_instance SET state = 'success'")
    run.finish()
    watch.poll("audit", "vanished")

    bodies = [json.loads(call[-1]) for call in pasted(watch.only(), tmp_path)]
    assert sorted(str(each) for body in bodies for each in body["task_ids"]) == [
        "['job', 0]",
        *names,
    ]
    assert [body["reset_dag_runs"] for body in bodies] == [False] * (len(bodies) - 1) + [True]


@pytest.mark.parametrize("release", ["3.3.1", "3.4.1"])
def test_in_a_large_dag_only_one_row_is_cleared_on_the_latest_version(stage, release):
    """For each such row Airflow reads the whole DAG anew, which takes minutes."""
    airflow, _ = stage(release=release)
    names = [f"t{number:03}" for number in range(200)]
    start(airflow, " ".join(["victim", *names]), t000=LIMITED).cascade("victim")
    if release > "3.4":
        airflow.sql("UPDATE task_instance SET state = 'success'")

    rest, top = f"clear {' '.join(names[1:])}", f"clear t000 {LATEST}"
    stranded = ["mark_run failed", f"{rest} victim {STAGED}", top]
    assert steps_of(plan_of(airflow)) == ([top, rest] if release > "3.4" else stranded)


def test_airflow_3_0_gives_no_command_that_would_repeat_work_before_the_dag_has_changed(stage):
    airflow, _ = stage(release="3.0.6")
    lose_and_finish(start(airflow, "victim last", "job last", mapped=["job"]), "victim")

    plan = plan_of(airflow)
    assert plan["steps"] == []
    assert "Publish a changed DAG" in plan["refused"]
