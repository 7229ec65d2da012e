"""One seed's operations beside the watchdog, whose incidents must match the truth at each poll."""

import random
from collections import Counter, defaultdict
from unittest import mock

from tests.model.operations import Operations
from tests.model.truth import MAPPED, one_row_form
from ti_watchdog.vanished import audit

OPEN_INCIDENTS = """
SELECT dag_id, run_id, body ->> 'task_id', body ->> 'map_index', confidence
FROM incidents WHERE status = 'open'
"""
SETTINGS = {"poll": {"interval": "5s"}}
"""As by default, so that runs take turns. A poll stands for 5 s."""
WHOLE_TASK = "*"
WITNESSED = "a witness could show it"
# What may be suspected though it is no loss. Neither pages.
CLEANED = "a db clean had removed it"
NEVER_CREATED = "its producer ran again, and Airflow did not create the index"


class Trial:
    def __init__(self, airflow, watch, seed, hides_losses=True):
        self._watch, self._hides_losses = watch, hides_losses
        self._operations = Operations(airflow, seed)
        self._random = self._operations.random
        self._timing = random.Random(seed)  # Its own, which leaves the operations as they are.
        self._doubts = {}
        self.done = Counter()

    def run(self, operations):
        self._poll_and_compare(self._random.random() < 0.03)
        while self.done.total() < operations:
            if name := self._operations.at_random():
                self.done[name] += 1
                if self._random.random() < 0.15:
                    self._poll_and_compare(self._random.random() < 0.03)
                    self._between_operations()
        self._poll_and_compare()
        self._wait_for_the_losses()
        self._compare_the_past()
        assert self._watch.counter("database_rewinds_total") == {}

    def losses(self):
        """How many there were, by why no witness could show them and by what was reported."""
        return Counter(
            (loss.excuse or WITNESSED, loss.reported_as or "not reported")
            for truth in self._operations.truths
            for loss in truth.losses
        )

    def longest_waits(self):
        """In polls, by the bound that the losses had."""
        waits = Counter()
        for loss in (loss for truth in self._operations.truths for loss in truth.losses):
            if loss.is_due:
                waits[loss.bound] = max(waits[loss.bound], loss.polls)
        return waits

    def false_suspicions(self):
        return Counter(self._doubts.values())

    def _between_operations(self):
        operations = self._operations
        if self._hides_losses and self._timing.random() < 0.08:
            self._timing.choice([operations.hide_a_loss, operations.lose_a_quick_row])()
            self._poll_and_compare()
            # Both add work, and runs that never end would leave nothing for `db clean`.
            operations.mark_the_oldest_run()
        if self._timing.random() < 0.25:
            self._wait_for_the_losses()

    def _wait_for_the_losses(self):
        while any(run.truth.pending for run in self._operations.runs):
            self._poll_and_compare()

    def _poll_and_compare(self, with_audit=False):
        runs = self._operations.runs
        for run in runs:
            run.truth.before_a_poll()
        if with_audit or any(run.truth.is_unwatched_change for run in runs):
            self._watch.restart()
            with mock.patch.object(audit, "SHARE_OF_TIME", 100):  # To its end, however slow.
                self._watch.poll("audit")
        elif self._timing.random() < 0.1:
            self._watch.restart()  # The bounds do not rest on the audit that would follow.
        self._watch.poll()
        reported = defaultdict(dict)
        for dag_id, run_id, task, index, confidence in self._watch.store.file.query(OPEN_INCIDENTS):
            reported[dag_id, run_id][task, index] = confidence
        for run in runs:
            self._compare(run, reported.pop((run.dag_id, run.run_id), {}))
            run.truth.after_a_poll()
        assert not reported, f"incidents of deleted runs: {dict(reported)}"

    def _compare(self, run, incidents):
        truth = run.truth
        got = {}
        for key, confidence in sorted(incidents.items(), key=lambda each: each[1], reverse=True):
            got[_name(truth, key)] = confidence
        expected = {}
        for name in got:
            if doubt := _doubt(truth, name):
                expected[name] = "suspected"
                if all(_name(truth, key) != name for key in truth.lost):
                    self._doubts[id(truth), name] = doubt
        for loss in sorted(truth.lost.values(), key=lambda loss: loss.is_due):
            name = _name(truth, loss.key)
            if loss.is_due:
                expected[name] = "confirmed"
            elif name in got:
                expected[name] = got[name]
        assert got == expected, (
            f"after {self.done.total()} operations, {run.dag_id} {run.run_id} "
            f"has the incidents {got}, and should have {expected}"
        )
        for key, loss in truth.lost.items():
            loss.reported_as = got.get(_name(truth, key), loss.reported_as)

    def _compare_the_past(self):
        """Also what was resolved by the time of a comparison, and what `audit` says by itself."""
        ever_lost = {
            (truth.run.id, truth.run.dag_id, *_name(truth, loss.key))
            for truth in self._operations.truths
            for loss in truth.losses
        }
        truths = defaultdict(list)
        for truth in self._operations.truths:
            truths[truth.run.id, truth.run.dag_id].append(truth)
        for incident in (*self._watch.incidents(), *self._watch.audited()):
            run, key = (incident.evidence["run"]["id"], incident.dag_id), _key(incident)
            is_true = any(
                (*run, *_name(truth, key)) in ever_lost or _stands_for_a_lost_task(truth, key)
                for truth in truths[run]
            )
            assert is_true or incident.confidence == "suspected", incident.summary


def _name(truth, key):
    """With no row left, a mapped task may go by its placeholder or by its indexes."""
    return (key[0], WHOLE_TASK) if key[0] in truth.vague else one_row_form(key)


def _doubt(truth, name):
    if (name[0], -1) in truth.cleaned or name in {_name(truth, key) for key in truth.cleaned}:
        return CLEANED
    absent = truth.outgrown - truth.run.rows.keys()
    return NEVER_CREATED if name in {_name(truth, key) for key in absent} else None


def _stands_for_a_lost_task(truth, key):
    task = key[0]
    is_gone = (truth.run.dag_id, task) in MAPPED and all(task != name for name, _ in truth.run.rows)
    return is_gone and any(task == name for name, _ in truth.lost)


def _key(incident):
    return incident.task_id, incident.map_index
