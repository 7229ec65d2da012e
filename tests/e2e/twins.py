"""DAGs that lose chosen rows, each held against a twin of the same shape that loses none."""

import contextlib
import json
import re
import time
from collections import Counter
from typing import NamedTuple

from tests.e2e.sites import SITES
from tests.e2e.stack import Run
from tests.support.cleanups import with_guard

AT_WORK = {"scheduled", "queued", "running", "up_for_retry"}
# A task that is cleared or restored sooner is failed by the late report on its previous try.
EXECUTOR_LAG_SECONDS = 3
# job, job[1]
NAME = re.compile(r"(?P<task>[^\[]+)(?:\[(?P<index>\d+)\])?")
DATES = ("2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z")
EVENTS = "SELECT source_task_id FROM {}_event WHERE source_dag_id = :dag"
IS_PAUSED = "SELECT is_paused FROM dag WHERE dag_id = :dag"


def key_named(name):
    match = NAME.fullmatch(name)
    return match["task"], int(match["index"] or -1)


def keys_named(names):
    return [key_named(name) for name in names.split()]


class Story(NamedTuple):
    """What is lost, what a person says, and all that may start twice. Rows read `job[1] last`."""

    shape: str
    lost: str = "job"
    rerun: str = "job"
    done: str = ""
    again: str = "job"
    runs: int = 1
    never_ends: bool = False
    failing: str = ""
    slow: str = ""
    """Rows that stay deferred while the run is recovered."""
    skipped: str = ""
    """Rows that a person skips."""
    lost_next: str = ""
    """Rows that start only because the others are gone, and are then lost too."""

    @property
    def has_hole(self):
        return any(index == -1 for _, index in keys_named(self.lost))


AS_DONE = {"rerun": "", "done": "job", "again": ""}
# These start without the lost index, and use the results of the one that runs again.
EAGER = "all_done all_done_min_one_success all_done_setup_success all_success none_failed "
EAGER += "none_failed_min_one_success none_skipped one_done one_success"
STORIES = {
    "payment": Story("payment"),
    "payment_done": Story("payment", **AS_DONE),
    "batch": Story("batch"),
    "inner": Story("inner"),
    "inner_done": Story("inner", **AS_DONE),
    "sensor": Story("sensor", rerun="", again=""),
    "only_task": Story("only_task"),
    "busy": Story("busy", slow="slow", never_ends=True),
    "short_circuit": Story("short_circuit"),
    "branch": Story("branch"),
    "wrong_branch": Story(
        "wrong_branch", "job[1]", again="job[0] job[1] choose nothing_to_load join"
    ),
    "behind_a_branch": Story("behind_a_branch"),
    "skipped_by_hand": Story("skipped_by_hand", skipped="publish"),
    "rules": Story("rules"),
    "rules_below_an_index": Story("rules_below_an_index", "job[1]", again=f"job[0] job[1] {EAGER}"),
    "failed_parent": Story("failed_parent"),
    "failed_elsewhere": Story("failed_elsewhere"),
    "ledger": Story("ledger", runs=2),
    "stranded_in_order": Story("stranded_in_order", runs=2, never_ends=True),
    "stranded_in_line": Story("stranded_in_line", runs=2, never_ends=True),
    "stranded": Story("stranded", never_ends=True),
    "stranded_done": Story("stranded", never_ends=True, **AS_DONE),
    "fan_out": Story("fan_out", "job[1]", again="job[0] job[1] report"),
    "two_indexes": Story("fan_out", "job[0] job[2]", again="job[0] job[1] job[2] report"),
    "failed_sibling": Story("failed_sibling", "job[1]", again="job[1] job[2]", failing="job[2]"),
    "two_holes": Story("two_holes", "job other", "job", "other", again="job last"),
    "mapped_group": Story("mapped_group", "job[1]", again="job[0] job[1] child[0] child[1] last"),
    "index_and_its_child": Story(
        "mapped_group",
        "job[1]",
        "job child",
        again="job[0] job[1] child[0] child[1] last",
        lost_next="child[1]",
    ),
    "task_groups": Story("task_groups", *["outer.inner.job"] * 2, again="outer.inner.job"),
    "assets": Story("assets"),
    "on_assets": Story("on_assets"),
    "retries_in_a_pool": Story("retries_in_a_pool"),
    "resource": Story("resource"),
    "torn_down": Story("torn_down", "job[1]", "job setup", again="setup job[0] job[1] teardown"),
    "stranded_teardown": Story("stranded_teardown", never_ends=True),
    "durable": Story("durable", again="merge"),
    "triggering": Story("triggering", **AS_DONE),
}


