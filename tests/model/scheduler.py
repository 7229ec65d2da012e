"""One run in memory: Airflow's trigger rules, and what its API does with each step of a plan.

It is written after Airflow's source, to try the planner on far more DAGs than a real one could run.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ti_watchdog.metadb.batches import FIELD
from ti_watchdog.metadb.dag_runs import FINISHED, Run, RunRef
from ti_watchdog.metadb.schema import named_release
from ti_watchdog.metadb.structure import DagToday, RunStructure, Version, ancestors, descendants
from ti_watchdog.vanished.detect.case import Case, Surroundings
from ti_watchdog.vanished.detect.expected import expect
from ti_watchdog.vanished.model import Key, Row, indexes_of
from ti_watchdog.vanished.plan import steps

START = datetime(2026, 1, 5, tzinfo=UTC)
RUN = RunRef(1, "dag", "run")
LENGTH = 3
FAILED = ("failed", "upstream_failed")
STARTS_ON = {"one_success": ("success",), "one_failed": FAILED, "one_done": ("success", "failed")}


def verdict(rule, states, expected):
    """`run`, the state that the task gets without running, or None while it waits."""
    count, is_over = Counter(states), len(states) >= expected
    success, skipped = count["success"], count["skipped"]
    failed = count["failed"] + count["upstream_failed"]
    if rule in STARTS_ON:
        if any(count[state] for state in STARTS_ON[rule]):
            return "run"
        is_failure = rule == "one_success" and skipped != len(states)
        return ("upstream_failed" if is_failure else "skipped") if is_over else None
    if failed and rule in ("all_success", "none_failed", "none_failed_min_one_success"):
        return "upstream_failed"
    if {
        "all_success": skipped,
        "none_skipped": skipped,
        "all_done_min_one_success": skipped,
        "all_failed": success or skipped,
        "all_skipped": success or failed,
        "none_failed_min_one_success": skipped == expected,
    }.get(rule):
        return "skipped"
    if is_over and rule == "all_done_min_one_success" and not success:
        return "upstream_failed"
    return "run" if is_over else None


@dataclass
class Instance:
    state: str = "none"
    tries: int = 0
    started: datetime | None = None
    ended: datetime | None = None
    updated: datetime = START
    is_tainted: bool = False
    """It went on without something that it should have had."""
    has_xcom: bool = False
    marked: datetime | None = None
    """When Airflow's log last saw a request to mark it."""

    def as_row(self):
        dates = (self.started, self.ended, self.updated, None)
        texts = [each.isoformat(timespec="microseconds") if each else "" for each in dates]
        return Row(self.state, self.tries, "", None, FIELD.join([*texts, "0"]))


