"""A cluster policy that keeps Airflow's examples brief, inside `$TMPDIR` and from sending mail."""

import os
from datetime import timedelta

LONGEST_WAIT = timedelta(seconds=30)
# Their sensors wait for asset events and a task group that no example provides.
WAIT_IN_VAIN = ("example_asset_sensor", "example_external_task_marker_child")


def _confine(owner, *fields):
    for field in fields:
        value = getattr(owner, field, None)
        private = f"{os.environ['TMPDIR']}/"
        # A DAG can pass through the policy twice.
        if isinstance(value, str) and "/tmp/" in value and private not in value:
            setattr(owner, field, value.replace("/tmp/", private))


def dag_policy(dag):
    assets = getattr(getattr(dag.timetable, "asset_condition", None), "objects", ())
    for asset in assets:
        for watcher in getattr(asset, "watchers", ()):
            _confine(watcher.trigger, "filepath", "directory")


def task_policy(task):
    _confine(task, "bash_command", "filepath")
    if task.email:
        task.email = None
    if hasattr(task, "poke_interval"):
        task.poke_interval = min(task.poke_interval, 5)
    if task.dag_id in WAIT_IN_VAIN and hasattr(task, "poke_interval"):
        task.timeout = LONGEST_WAIT.total_seconds()
    if hasattr(task, "response_timeout") and task.defaults:
        task.response_timeout = min(task.response_timeout or LONGEST_WAIT, LONGEST_WAIT)