@contextlib.contextmanager
def airflow_for(release, home, shapes, dag_file="trials.py", **settings):
    """With a DAG for each `{dag_id: shape}`, and with the guard, so only chosen rows are lost."""
    shapes = {**shapes, "triggered": "only_task"}
    (with_guard(home) / "trials.json").write_text(json.dumps(shapes))
    with SITES[release].start(home, [dag_file], **settings) as airflow:
        parsed = "SELECT DISTINCT dag_id FROM serialized_dag"
        airflow.wait(lambda: len(airflow.query(parsed)) == len(shapes), "every DAG")
        deferred = {} if release < "3" else {"include_deferred": True}
        airflow.api("POST", "pools", name="narrow", slots=2, **deferred)
        yield airflow


def twin_of(story):
    """Stories in which nothing but the loss differs share one twin."""
    return f"{story.shape}_twin"


class Effect(NamedTuple):
    run: int
    key: tuple
    made: str
    read: dict


class Runs:
    """The runs of one DAG. They start at once."""

    def __init__(self, airflow, dag_id, story, run_id="r1", held=(), dates=DATES):
        self._airflow, self.dag_id, self.story = airflow, dag_id, story
        # A task is skipped by hand while the job is deferred.
        self.held = [*held] or keys_named(story.lost if story.skipped else "")
        failing = keys_named(story.failing)
        self.run = airflow.trigger(dag_id, run_id, dates[0], hold=self.held, fail=failing)
        self.runs = [self.run]
        self._later = dates[1 : story.runs]

    def start_later_runs(self):
        self.runs += [self._airflow.trigger(self.dag_id, "r2", date) for date in self._later]

    def is_only_deferred(self):
        rows = self.run.rows()
        states = {state for run in self.runs for state in run.rows().values()}
        return {rows.get(key) for key in self.held} <= {"deferred"} and not AT_WORK & states

    def skip_by_hand(self):
        for task_id, _ in keys_named(self.story.skipped):
            self.run.mark_task(task_id, "skipped")

    def have_ended(self):
        return all(run.state() in ("success", "failed") for run in self.runs)

    def states(self):
        return [(run.state(), run.rows()) for run in self.runs]

    def effects(self):
        places = {run.run_id: place for place, run in enumerate(self.runs)}
        lines = map(json.loads, (self._airflow.home / "effects").read_text().splitlines())
        return [
            Effect(places[run_id], (task_id, index), made, read)
            for dag_id, run_id, task_id, index, made, read in lines
            if dag_id == self.dag_id and run_id in places
        ]

    def asset_events(self):
        sql = EVENTS.format("dataset" if self._airflow.is_airflow_2 else "asset")
        return Counter(task_id for (task_id,) in self._airflow.query(sql, dag=self.dag_id))

    def is_paused(self):
        return bool(self._airflow.query(IS_PAUSED, dag=self.dag_id)[0][0])

    def pause(self, is_paused=True):
        self._airflow.api("PATCH", f"dags/{self.dag_id}?update_mask=is_paused", is_paused=is_paused)


def start_twins(airflow, stories):
    """`{DAG id: Runs}`. They go on by themselves."""
    twins = {twin_of(story): story for story in stories}
    twins = {dag_id: Runs(airflow, dag_id, story) for dag_id, story in twins.items()}
    for twin in twins.values():
        twin.start_later_runs()
    for twin in (each for each in twins.values() if each.held):
        twin.run.reaches("deferred", *twin.held[0]).let_go()
        twin.skip_by_hand()
        twin.run.mark_task(twin.held[0][0], "success")
    return twins


