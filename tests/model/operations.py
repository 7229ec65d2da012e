"""Ordinary operations and losses, chosen at random. Each returns a true value if it was done."""

import random
from functools import partial

from tests.model.truth import MAPPED, RunTruth
from tests.support.airflow_db import FINAL, operators, with_task, without_task

DAGS = ("chain", "limited", "mapped", "literal", "grouped", "rules")
MOST_ACTIVE, MOST_RUNS = 6, 25
RETRIES = 2
SCHEDULABLE = (None, "up_for_retry")
WEIGHTS = {
    "start_run": 5,
    "advance": 60,
    "retry": 4,
    "clear": 4,
    "clear_producer": 1,
    "finish": 8,
    "mark_run": 0.5,
    "delete_run": 1,
    "edit_dag": 1,
    "delete_dag": 0.2,
    "db_clean": 0.6,
    "cascade": 2,
    "delete_row": 1.5,
    "recover": 1.5,
}


class Operations:
    def __init__(self, airflow, seed):
        self.airflow, self.random = airflow, random.Random(seed)
        self.runs = []
        self.truths = []
        """Of every run that there has been."""
        self._edits = 0

    def at_random(self):
        """The name of the operation that was done, if one was."""
        (name,) = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        return name if getattr(self, name)() else None

    def start_run(self):
        if len(self._active()) >= MOST_ACTIVE:
            return False
        if len(self.runs) >= MOST_RUNS:
            self.runs.pop(0).delete()
        dag_id = self._pick(DAGS)
        if dag_id not in self.airflow.versions:
            document = self.airflow.sample(dag_id)
            for fields in operators(document).values():
                fields.get("partial_kwargs", fields)["retries"] = RETRIES
            self.airflow.publish(dag_id, document)
        taken = {run.run_id for run in self.runs if run.dag_id == dag_id}
        # Few names, so that they are shared between DAGs and used again after a delete.
        run = self.airflow.start_run(dag_id, min({f"r{n}" for n in range(MOST_RUNS + 1)} - taken))
        run.truth = RunTruth(run)
        self.runs.append(run)
        self.truths.append(run.truth)
        return True

    def advance(self):
        run = self._pick(self._active())
        key = run and self._pick(k for k, row in run.rows.items() if row.state not in FINAL)
        if not key:
            return False
        (task, index), state = key, run.rows[key].state
        if state in SCHEDULABLE:
            return self._schedule(run, task, index)
        if state == "deferred":
            run.set(task, "scheduled", index)
        elif state == "scheduled":
            run.set(task, "running", index)
            run.truth.ran(key)
        elif self.random.random() < 0.2:
            run.defer(task, index)
        elif task == "make":
            run.produce(task, size := self.random.randrange(5))
            run.truth.produced(size)
        else:
            run.set(task, self._pick(["success"] * 8 + ["failed", "skipped"]), index)
        return True

    def _schedule(self, run, task, index):
        """Only now does the scheduler bring a mapped task's indexes into line with its length."""
        unfinished = {name for (name, _), row in run.rows.items() if row.state not in FINAL}
        parents = (run.version.tasks.get(name, {}) for name in unfinished)
        if any(task in parent.get("downstream_task_ids", ()) for parent in parents):
            return False
        if (run.dag_id, task) in MAPPED:
            if (length := run.truth.length(task)) is None:
                return False
            run.expand(task, length)
            run.truth.note_new_rows()
            if index == -1 or run.rows[task, index].state == "removed":
                return True
        run.set(task, "scheduled", index)
        return True

    def retry(self):
        run = self._pick(self._active())
        key = run and self._pick(
            key
            for key, row in run.rows.items()
            if row.state == "running" and row.try_number <= row.max_tries
        )
        return key and not run.retry(*key)

    def clear(self):
        run = self._pick(self.runs)
        key = run and self._pick(k for k, row in run.rows.items() if row.state != "removed")
        return key and self._clear(run, key)

    def clear_producer(self):
        run = self._pick(run for run in self._active() if run.truth.size is not None)
        if not run or ("make", -1) not in run.rows:
            return False
        self._clear(run, ("make", -1))
        waiting = {task for (task, _), row in run.rows.items() if row.state == "scheduled"}
        if any(MAPPED.get((run.dag_id, task)) == "make" for task in waiting):
            self._overtake(run)
        return True

    def _overtake(self, run):
        """The producer returns another length while its mapped rows still wait for a slot."""
        size = (run.truth.size + 2) % 5
        run.produce("make", size)
        run.truth.ran(("make", -1))
        run.truth.produced(size)

    def _clear(self, run, key):
        run.truth.clearing(key)
        run.clear(*key)
        self._adopt(run)
        return True

    def finish(self):
        run = self._pick(self._active())
        is_done = run and all(row.state in FINAL for row in run.rows.values())
        return is_done and not run.finish(self._pick(["success", "failed"]))

    def mark_run(self):
        if run := self._pick(self._active()):
            self.airflow.together(lambda: self._mark_failed(run))
        return run

    def mark_the_oldest_run(self):
        for run in self._active()[:1]:
            self.airflow.together(partial(self._mark_failed, run))

    def _mark_failed(self, run):
        self.airflow.log("patch_dag_run", **run.name)
        for (task, index), row in run.rows.items():
            if row.state not in FINAL:
                run.mark(
                    task, "failed" if row.state in ("running", "deferred") else "skipped", index
                )
        run.finish("failed")

    def delete_run(self):
        if run := self._pick(self.runs):
            run.delete()
            self.runs.remove(run)
        return run

    def edit_dag(self):
        if not (dag_id := self._pick(self.airflow.versions)):
            return False
        document = self.airflow.versions[dag_id].document
        added = [task for task in operators(document) if task.startswith("added")]
        self._edits += 1
        if added and self.random.random() < 0.6:
            return self._publish(dag_id, without_task(document, self._pick(added)))
        return self._publish(dag_id, with_task(document, f"added_{self._edits}"))

    def _publish(self, dag_id, document):
        self.airflow.publish(dag_id, document, compressed=self.random.random() < 0.5)
        for run in self._active():
            self._adopt(run)
        return True

    def _adopt(self, run):
        if run.version is not self.airflow.versions[run.dag_id]:
            run.adopt_latest_version()
            run.truth.versions.append(run.version)
            run.truth.note_new_rows()

    def delete_dag(self):
        if dag_id := self._pick(self.airflow.versions):
            self.airflow.delete_dag(dag_id)
            self.runs = [run for run in self.runs if run.dag_id != dag_id]
        return dag_id

    def db_clean(self):
        """With a cut-off among the rows of runs that ended before any active one began."""
        limit = min((run.logical_date for run in self._active()), default=self.airflow.now())
        starts = [row.started for run in self.runs for row in run.rows.values() if row.started]
        if not (cut_off := self._pick(start for start in starts if start < limit)):
            return False
        tables = self._pick([("task_instance", "log")] * 3 + [("task_instance",)])
        dag_id = self._pick([None, *DAGS[:3]]) if self.airflow.release >= "3.2" else None
        self.airflow.db_clean(cut_off, tables, dag_id=dag_id)
        for run in self.runs:
            run.truth.cleaned_up(cut_off if dag_id in (None, run.dag_id) else None)
        return True

    def cascade(self):
        run = self._pick(self._active())
        in_flight = ("running", "deferred")
        key = run and self._pick(k for k, row in run.rows.items() if row.state in in_flight)
        return key and self._lose(run, key, run.cascade)

    def delete_row(self):
        run = self._pick(self.runs)
        key = run and self._pick(run.rows)
        return key and self._lose(run, key, run.delete_row)

    def hide_a_loss(self):
        """An idle row goes as another comes."""
        run = self._pick(self._active())
        key = run and self._pick(k for k, row in run.rows.items() if row.state in (None, *FINAL))
        return key and self._add_a_task(run) and self._lose(run, key, run.delete_row)

    def lose_a_quick_row(self):
        """It is made, runs and is lost."""
        if not (run := self._pick(self._active())):
            return False
        key = self._add_a_task(run)
        run.set(key[0], "running")
        run.truth.ran(key)
        return self._lose(run, key, run.cascade)

    def _add_a_task(self, run):
        self._edits += 1
        task = f"added_{self._edits}"
        self._publish(run.dag_id, with_task(self.airflow.versions[run.dag_id].document, task))
        return task, -1

    def _lose(self, run, key, how):
        how(*key)
        run.truth.lose(key)
        return True

    def recover(self):
        """A clear that has Airflow create the rows of tasks that have none."""
        run = self._pick(run for run in self.runs if run.truth.lost)
        holes = run and {task for task, _ in run.truth.lost} - {task for task, _ in run.rows}
        if not holes or not (task := self._pick(sorted(holes & run.version.tasks.keys()))):
            return False
        if sibling := self._pick(k for k, row in run.rows.items() if row.state != "removed"):
            self._clear(run, sibling)
        if task in run.version.tasks and all(task != name for name, _ in run.rows):
            run.add_rows([(task, -1)])
        run.truth.note_new_rows()
        run.truth.is_unwatched_change |= run.state != "running"
        return True

    def _active(self):
        return [run for run in self.runs if run.state == "running"]

    def _pick(self, candidates):
        candidates = list(candidates)
        return self.random.choice(candidates) if candidates else None
