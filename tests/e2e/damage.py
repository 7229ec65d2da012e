"""Runs that have lost chosen rows, and what must be true of them after a recovery."""

import re
import time
from collections import Counter
from typing import NamedTuple

AT_WORK = {"scheduled", "queued", "running"}
# A task that is cleared or restored sooner is failed by the late report on its previous try.
EXECUTOR_LAG_SECONDS = 3
# victim, victim[1]
NAME = re.compile(r"(?P<task>[^\[]+)(?:\[(?P<index>\d+)\])?")


def key_named(name):
    match = NAME.fullmatch(name)
    return match["task"], int(match["index"] or -1)


def keys_named(names):
    return [key_named(name) for name in names.split()]


class Shape(NamedTuple):
    """Rows are named as in `victim[1] last`."""

    dag_id: str
    lost: str
    order: str
    """Rows that the recovery must run, and in this order."""
    outcome: str
    failing: str = ""
    slow: str = ""
    """Rows that stay deferred until they are cleared."""
    lost_next: str = ""
    """Rows that start only because the others are gone, and are then lost too."""


NO_FAILED_TASK = "failed_without_failed_task"
SUCCESS = "silent_success"
SHAPES = {
    "leaf": Shape("leaf", "victim", "victim", SUCCESS),
    "inner": Shape("inner", "victim", "victim child last", NO_FAILED_TASK),
    "stranded": Shape("stranded", "victim", "victim child last", "stranded"),
    "stranded_teardown": Shape("stranded_teardown", "victim", "victim child teardown", "stranded"),
    "middle_index": Shape("mapped", "victim[1]", "victim[1] last", SUCCESS),
    "two_indexes": Shape("mapped", "victim[0] victim[2]", "victim[2] last", SUCCESS),
    "mapped_group": Shape("grouped", "victim[1]", "victim[1] child[1] last", SUCCESS),
    "index_and_its_child": Shape(
        "grouped", "victim[1]", "victim[1] child[1] last", SUCCESS, lost_next="child[1]"
    ),
    "index_torn_down": Shape("mapped_resource", "victim[1]", "setup victim[1] teardown", SUCCESS),
    "task_torn_down": Shape("torn_down", "victim", "setup victim teardown", SUCCESS),
    "task_before_teardown": Shape("plain_resource", "victim", "victim teardown", NO_FAILED_TASK),
    "only_row": Shape("only_task", "victim", "victim", SUCCESS),
    "two_holes": Shape("two_holes", "victim other", "victim last", SUCCESS),
    "among_mapped": Shape("among_mapped", "victim", "victim", SUCCESS),
    "failed_sibling": Shape("failed_sibling", "victim[1]", "victim[1]", "failed", "victim[2]"),
}
BUSY = Shape("busy", "victim", "victim", "run_active", slow="slow")


class Damaged:
    def __init__(self, airflow, shape, run_id):
        self._airflow = airflow
        self.shape = shape
        self._first, self._next = keys_named(shape.lost), keys_named(shape.lost_next)
        self.lost = self._first + self._next
        self._held = self._first + keys_named(shape.slow)
        self.run = airflow.trigger(
            shape.dag_id, run_id, hold=self._held + self._next, fail=keys_named(shape.failing)
        )
        self.keys = [(shape.dag_id, run_id, *key) for key in self.lost]

    @property
    def is_beyond_the_api(self):
        """No request makes 3.0 create the row of a plain task while the run has other rows."""
        has_others = not self.shape.dag_id.startswith("only_task")
        is_plain = "[" not in self.shape.lost
        return self._airflow.release.startswith("3.0") and is_plain and has_others

    def is_only_deferred(self):
        rows = self.run.rows()
        held = {rows.get(key) for key in self._held}
        return held == {"deferred"} and not AT_WORK & set(rows.values())

    def lose_rows(self):
        self.run.hold(self._next)
        # Airflow 3 restores an only row unless it goes just before the verdict on the run.
        is_too_late = len(self.run.rows()) == 1 and not self._airflow.is_airflow_2
        for key in self._first:
            self.run.lose(key, and_succeed=is_too_late)

    def lose_next_rows(self):
        for key in self._next:
            self.run.reaches("deferred", *key).let_go()
            time.sleep(EXECUTOR_LAG_SECONDS)
            self.run.lose(key)

    def is_at_rest(self):
        is_active = self.shape.outcome in ("stranded", "run_active")
        return is_active or self.run.state() in ("success", "failed")

    def snapshot(self):
        return self.run.state(), sorted(map(tuple, self.run.records())), self.run.journal()

    def remember(self):
        self.before = self.snapshot()
        self._ran_before = self.run.journal()

    def assert_untouched(self):
        assert self.snapshot() == self.before

    def assert_recovered(self, announced):
        journal, failing = self.run.journal(), keys_named(self.shape.failing)
        story = f"{self.run.path} ran {self._ran_before}, then {journal[len(self._ran_before) :]}"
        unsuccessful = {key: state for key, state in self.run.rows().items() if state != "success"}
        assert unsuccessful == dict.fromkeys(failing, "failed"), story
        assert self.run.state() == ("failed" if failing else "success"), story

        times = Counter(journal)
        assert times.keys() == self.run.rows().keys(), story
        assert [times[key] for key in self.lost] == [1] * len(self.lost), story
        assert max(times.values()) <= 2, story

        last_ran = {key: place for place, key in enumerate(journal)}
        order = keys_named(self.shape.order)
        assert sorted(order, key=last_ran.get) == order, story
        assert last_ran[order[0]] >= len(self._ran_before), story
        # What follows one lost index follows them all.
        indexes = [last_ran[key] for key in self.lost if key[0] == "victim"]
        assert max(indexes) <= last_ran[order[-1]], story

        repeated = {key for key, count in times.items() if count > 1}
        assert repeated == self._rows_named(announced), f"{story}; announced {announced}"

    def _rows_named(self, names):
        """A task that is named without an index stands for all its rows that were not lost."""
        rows = set()
        for task, index in map(key_named, names):
            every = {key for key in self.run.rows() if key[0] == task and key not in self.lost}
            rows |= every if index == -1 and every else {(task, index)}
        return rows


def damage(airflow, watchdogs, shapes):
    """`{name: Damaged}` for `{name: (shape, run id)}`. The runs are damaged side by side."""
    runs = {name: Damaged(airflow, *each) for name, each in shapes.items()}
    waiting = list(runs.values())

    def none_is_waiting():
        # Asked twice, as between two tasks a run looks idle.
        idle = [each for each in waiting if each.is_only_deferred()]
        time.sleep(2)
        waiting[:] = [each for each in waiting if not (each in idle and each.is_only_deferred())]
        return not waiting

    airflow.wait(none_is_waiting, "only deferred tasks to be left", 60 + 3 * len(runs))
    for watchdog in watchdogs:
        watchdog.catch_up()
    time.sleep(EXECUTOR_LAG_SECONDS)
    for each in runs.values():
        each.lose_rows()
    for each in runs.values():
        each.lose_next_rows()
    airflow.wait(lambda: all(each.is_at_rest() for each in runs.values()), "the runs to end")
    for each in runs.values():
        each.remember()
    return runs
