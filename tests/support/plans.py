"""Damaged runs of a given shape, and their plans in a form that is short enough to compare."""

import json
import subprocess

from tests.support.airflow_db import shaped
from tests.support.daemon import invoke

SETUP, TEARDOWN = {"is_setup": True}, {"is_teardown": True}
LIMITED = {"max_active_tis_per_dag": 1}
LATEST, STAGED, FAILED_ONLY = "on the latest version", "without a start", "what has failed"
RELEASES = ["2.7.3", "2.11.2", "3.0.6", "3.1.7", "3.2.0", "3.3.1", "3.4.1"]


def plan_of(airflow, *options, **settings):
    url = airflow.database.reader_url
    result = invoke("recover", url, "--format", "json", *options, settings=settings)
    assert result.exit_code == 1, result.output
    (plan,) = json.loads(result.stdout)
    assert "SECRET" not in result.output
    return plan


def steps_of(plan):
    def brief(step):
        body = step["request"] and step["request"]["body"]
        if step["action"] != "clear":
            state = (
                body and not body.get("dry_run") and (body.get("state") or body.get("new_state"))
            )
            return f"{step['action']} {state}" if state else step["action"]
        options = {
            LATEST: body.get("run_on_latest_version"),
            STAGED: not body["reset_dag_runs"],
            FAILED_ONLY: body["only_failed"],
        }
        names = (
            each if isinstance(each, str) else "{}[{}]".format(*each) for each in body["task_ids"]
        )
        return " ".join(["clear", *sorted(names), *filter(options.get, options)])

    return [brief(step) for step in plan["steps"]]


def others_in(plan):
    """What runs again beside the lost rows."""
    return [name for name in plan["reruns"] if name not in plan["lost"]]


def brief_plan(airflow, *options, **settings):
    plan = plan_of(airflow, *options, **settings)
    return steps_of(plan), others_in(plan)


def start(airflow, *chains, mapped=(), columns=(), **fields):
    airflow.publish("dag", shaped(airflow, *chains, mapped=mapped, **fields))
    run = airflow.start_run("dag", "run", **dict(columns))
    for task in mapped:
        run.expand(task, 3)
    return run


def lose_and_finish(run, *keys):
    for key in keys:
        run.cascade(*key) if isinstance(key, tuple) else run.cascade(key)
    run.succeed()
    run.finish()
    return run


def lose_the_middle(airflow, *more, **fields):
    run = start(airflow, "first victim child", *more, **fields)
    run.succeed("first")
    run.cascade("victim")
    return run


def pasted(incident, folder, choice="rerun"):
    """The arguments of each curl call that the incident's commands make, one shell for each."""
    fake = 'curl() { printf "%s\\0" "$@" >> calls; printf "\\001" >> calls; }; sleep() { :; }; '
    for step in incident.evidence["recovery"]["steps"]:
        if step["command"]:
            subprocess.run(
                ["sh", "-ec", f"CHOICE={choice}; {fake}{step['command']}"], cwd=folder, check=True
            )
    return [call.split("\0")[:-1] for call in (folder / "calls").read_text().split("\1")[:-1]]
