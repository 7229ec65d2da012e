"""Runs the example DAGs that an installed Airflow ships, each at least once."""

import json
import shutil
from datetime import UTC, datetime

from tests.e2e import serialized
from tests.e2e.sites import BRISK
from tests.e2e.stack import DAGS, Run, Stack
from tests.support.cleanups import with_guard

SETTINGS = {
    "core__dags_are_paused_at_creation": True,
    "core__load_examples": True,
    "core__parallelism": 10,
    "scheduler__catchup_by_default": False,
    # Some examples serialize differently at each parse, which the watchdog must meet.
    "dag_processor__min_file_process_interval": 60,
    "scheduler__min_file_process_interval": 60,
}
# The two examples for Kubernetes define no DAG, as its client is not installed.
NEED_THE_NETWORK = {
    "example_analytics": "reads from S3",
    "example_dag_decorator": "asks a web service for its address",
    "example_retry_policy": "calls api.example.com",
    "tutorial_objectstorage": "calls a weather service and writes to S3",
}
# No name says this: Airflow 2's examples have such tasks only where `virtualenv` is installed.
BUILDS_A_VIRTUALENV = "builds a virtualenv from PyPI"
REQUIRED_PARAMS = {"example_params_ui_tutorial": {"required_field": "ten letters or more"}}
PATIENCE_SECONDS = 900

SUBDAGS = "SELECT dag_id FROM dag WHERE is_subdag"
PAUSED = "SELECT dag_id FROM dag WHERE is_paused"
DUE_AGAIN = "SELECT dag_id FROM dag WHERE next_dagrun_create_after IS NOT NULL"
RUNS = "SELECT dag_id, state FROM dag_run"
# Its timeout of a second does not count while it is deferred.
WAITS_AN_HOUR = "timeout_after_second_date_in_the_future_async"
IS_DEFERRED = (
    "SELECT dag_id, run_id FROM task_instance WHERE task_id = :task AND state = 'deferred'"
)
QUESTIONS = """
SELECT dag_id, run_id, task_id, options, defaults, params
FROM hitl_detail JOIN task_instance ti ON ti.id = ti_id
WHERE responded_at IS NULL AND state IN ('awaiting_input', 'deferred')
"""


def airflow_with_examples(release, home, database, **settings):
    """With the guard, so that Airflow itself loses no row."""
    for folder in ("config", "scratch"):
        (home / folder).mkdir()
    shutil.copy(DAGS / "example_policy.py", home / "config" / "airflow_local_settings.py")
    airflow = Stack(release, with_guard(home), database, [], **BRISK | SETTINGS | settings)
    airflow.env["TMPDIR"] = str(home / "scratch")
    # Before the DAG processor starts, as the two can deadlock.
    airflow.cli("db", "migrate")
    airflow.cli("dags", "reserialize")
    return airflow


def reason_to_leave_out(dag_id, dag):
    if any("Virtualenv" in serialized.type_of(task) for task in serialized.tasks(dag).values()):
        return BUILDS_A_VIRTUALENV
    return NEED_THE_NETWORK.get(dag_id)


class Examples:
    def __init__(self, airflow):
        self._airflow = airflow
        self._dags = serialized.newest_dags(airflow.database)
        reasons = {dag_id: reason_to_leave_out(dag_id, dag) for dag_id, dag in self._dags.items()}
        self.left_out = {dag_id: reason for dag_id, reason in reasons.items() if reason}
        # A SubDAG is serialized inside its parent, which starts it.
        self._subdags = self._ids(SUBDAGS) if airflow.is_airflow_2 else set()
        self.chosen = (self._dags.keys() - self.left_out.keys()) | self._subdags

    def run(self):
        airflow = self._airflow
        own = self.chosen - self._subdags
        assert self._naming_shared_files(own) == []
        airflow.cli("connections", "add", "fs_default", "--conn-type", "fs")
        for dag_id in sorted(self.chosen):
            self._set_paused(dag_id, False)
        self._trigger(dag_id for dag_id in own if self._has_no_schedule(dag_id))
        self._finish(own)
        # Those that neither their schedule nor another example has started.
        self._trigger(own - self._ids(RUNS))
        self._finish(own)

    def _naming_shared_files(self, dag_ids):
        """Examples delete files in /tmp, unless the policy has moved them."""

        def names_one(dag):
            text = json.dumps([dag["tasks"], dag.get("timetable")])
            return "/tmp/" in text.replace(str(self._airflow.home), "")

        return [dag_id for dag_id in dag_ids if names_one(self._dags[dag_id])]

    def _has_no_schedule(self, dag_id):
        dag = self._dags[dag_id]
        if "timetable" in dag:
            return dag["timetable"]["__type"].endswith(("NullTimetable", "PartitionedAtRuntime"))
        return dag["schedule_interval"] is None

    def _trigger(self, dag_ids):
        for dag_id in sorted(dag_ids):
            self._airflow.api(
                "POST",
                f"dags/{dag_id}/dagRuns",
                dag_run_id="by_hand",
                logical_date=datetime.now(UTC).isoformat(),
                conf=REQUIRED_PARAMS.get(dag_id, {}),
            )

    def _finish(self, own):
        """Wait until no run is active, and let no schedule start run after run."""

        def is_quiet():
            self._answer_questions()
            self._skip_the_long_wait()
            runs = [run for run in self._airflow.query(RUNS) if run.dag_id in own]
            active = {run.dag_id for run in runs if run.state in ("queued", "running")}
            done = ({run.dag_id for run in runs} & self._ids(DUE_AGAIN)) - active
            paused = self._ids(PAUSED) & own
            for dag_id in paused ^ done:
                self._set_paused(dag_id, dag_id in done)
            return not active and paused == done

        self._airflow.wait(is_quiet, "the examples to end", PATIENCE_SECONDS)

    def _answer_questions(self):
        """Stand in for the person that some examples wait for. A default answers by itself."""
        for asked in () if self._airflow.is_airflow_2 else self._airflow.query(QUESTIONS):
            if not serialized.decode(asked.defaults):
                run = Run(self._airflow, asked.dag_id, asked.run_id)
                self._airflow.api(
                    "PATCH",
                    f"{run.path}/taskInstances/{asked.task_id}/-1/hitlDetails",
                    chosen_options=serialized.decode(asked.options)[:1],
                    params_input=dict.fromkeys(serialized.decode(asked.params), "an answer"),
                )

    def _skip_the_long_wait(self):
        for dag_id, run_id in self._airflow.query(IS_DEFERRED, task=WAITS_AN_HOUR):
            path = f"{Run(self._airflow, dag_id, run_id).path}/taskInstances/{WAITS_AN_HOUR}"
            for_real = {"dry_run": False} if self._airflow.is_airflow_2 else {}
            self._airflow.api("PATCH", path, new_state="skipped", **for_real)

    def _set_paused(self, dag_id, is_paused):
        self._airflow.api("PATCH", f"dags/{dag_id}", is_paused=is_paused)

    def _ids(self, query):
        return {row.dag_id for row in self._airflow.query(query)}