class Trial(Runs):
    """The first run loses the story's rows."""

    def __init__(self, airflow, dag_id, story, run_id="r1", dates=DATES):
        self._first, self._next = keys_named(story.lost), keys_named(story.lost_next)
        self.lost = self._first + self._next
        self.triggered = Run(airflow, "triggered", f"{dag_id}_{run_id}")
        if story.shape == "triggering":
            self.triggered.hold([("job", -1)])
        held = self._first + keys_named(story.slow)
        super().__init__(airflow, dag_id, story, run_id, held + self._next, dates)
        self.held = held
        self.keys = [(dag_id, run_id, *key) for key in self.lost]

    @property
    def flags(self):
        choices = (("--rerun", self.story.rerun), ("--done", self.story.done))
        return [f"{flag}={self.dag_id}/{task}" for flag, tasks in choices for task in tasks.split()]

    def lose_rows(self):
        self.skip_by_hand()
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
        if self.story.shape == "triggering":
            self.triggered.reaches("deferred", "job").mark_task("job", "success")
            self.triggered.ended()

    def is_at_rest(self):
        has_ended = self.story.never_ends or self.run.state() in ("success", "failed")
        return has_ended and not any(AT_WORK & set(run.rows().values()) for run in self.runs)

    def snapshot(self):
        records = [sorted(map(tuple, run.records()), key=str) for run in self.runs]
        return self.states(), records, self.effects(), self.is_paused(), self.run.note()

    def remember(self):
        self.before = self.snapshot()

    def assert_untouched(self):
        assert self.snapshot() == self.before

    def assert_is_like(self, twin, announced=None):
        self._airflow.wait(lambda: self.have_ended() and twin.have_ended(), "both to end", 120)
        ours, theirs = self.effects(), twin.effects()
        story = f"{self.dag_id} ran {[each[:2] for each in ours]}"
        assert self.states() == twin.states(), story
        assert self.asset_events() == twin.asset_events()
        assert not self.is_paused()

        starts = Counter(each[:2] for each in ours)
        starts.subtract(each[:2] for each in theirs)
        again = {(0, key) for key in keys_named(self.story.again) if key in self.run.rows()}
        assert {key: more for key, more in starts.items() if more} == dict.fromkeys(again, 1), story
        if announced is not None:
            named = set(map(key_named, announced))
            assert all(named & {key, (key[0], -1)} for _, key in again), f"{story}; {announced}"

        self._assert_same_order(ours, theirs, story)
        # A task has the result that its parent gave last. One that is taken as done may give none.
        last = {each[:2]: each for each in ours}
        for effect in last.values():
            for parent, value in effect.read.items():
                if parent not in self.story.done.split():
                    assert value == last[effect.run, (parent, -1)].made, story

    def _assert_same_order(self, ours, theirs, story):
        """Of each parent and child, and of the runs of a task that depends on its past."""
        done = {(0, (task_id, -1)) for task_id in self.story.done.split()}
        now, then = ({each[:2]: n for n, each in enumerate(side)} for side in (ours, theirs))
        tasks = {each["task_id"]: each for each in self._tasks()}
        for earlier in then.keys() - done:
            task = tasks[earlier[1][0]]
            for later in (each for each in then if then[each] > then[earlier]):
                child = tasks[later[1][0]]
                is_child = later[0] == earlier[0] and later[1][0] in task["downstream_task_ids"]
                is_eager = child["trigger_rule"].startswith(("one_", "always"))
                is_other_index = -1 != earlier[1][1] != later[1][1] != -1
                follows_its_past = task["depends_on_past"] and later[1] == earlier[1]
                if follows_its_past or (is_child and not is_eager and not is_other_index):
                    assert now[earlier] < now[later], story

    def _tasks(self):
        return self._airflow.api("GET", f"dags/{self.dag_id}/tasks")["tasks"]


def damage(airflow, watchdogs, trials):
    """Takes each of these, which have just started, to its loss, side by side."""
    trials = list(trials)

    def wait_until_only_deferred():
        waiting = list(trials)

        def none_is_waiting():
            # Asked twice, as between two tasks a run looks idle.
            idle = [each for each in waiting if each.is_only_deferred()]
            time.sleep(2)
            waiting[:] = [e for e in waiting if not (e in idle and e.is_only_deferred())]
            return not waiting

        airflow.wait(none_is_waiting, "only deferred tasks to be left", 240 + 10 * len(trials))

    wait_until_only_deferred()
    for each in trials:
        each.start_later_runs()
    for watchdog in watchdogs:
        watchdog.catch_up()
    time.sleep(EXECUTOR_LAG_SECONDS)
    for each in trials:
        each.lose_rows()
    for each in trials:
        each.lose_next_rows()
    for each in trials:
        each.held = keys_named(each.story.slow)
    airflow.wait(lambda: all(each.is_at_rest() for each in trials), "the runs to end")
    wait_until_only_deferred()
    for each in trials:
        each.remember()