class Simulation:
    """`habits` says by task what it does when it runs: fail, skip, branch or short_circuit."""

    def __init__(self, release, structure, habits, dice):
        self.release, self.structure, self.tasks = (
            named_release(release),
            structure,
            structure.tasks,
        )
        self._version, self._habits, self._dice = self.release.first, habits, dice
        self.now, self.state, self.started, self.ended = START, "running", START, None
        self.is_paused = False
        self.rows, self.held, self.starts, self.harm = {}, set(), [], []
        self._resources, self._choices = set(), {}
        self._create_rows()

    def keys_of(self, task_id):
        return [Key(task_id, n) for n in (range(LENGTH) if self.tasks[task_id].is_mapped else [-1])]

    def states(self):
        return {key: row.state for key, row in self.rows.items()}

    @property
    def is_racy(self):
        """A task that need not wait for a branch may start before that skips it."""
        rules = {self.tasks[name].trigger_rule for each in self._choices.values() for name in each}
        return not rules.isdisjoint({"always", *STARTS_ON})

    @property
    def has_a_toss_up(self):
        """Whether the DAG itself leaves something to chance, and this run was only lucky."""
        return self._has_a_parent_of_either_state() or self._has_a_hasty_teardown()

    def _has_a_hasty_teardown(self):
        """It need not wait for a task that is above one which does not run."""
        ran = {key.task_id for key in self.starts}
        users = {name for name in ran if self._setups(name) and not self.tasks[name].is_teardown}
        return any(
            not users <= ancestors(self.tasks, [name], ran.__contains__)
            for name, task in self.tasks.items()
            if task.is_teardown
        )

    def _has_a_parent_of_either_state(self):
        """It is skipped or failed, by which of its own parents ends first."""
        chosen, states = set().union(*self._choices.values()), self.states()
        for key, state in states.items():
            above = {states.get(parent) for parent in self._parents(key)}
            may_be_both = (key.task_id in chosen or "skipped" in above) and above & set(FAILED)
            has_not_run = state in ("skipped", "upstream_failed") and key not in self.starts
            if may_be_both and has_not_run and self.tasks[key.task_id].downstream:
                return True
        return False

    def settle(self):
        while self.tick():
            pass

    def tick(self):
        """Lets one thing happen. False if nothing can."""
        if self.is_paused or self.state in ("success", "failed"):
            return False
        if self.state == "queued":
            self.state, self.started = "running", self._later()
            if not self.rows and self._version >= (3, 0, 0):
                self._create_rows()
            return True
        waiting = [
            key for key in sorted(self.rows) if self.rows[key].state in ("none", "scheduled")
        ]
        for key in self._dice.sample(waiting, len(waiting)):
            if self.rows[key].state == "scheduled":
                self._execute(key)
                return True
            if outcome := self._verdict(key):
                self._schedule(key) if outcome == "run" else self._end(key, outcome)
                return True
        return self._finish()

    def finish_held(self):
        held, self.held = self.held, set()
        for key in (each for each in held if self.states().get(each) == "deferred"):
            self._complete(key)

    def case(self):
        rows, now = {key: row.as_row() for key, row in self.rows.items()}, self._later()
        dates = START, self.started, self.ended, now, START, START
        run, indexes = Run(RUN, self.state, "manual", *dates, False, "1"), indexes_of(rows)
        versions = RunStructure((Version(self.structure),), self.structure)
        return Case(
            now=now,
            release=self.release,
            run=run,
            born_at=START,
            rows=rows,
            indexes=indexes,
            fingerprint="",
            newest_update=None,
            first_start=None,
            structure=versions,
            expectation=expect(run, indexes, versions, {}),
            dag=DagToday(16, self.is_paused),
            surroundings=Surroundings(
                skipped_by_hand={
                    key
                    for key, row in self.rows.items()
                    if row.state == "skipped" and row.marked == row.updated
                },
                without_xcoms={key for key, row in self.rows.items() if not row.has_xcom},
            ),
        )

    def take(self, step):
        match step:
            case steps.Pause() | steps.Unpause():
                self.is_paused = isinstance(step, steps.Pause)
            case steps.CreateRows():
                self._create_rows()
            case steps.MarkRun(state):
                self._mark_run(state)
            case steps.MarkRow(key, state):
                self._mark_row(key, state)
            case steps.Clear():
                self._clear(step)

    def _clear(self, step):
        targets = set(step.targets)
        names = {key.task_id for key in targets}
        added = set() if (3, 1, 1) <= self._version < (3, 3, 0) else self._around(names)
        takes_whole_tasks = self._version < (3, 1, 1) and len(names | added) > 1
        whole = names | added if takes_whole_tasks or self._version < (3, 0, 0) else added - names
        keys = [key for key in self.rows if steps.is_covered(key, targets) or key.task_id in whole]
        keys = [key for key in keys if not step.only_failed or self.rows[key].state in FAILED]
        had_ended = self.state in ("success", "failed")
        self._reset(keys, step.requeues)
        is_checked = self._version >= (3, 4, 0) or (had_ended and step.requeues)
        if keys and step.on_latest_version and is_checked:
            self._create_rows()

    def _reset(self, keys, requeues):
        for key in keys:
            row = self.rows[key]
            if row.state in ("scheduled", "deferred"):
                self.harm.append(f"{key} was cleared at work")
            if self._version >= (3, 4, 0) and row.state != "none":
                row.started, row.ended = None, None
            row.state, row.updated = "none", self._later()
        if keys and requeues and self.state in ("success", "failed"):
            self._mark_run("queued")

    def _mark_row(self, key, state):
        if self._version < (3, 0, 0):
            self._create_rows()
        self._set(key, state)
        self.rows[key].marked = self.rows[key].updated
        below = descendants(self.tasks, [key.task_id])
        below = (below | self._around({key.task_id, *below})) - {key.task_id}
        failed = [each for each, row in self.rows.items() if row.state in FAILED]
        self._reset([each for each in failed if each.task_id in below], True)

    def _mark_run(self, state):
        if state == "queued":
            if self.state in ("success", "failed"):
                self.state, self.started, self.ended = state, None, None
            return
        if state == "success":
            self._create_rows()
        unfinished = [key for key, row in self.rows.items() if row.state not in FINISHED]
        teardowns = [key for key in unfinished if self.tasks[key.task_id].is_teardown]
        for key in set(unfinished) - set(teardowns):
            self._set(key, "skipped" if state == "failed" else state)
        if not teardowns:
            self.state, self.ended = state, self.ended or self._later()

    def _around(self, names):
        """The setups and teardowns that Airflow takes along with these tasks."""
        found = set()
        for name in names:
            if self.tasks[name].is_setup:
                found |= self._teardowns(name)
            elif not self.tasks[name].is_teardown:
                for setup in self._setups(name):
                    found |= {setup, *self._teardowns(setup)}
        return found

    def _teardowns(self, setup):
        return {name for name in self.tasks[setup].downstream if self.tasks[name].is_teardown}

    def _setups(self, name):
        below = descendants(self.tasks, [name])
        setups = (each for each in ancestors(self.tasks, [name]) if self.tasks[each].is_setup)
        return [
            each for each in setups if not self._teardowns(each) or self._teardowns(each) & below
        ]

    def _parents(self, key):
        """The keys that it should wait for, whether or not they have rows."""
        task, keys = self.tasks[key.task_id], []
        for name in task.upstream:
            is_partner = task.mapped_group and self.tasks[name].mapped_group == task.mapped_group
            keys += [Key(name, key.map_index)] if is_partner else self.keys_of(name)
        return keys

    def _verdict(self, key):
        task, parents = self.tasks[key.task_id], self._parents(key)
        present = [self.rows[each].state for each in parents if each in self.rows]
        for name in task.upstream:
            has_ended = self.states().get(Key(name)) in FINISHED
            if has_ended and key.task_id in self._choices.get(name, ()):
                return "skipped"
        if not parents or task.trigger_rule == "always":
            return "run"
        setups = [] if task.is_teardown else self._setups(key.task_id)
        if any(self.states().get(Key(n)) != "success" for n in setups if n not in task.upstream):
            return None
        # With a mapped parent Airflow counts the rows that there are, and so misses a lost one.
        counts_rows = any(self.tasks[name].is_mapped for name in task.upstream)
        finished = [state for state in present if state in FINISHED]
        return verdict(task.trigger_rule, finished, len(present if counts_rows else parents))

    def _schedule(self, key):
        self.rows[key].state = "scheduled"
        for each in self.keys_of(key.task_id):
            self.rows.setdefault(each, Instance("scheduled", updated=self._later()))

    def _execute(self, key):
        row, task = self.rows[key], self.tasks[key.task_id]
        self.starts.append(key)
        row.state, row.tries, row.started, row.ended = (
            "deferred",
            row.tries + 1,
            self._later(),
            None,
        )
        row.is_tainted = self._lacks_input(key)
        setups = [name for name in task.upstream if self.tasks[name].is_setup]
        if task.is_teardown:
            self._resources -= set(setups)
        elif task.trigger_rule != "always" and set(self._setups(key.task_id)) - self._resources:
            self.harm.append(f"{key} ran without its resource")
        if task.is_setup:
            self._resources.add(key.task_id)
        if key not in self.held:
            self._complete(key)

    def _lacks_input(self, key):
        rule, rows = self.tasks[key.task_id].trigger_rule, map(self.rows.get, self._parents(key))
        if rule in STARTS_ON:
            return not any(r and r.state in STARTS_ON[rule] and not r.is_tainted for r in rows)
        is_whole = all(row and row.state in FINISHED and not row.is_tainted for row in rows)
        return rule != "always" and not is_whole

    def _complete(self, key):
        row, task = self.rows[key], self.tasks[key.task_id]
        habit, skipped = self._habits.get(key.task_id), set()
        if habit == "branch" and task.downstream:
            taken = task.downstream[-1 if row.is_tainted else 0]
            skipped = set(task.downstream) - {taken, *descendants(self.tasks, [taken])}
        elif habit == "short_circuit" and not row.is_tainted:
            skipped = descendants(self.tasks, [key.task_id])
        self._choices[key.task_id] = {name for name in skipped if not self.tasks[name].is_teardown}
        now = self._later()
        for each, other in self.rows.items():
            is_chosen = each.task_id in self._choices[key.task_id]
            if is_chosen and other.state in ("none", "skipped", "upstream_failed"):
                is_skipped_anyway = self._sound_verdict(each) == "skipped"
                other.state, other.is_tainted = "skipped", row.is_tainted and not is_skipped_anyway
                other.started = other.ended = other.updated = now
        row.state = {"fail": "failed", "skip": "skipped"}.get(habit, "success")
        row.ended = row.updated = self._later()
        row.has_xcom = habit == "return"

    def _end(self, key, state):
        self._set(key, state)
        self.rows[key].is_tainted = not self._sound_verdict(key)

    def _sound_verdict(self, key):
        """By those of its parents alone that had all they should have had."""
        rows = [self.rows.get(each) for each in self._parents(key)]
        sound = [row.state for row in rows if row and row.state in FINISHED and not row.is_tainted]
        return verdict(self.tasks[key.task_id].trigger_rule, sound, len(rows))

    def _set(self, key, state):
        row, now = self.rows[key], self._later()
        row.state, row.updated = state, now
        row.started, row.ended = row.started or now, row.ended or now

    def _finish(self):
        unfinished = [key for key, row in self.rows.items() if row.state not in FINISHED]
        if any(
            self.rows[k].state == "deferred" or self.tasks[k.task_id].has_limit for k in unfinished
        ):
            return False
        leaves = [row for key, row in self.rows.items() if not self.tasks[key.task_id].downstream]
        has_failed = unfinished or any(row.state in FAILED for row in leaves)
        self.state, self.ended = "failed" if has_failed else "success", self._later()
        return True

    def _create_rows(self):
        for name in self.tasks.keys() - {key.task_id for key in self.rows}:
            self.rows |= {key: Instance(updated=self._later()) for key in self.keys_of(name)}

    def _later(self):
        self.now += timedelta(seconds=1)
        return self.now
