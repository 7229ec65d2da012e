"""The model's operations, with more ways for a run to end, against the incomplete runs reported."""

from collections import Counter, defaultdict
from datetime import timedelta

from tests.model.operations import WEIGHTS, Operations
from tests.support.airflow_db import FINAL, operators, with_task, without_task
from ti_watchdog.incident import Kind

ORDINARY = {"mark_run": 1, "mark_task": 2, "time_out": 5, "pause": 1, "backfill": 1, "edit_dag": 4}
FAULTS = {
    "force_green": 0.7,
    "give_up": 1.5,
    "unparse": 0.7,
    "skip_a_version": 1.5,
    "drop_a_task": 3,
}
TIMEOUT_SECONDS = 45
STEP = timedelta(seconds=3)
AT_WORK = ("running", "deferred", "up_for_retry")
WAITING = (None, "scheduled", "up_for_retry")


class Endings(Operations):
    """Its clock moves on between operations, as only dates tell some endings apart."""

    def __init__(self, airflow, seed):
        super().__init__(airflow, seed)
        airflow.behind = timedelta(days=2)
        self.paused, self.stale = set(), set()
        self.due = []
        """`(run, cause)`, for what the last operation must have reported."""

    def at_random(self):
        self.airflow.behind -= STEP
        self.due, weights = [], WEIGHTS | ORDINARY | FAULTS
        (name,) = self.random.choices(list(weights), list(weights.values()))
        return name if getattr(self, name)() else None

    def may_have(self, run):
        """The causes that are true of it."""
        if run.state == "running":
            return {"dag_gone"} if run.dag_id in self.stale else set()
        if run.state == "failed":
            return {"failed_without_failed_task"} if run.ending == "given up" else set()
        removed = {key for key, row in run.rows.items() if row.state == "removed"}
        absent = run.version.tasks.keys() - {task for task, _ in run.rows}
        is_true = {
            "task_removed_unfinished": removed & run.unfinished_tries,
            "task_never_ran": any(row.state in WAITING for row in run.rows.values()),
            # A row that is lost before it leaves a trace looks the same.
            "task_never_created": absent & (run.never_created | {t for t, _ in run.truth.lost}),
        }
        is_excused = run.ending == "marked" and self.airflow.release != "2.7.3"
        return set() if is_excused else {cause for cause, holds in is_true.items() if holds}

    def start_run(self):
        if "chain" not in self.airflow.versions:
            document = self.airflow.sample("chain")
            document["dag"]["dagrun_timeout"] = TIMEOUT_SECONDS
            for fields in operators(document).values():
                fields["retries"] = 2
            self.airflow.publish("chain", document)
        if not super().start_run():
            return False
        run = self.runs[-1]
        run.ending, run.is_a_backfill, run.started_at = None, False, self.airflow.now()
        run.unfinished_tries, run.cut_short, run.never_created = set(), set(), set()
        return True

    def advance(self):
        was_done = super().advance()
        for run in self._active():
            for key, row in run.rows.items():
                if row.state == "running":
                    run.unfinished_tries.add(key)
                elif row.state in ("success", "skipped"):
                    run.unfinished_tries.discard(key)
        return was_done

    def retry(self):
        run = self._pick(self._active())
        rows = run.rows.items() if run else ()
        key = self._pick(k for k, r in rows if r.state == "running" and r.try_number <= r.max_tries)
        return key and not run.fail_a_try(*key)

    def finish(self):
        """Some are hurried to their end, or few would reach it."""
        if not (run := self._pick(self._active())):
            return False
        unfinished = {key for key, row in run.rows.items() if row.state not in FINAL}
        if unfinished and not (run.cut_short or run.never_created or self.random.random() < 0.1):
            return False
        run.succeed()
        run.unfinished_tries -= unfinished
        run.finish(state := self._pick(["success", "success", "failed"]))
        run.ending = None
        if state == "success" and self._is_plain(run):
            self.due += [(run, "task_removed_unfinished")] * bool(run.cut_short)
            self.due += [(run, "task_never_created")] * bool(
                run.never_created & run.version.tasks.keys()
            )
        return True

    def mark_run(self):
        if run := self._pick(self._active()):
            run.mark_run(self._pick(["success", "failed"]))
            run.ending = "marked"
        return run

    def mark_task(self):
        run = self._pick(self._active())
        key = run and self._pick(k for k, row in run.rows.items() if row.state not in FINAL)
        if key:
            if self.airflow.release != "2.7.3":
                self.airflow.log("patch_task_instance", **run.name, task_id=key[0])
                run.unfinished_tries.discard(key)
            run.mark(key[0], "success", key[1])
        return key

    def time_out(self):
        if run := self._pick(filter(self._is_overdue, self._active())):
            run.time_out()
            run.ending = "timed out"
        return run

    def pause(self):
        return self._switch("is_paused", self.paused)

    def backfill(self):
        """Airflow 2's runs only some tasks, and makes the run green."""
        if not self.start_run():
            return False
        run = self.runs[-1]
        self.airflow.sql("UPDATE dag_run SET run_type = 'backfill' WHERE id = :id", id=run.id)
        if self.airflow.is_2:
            run.finish()
            run.ending, run.is_a_backfill = "marked", True
        return True

    def delete_dag(self):
        dag_id = super().delete_dag()
        self.paused.discard(dag_id)
        self.stale.discard(dag_id)
        return dag_id

    def force_green(self):
        if not (run := self._pick(self._active())):
            return False
        run.finish()
        run.ending = None
        if not run.is_a_backfill and any(row.state in WAITING for row in run.rows.values()):
            self.due.append((run, "task_never_ran"))
        return True

    def give_up(self):
        def is_at_a_standstill(run):
            states = {row.state for row in run.rows.values()}
            may_wait = run.dag_id in ("limited", "rules") or self._is_overdue(run)
            return (
                None in states
                and states <= {None, "success", "skipped", "removed"}
                and not may_wait
            )

        if run := self._pick(filter(is_at_a_standstill, self._active())):
            run.give_up()
            run.ending = "given up"
            self.due += [(run, "failed_without_failed_task")] * self._is_plain(run)
        return run

    def unparse(self):
        column = "is_active" if self.airflow.is_2 else "is_stale"
        if dag_id := self._switch(column, self.stale, is_negated=self.airflow.is_2):
            runs = (run for run in self._active() if run.dag_id == dag_id and not run.is_a_backfill)
            self.due += [(run, "dag_gone") for run in runs if dag_id in self.stale - self.paused]
        return dag_id

    def skip_a_version(self):
        """A clear ties an active run to the latest version, and makes no row for its new task."""
        run = self._pick(run for run in self._active() if len(run.rows) > 1)
        if not run or self.airflow.release < "3.1":
            return False
        task = f"late_{len(self.truths)}_{run.version.number}"
        run.version = self.airflow.publish(run.dag_id, with_task(run.version.document, task))
        run.truth.versions.append(run.version)
        run.never_created.add(task)
        self.airflow.tables.update("dag_run", {"id": run.id}, created_dag_version_id=run.version.id)
        for other in self._active():
            self._adopt(other)
        self.airflow.tables.commit()
        return True

    def drop_a_task(self):
        at_work = [
            (run.dag_id, task)
            for run in self._active()
            for (task, _), row in run.rows.items()
            if row.state in AT_WORK and task.startswith("added")
        ]
        if not at_work:
            return False
        dag_id, task = self._pick(at_work)
        self.airflow.publish(dag_id, without_task(self.airflow.versions[dag_id].document, task))
        for run in self._active():
            self._adopt(run)
        return True

    def _adopt(self, run):
        latest = self.airflow.versions[run.dag_id]
        if run.version is not latest:
            run.never_created.clear()
            leaving = (key for key in run.rows if key[0] not in latest.tasks)
            run.cut_short |= {key for key in leaving if run.rows[key].state in AT_WORK}
        super()._adopt(run)

    def _clear(self, run, key):
        if run.state != "running":
            run.started_at = self.airflow.now()
            run.cut_short.clear()  # It may be taken to have been run again without them.
        return super()._clear(run, key)

    def _is_overdue(self, run):
        age = (self.airflow.now() - run.started_at).total_seconds()
        return run.dag_id == "chain" and age > TIMEOUT_SECONDS - 1

    def _is_plain(self, run):
        """Nothing else has happened to it that could account for what its rows show."""
        return not (run.truth.losses or run.truth.has_met_a_clean_up or run.is_a_backfill)

    def _switch(self, column, switched_on, is_negated=False):
        if dag_id := self._pick(switched_on or self.airflow.versions):
            switched_on ^= {dag_id}
            value = (dag_id in switched_on) != is_negated
            self.airflow.sql(
                f"UPDATE dag SET {column} = :on WHERE dag_id = :id", on=value, id=dag_id
            )
        return dag_id


