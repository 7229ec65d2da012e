"""Which requests an incident's commands make. `make e2e` shows that Airflow answers them so."""

import json
import shlex


def requests_of(incident):
    """`(method, last part of the path, tasks or state asked for)` of each curl command."""
    found = []
    for step in incident.evidence["recovery"]["steps"]:
        for command in step["command"].split(" && ") if step["command"] else ():
            words = shlex.split(command)
            method, url = words[words.index("-X") + 1 :][:2]
            body = json.loads(words[words.index("-d") + 1]) if "-d" in words else {}
            asked = body.get("task_ids") or body.get("state") or body.get("new_state")
            found.append((method, url.rpartition("/")[2], asked))
    return found


def clear(*targets):
    return "POST", "clearTaskInstances", list(targets)


def plan(watch):
    watch.poll("audit", "vanished")
    return requests_of(watch.only()), watch.only().evidence["recovery"]["reruns"]


def lose_the_middle(airflow, dag_id):
    run = airflow.start_run(dag_id, "run")
    run.succeed("extract")
    run.cascade("wait")
    return run


def test_a_failed_run_is_mended_through_a_task_that_never_ran(stage):
    airflow, watch = stage()
    lose_the_middle(airflow, "chain").finish("failed")

    assert plan(watch) == ([clear("publish")], [])


def test_an_active_run_is_waited_for(stage):
    airflow, watch = stage()
    lose_the_middle(airflow, "chain")

    assert plan(watch) == ([("GET", "wait?interval=5", None), clear("publish")], [])


def test_a_stranded_run_is_marked_failed_first(stage):
    airflow, watch = stage()
    lose_the_middle(airflow, "limited")

    assert plan(watch) == ([("PATCH", "run", "failed"), clear("publish")], [])


def test_a_task_that_was_skipped_meanwhile_is_cleared(stage):
    airflow, watch = stage(release="2.11.2")
    run = lose_the_middle(airflow, "limited")
    run.set("publish", "skipped")
    run.finish("failed")

    marking = ("POST", "updateTaskInstancesState", "success")
    assert plan(watch) == ([marking, clear("publish")], [])


def test_a_mapped_groups_children_are_cleared_once_the_index_is_back(stage):
    airflow, watch = stage()
    run = airflow.start_run("grouped")
    run.produce("make", 2)
    run.expand("fixed.only", 2)
    run.expand("group.first", 2)
    run.expand("group.second", 2)
    run.cascade("group.first", 1)
    run.succeed()
    run.finish()

    assert plan(watch) == (
        [clear(["group.first", 0]), ("GET", "1", None), clear("group.second", "publish")],
        ["group.first[0]", "group.second", "publish"],
    )
