"""Random ordinary operations mixed with losses, against a model of which rows are truly lost."""

import random
from collections import Counter

import pytest

from tests.support.airflow_db import FINAL, operators, with_task, without_task

DAGS = ("chain", "limited", "mapped", "literal", "grouped", "rules")
# Each mapped task's literal length, or its producer.
MAPPED = {
    ("mapped", "wait"): "make",
    ("grouped", "group.first"): "make",
    ("grouped", "group.second"): "make",
    ("grouped", "fixed.only"): 2,
    ("literal", "wait"): 3,
    ("literal", "product"): 6,
    ("literal", "pairs"): 2,
}
MOST_ACTIVE, MOST_RUNS = 6, 25
WEIGHTS = {
    "start_run": 5,
    "advance": 60,
    "retry": 4,
    "clear": 5,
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


class Model:
    """An operation returns a true value if it could be carried out."""

    def __init__(self, airflow, watch, seed):
        self.airflow, self.watch, self.random = airflow, watch, random.Random(seed)
        self.runs = []
        self.ever_lost = set()
        self.is_audit_due = False
        self.edits = 0

    def pick(self, candidates):
        candidates = list(candidates)
        return self.random.choice(candidates) if candidates else None

    def active_run(self):
        return self.pick(run for run in self.runs if run.state == "running")

    def start_run(self):
        if sum(run.state == "running" for run in self.runs) >= MOST_ACTIVE:
            return False
        if len(self.runs) >= MOST_RUNS:
            self.runs.pop(0).delete()
        dag_id = self.pick(DAGS)
        taken = {run.run_id for run in self.runs if run.dag_id == dag_id}
        # Few names, so that they are shared between DAGs and used again after a delete.
        run = self.airflow.start_run(dag_id, min({f"r{n}" for n in range(MOST_RUNS + 1)} - taken))
        run.lost, run.seen, run.logged = set(), set(), set()
        run.size, run.is_pristine, run.is_cleaned = None, True, False
        self.runs.append(run)
        return True

    def advance(self):
        run = self.active_run()
        key = run and self.pick(k for k, row in run.rows.items() if row.state not in FINAL)
        if not key:
            return False
        (task, index), state = key, run.rows[key].state
        tasks = operators(run.version.document)
        unfinished = {name for (name, _), row in run.rows.items() if row.state not in FINAL}
        if state is None and any(
            task in tasks.get(name, {}).get("downstream_task_ids", ()) for name in unfinished
        ):
            return False
        source = MAPPED.get((run.dag_id, task))
        if source and state is None:
            is_ready = (
                source != "make" or getattr(run.rows.get(("make", -1)), "state", 0) == "success"
            )
            size = run.size if source == "make" else source
            if not is_ready or (index == -1 and size is None):
                return False
            if index == -1 or size:
                self.expand(run, task, size)
            if index == -1 or run.rows[key].state:
                return True
        if state in (None, "up_for_retry", "deferred"):
            run.set(task, "scheduled", index)
        elif state == "scheduled":
            run.set(task, "running", index)
            run.logged.add(key)
        elif self.random.random() < 0.2:
            run.defer(task, index)
        elif task == "make":
            run.size = self.random.randrange(5)
            run.produce(task, run.size)
        else:
            run.set(task, self.pick(["success"] * 8 + ["failed", "skipped"]), index)
        return True

    def expand(self, run, task, size):
        """This is also how the scheduler brings back a lost index."""
        run.expand(task, size)
        run.lost -= run.rows.keys()

    def retry(self):
        run = self.active_run()
        key = run and self.pick(k for k, row in run.rows.items() if row.state == "running")
        return key and not run.retry(*key)

    def clear(self):
        run = self.pick(run for run in self.runs if not run.is_cleaned)
        key = run and self.pick(k for k, row in run.rows.items() if row.state != "removed")
        if not key:
            return False
        run.is_pristine &= key[0] != "make" and not self.airflow.is_2
        self.reopen(run, key)
        self.adopt(run)
        return True

    def reopen(self, run, key):
        if self.airflow.is_2 and run.state != "running":
            run.logged.clear()  # Its earlier events can no longer be told from a namesake's.
        run.clear(*key)

    def finish(self):
        run = self.active_run()
        is_done = run and all(row.state in FINAL for row in run.rows.values())
        return is_done and not run.finish(self.pick(["success", "failed"]))

    def mark_run(self):
        if run := self.active_run():
            self.airflow.log("patch_dag_run", **run.name)
            run.finish("failed")
        return run

    def delete_run(self):
        if run := self.pick(self.runs):
            run.delete()
            self.runs.remove(run)
        return run

    def edit_dag(self):
        dag_id = self.pick(self.airflow.versions)
        if not dag_id:
            return False
        if self.airflow.is_2:
            self.verify()  # Else a lost task that leaves the DAG passes for the SLA check's work.
        document = self.airflow.versions[dag_id].document
        added = [task for task in operators(document) if task.startswith("added")]
        self.edits += 1
        if added and self.random.random() < 0.6:
            document = without_task(document, self.pick(added))
        else:
            document = with_task(document, f"added_{self.edits}")
        self.airflow.publish(dag_id, document, compressed=self.random.random() < 0.5)
        for run in self.runs:
            if run.dag_id == dag_id:
                run.is_pristine &= not self.airflow.is_2
                if run.state == "running":
                    self.adopt(run)
        return True

    def adopt(self, run):
        if run.version is not self.airflow.versions[run.dag_id]:
            run.is_pristine = False
            run.adopt_latest_version()
            back = {key for key in run.lost if (key[0], -1) in run.rows}
            run.lost -= back

    def delete_dag(self):
        if dag_id := self.pick(self.airflow.versions):
            self.airflow.delete_dag(dag_id)
            self.runs = [run for run in self.runs if run.dag_id != dag_id]
        return dag_id

    def db_clean(self):
        """With a cut-off among the rows of runs that ended before any active one began."""
        self.verify()
        limit = min((run.logical_date for run in self.runs if run.state == "running"), default=None)
        starts = [row.started for run in self.runs for row in run.rows.values() if row.started]
        cut_off = self.pick(start for start in starts if limit is None or start < limit)
        if not cut_off:
            return False
        self.airflow.db_clean(cut_off, ("task_instance", "log"))
        for run in self.runs:
            run.is_cleaned |= run.state != "running"
            run.logged.clear()
            run.rows = {k: r for k, r in run.rows.items() if not r.started or r.started >= cut_off}
        self.is_audit_due = True
        return True

    def cascade(self):
        run = self.active_run()
        in_flight = ("running", "deferred")
        key = run and self.pick(k for k, row in run.rows.items() if row.state in in_flight)
        return key and self.lose(run, key, run.cascade)

    def delete_row(self):
        run = self.pick(run for run in self.runs if not run.is_cleaned)
        key = run and self.pick(run.rows)
        return key and self.lose(run, key, run.delete_row)

    def lose(self, run, key, how):
        """Only losses that leave a trace: docs/detection.md lists those that do not."""
        is_current = key[0] in operators(self.airflow.versions[run.dag_id].document)
        has_log = not "3" < self.airflow.release < "3.2"
        siblings = sum(task == key[0] for task, _ in run.rows) - 1
        is_in_structure = run.is_pristine and (siblings or (run.dag_id, key[0]) not in MAPPED)
        is_seen = key in run.seen and run.state == "running" and (siblings or key[1] != 0)
        is_traceable = is_seen or is_in_structure or (has_log and key in run.logged)
        if not is_current or not is_traceable:
            return False
        is_placeholder = key[1] == -1 and (run.dag_id, key[0]) in MAPPED
        if is_placeholder and not is_seen:
            self.verify()  # Else it passes for the indexes that it has just replaced.
        how(*key)
        run.lost.add(key)
        self.ever_lost.add((run.id, run.dag_id, run.run_id, *key))
        changes_fingerprint = is_seen or (is_in_structure and (siblings, key[1]) != (1, 1))
        self.is_audit_due |= run.state != "running" or not changes_fingerprint
        if is_placeholder:
            self.verify()  # Once its length is known, a placeholder passes for its indexes.
        return True

    def recover(self):
        run = self.pick(run for run in self.runs if run.lost and not run.is_cleaned)
        key = run and self.pick(sorted(run.lost))
        if not key or key[1] != -1:
            return False
        if sibling := self.pick(run.rows):
            run.is_pristine = False
            self.reopen(run, sibling)
        run.add_rows([key])
        run.lost.remove(key)
        self.is_audit_due |= run.state != "running"
        return True

    def verify(self):
        if self.is_audit_due or self.random.random() < 0.03:
            self.watch.restart()
            self.watch.poll("audit")
        self.watch.poll()
        self.is_audit_due = False
        for run in self.runs:
            run.seen = set(run.rows) if run.state == "running" else set()
        reported = self.watch.store.file.query(
            "SELECT dag_id, run_id, body ->> 'task_id', body ->> 'map_index', confidence"
            " FROM incidents WHERE status = 'open'"
        )
        truth = [(r.dag_id, r.run_id, *key, "confirmed") for r in self.runs for key in r.lost]
        assert sorted(map(one_row_form, reported)) == sorted(map(one_row_form, truth))


def one_row_form(loss):
    """A placeholder and the only index of its expansion are the same row."""
    return (*loss[:3], max(loss[3], 0), *loss[4:])


FULL_SIZES = {
    ("mysql-8.0", "3.3.1"): 10_000,
    ("postgresql", "3.1.7"): 2_000,
    ("sqlite", "2.11.2"): 3_000,
    ("sqlite", "3.4.1"): 3_000,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "release", "operations"),
    [
        *(pytest.param(*site, n, marks=pytest.mark.full_size) for site, n in FULL_SIZES.items()),
        *((*site, 1_000) for site in FULL_SIZES),
    ],
)
def test_every_loss_is_found_and_nothing_else(stage, flavor, release, operations):
    airflow, watch = stage(flavor, release)
    model = Model(airflow, watch, seed=1)
    done = Counter()
    model.verify()
    while done.total() < operations:
        (name,) = model.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        if getattr(model, name)():
            done[name] += 1
            if model.random.random() < 0.15:
                model.verify()
    model.verify()

    ever_reported = {
        one_row_form((each.evidence["run"]["id"], each.dag_id, each.task_id, each.map_index))
        for each in watch.incidents()
    }
    assert ever_reported <= {one_row_form((r, d, t, i)) for r, d, _, t, i in model.ever_lost}
    assert len(ever_reported) > operations / 100
    assert done.keys() == WEIGHTS.keys()
    assert watch.counter("database_rewinds_total") == {}