def try_endings(airflow, watch, seed, operations):
    """Returns how often each operation was done, and each cause had to be reported."""
    model, done, reported = Endings(airflow, seed), Counter(), Counter()
    watch.poll("vanished", "incomplete")
    while done.total() < operations:
        if not (name := model.at_random()):
            continue
        done[name] += 1
        if not (model.due or name in ORDINARY or model.random.random() < 0.1):
            continue
        watch.poll("incomplete", "vanished", "incomplete")
        found = defaultdict(set)
        for each in watch.incidents(Kind.INCOMPLETE, "open"):
            found[each.evidence["run"]["id"], each.dag_id, each.run_id].add(each.cause)
        where = f"after {done.total()} operations, the last of them {name}"
        for run, cause in model.due:
            assert cause in found[run.id, run.dag_id, run.run_id], (
                f"{where}: no {cause} of {run.name}"
            )
            reported[cause] += 1
        for run in model.runs:
            wrong = found.pop((run.id, run.dag_id, run.run_id), set()) - model.may_have(run)
            assert not wrong, f"{where}: {wrong} of {run.name}"
        assert not found, f"{where}: incidents of deleted runs: {dict(found)}"
        if model.random.random() < 0.03:
            watch.restart()
            watch.poll("incomplete")  # At once: what ends in a gap would be dated before it.
    return done, reported
