"""What has really happened to a run, and which of its losses a witness can show."""

from dataclasses import dataclass

from ti_watchdog.metadb.dag_runs import IN_FLIGHT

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

# Why a loss need not be confirmed. docs/detection.md has each of these.
GONE_AGAIN = "the row was back, or its run deleted, before the next poll"
LIKE_A_CLEAN_UP = "a db clean could have removed the row"
LIKE_THE_SLA_CHECK = "its task has left the DAG, so Airflow 2 could have removed the row"
NO_STRUCTURE = "no poll saw it, it has no event, and the DAG has changed"
NO_LENGTH = "no poll saw this last index, it has no event, and the length is in doubt"

# How many polls of 5 s a loss may wait.
AT_ONCE, LOGGED_BETWEEN_POLLS, HIDDEN, IN_AN_ENDED_RUN = 1, 2, 30 // 5, 5 * 60 // 5


@dataclass
class Loss:
    key: tuple
    excuse: str | None = GONE_AGAIN
    """None if a witness could show it for as long as it waited."""
    is_pending: bool = True
    bound: int | None = None
    polls: int = 0
    """That it has waited for."""
    is_due: bool = False
    """It must have a confirmed incident."""
    reported_as: str | None = None

    def decide(self, excuse):
        self.excuse, self.is_pending, self.is_due = excuse, False, excuse is None


class RunTruth:
    def __init__(self, run):
        self.run = run
        self.versions = [run.version]
        self.size = None
        self.losses = []
        self.lost = {}
        """Those that still have no row, by key."""
        self.cleaned = set()
        self.is_unwatched_change = False
        """Only an audit would look at the run."""
        self.vague = set()
        """Mapped tasks that lost every row, in a form that no poll had seen."""
        self.outgrown = set()
        """Indexes that a new length called for, and that Airflow did not create."""
        self._seen = set()
        self._at_last_poll = None
        """The state of each row, unless the run had ended."""
        self._is_new = True
        self._logged = set()
        self._just_logged = set()
        self._results = 0
        self.has_met_a_clean_up = self._was_at_rest_for_a_clean_up = False
        self._is_seen_since_a_clean_up = True
        self._is_producer_in_doubt = False

    def length(self, task):
        """As the scheduler would find it."""
        source = MAPPED[self.run.dag_id, task]
        if source != "make":
            return source
        producer = self.run.rows.get(("make", -1))
        return self.size if producer and producer.state == "success" else None

    def ran(self, key):
        if not "3" < self.run.airflow.release < "3.2":
            self._logged.add(key)
            self._just_logged.add(key)

    def produced(self, size):
        self.size = size
        self._results += 1
        if self._results > 1:
            consumers = (t for (d, t), of in MAPPED.items() if (d, of) == (self.run.dag_id, "make"))
            self.outgrown |= {(task, index) for task in consumers for index in range(size)}

    def clearing(self, key):
        self._is_producer_in_doubt |= key[0] == "make"
        if self.run.state == "running":
            return
        # Nothing says when it had ended, so it may have been at rest for any clean-up.
        self._was_at_rest_for_a_clean_up |= self.has_met_a_clean_up
        if self.run.airflow.release < "3.2":
            self._logged.clear()  # Its earlier events can no longer be told from a namesake's.
            if self.run.tables.dialect == "sqlite":
                self._seen.clear()  # Nor can the run, where ids are handed out again.

    def cleaned_up(self, cut_off):
        """With no `cut_off` the clean-up was for another DAG."""
        run = self.run
        self.has_met_a_clean_up = True
        self._is_seen_since_a_clean_up = False
        self._was_at_rest_for_a_clean_up |= run.state != "running"
        self.is_unwatched_change |= run.state != "running"
        old = {k for k, row in run.rows.items() if cut_off and (row.started or cut_off) < cut_off}
        self.cleaned |= old
        self._is_producer_in_doubt |= ("make", -1) in old
        run.rows = {key: row for key, row in run.rows.items() if key not in old}

    def lose(self, key):
        self.lost[key] = Loss(key)
        self.losses.append(self.lost[key])
        self._is_producer_in_doubt |= key[0] == "make"

    def note_new_rows(self):
        """A placeholder and map indexes stand in for each other."""
        rows = self.run.rows
        tasks = {task for task, _ in rows}
        for key, loss in list(self.lost.items()):
            if key in rows or (key[1] == -1 and key[0] in tasks):
                del self.lost[key]
            elif (key[0], -1) in rows:
                loss.is_pending = loss.is_due = False
        self.cleaned -= rows.keys()

    @property
    def pending(self):
        return [loss for loss in self.lost.values() if loss.is_pending]

    def before_a_poll(self):
        """Decides which of the losses it must confirm."""
        has_just_ended = self._at_last_poll is not None and self.run.state != "running"
        for loss in self.pending:
            task = loss.key[0]
            loss.bound = loss.bound or self._bound(loss.key)
            loss.polls += 1
            excuse = self._excuse(loss.key)
            if excuse or has_just_ended or loss.polls >= loss.bound:
                loss.decide(excuse)
            if (self.run.dag_id, task) in MAPPED and not self._indexes(task):
                self.vague |= set() if loss.key in self._seen else {task}

    def after_a_poll(self):
        for loss in self.pending:
            if loss.reported_as == "confirmed":
                loss.decide(None)
        run, is_hidden = self.run, any(not loss.reported_as for loss in self.pending)
        if run.state != "running":
            self._seen, self._at_last_poll = set(), None
        else:
            if not is_hidden:
                self._seen, self._is_seen_since_a_clean_up = set(run.rows), True
            self._at_last_poll = {key: row.state for key, row in run.rows.items()}
        self._just_logged.clear()
        self.is_unwatched_change = self._is_new = False

    def _bound(self, key):
        before, rows = self._at_last_poll, self.run.rows
        if before is None:
            return AT_ONCE if self._is_new or self.run.state == "running" else IN_AN_ENDED_RUN
        if before.get(key) in IN_FLIGHT or len(rows) != len(before):
            return AT_ONCE
        if key in self._just_logged:
            return AT_ONCE if key in before else LOGGED_BETWEEN_POLLS
        if set(map(one_row_form, self._seen)) != set(map(one_row_form, rows)):
            return HIDDEN
        self.is_unwatched_change = True  # It came and went, and has left no trace.
        return AT_ONCE

    def _excuse(self, key):
        run, airflow = self.run, self.run.airflow
        (task, index), today = key, airflow.versions[run.dag_id]
        if airflow.is_2 and task not in today.tasks:
            return LIKE_THE_SLA_CHECK
        has_outlived_it = key in self._seen and self._is_seen_since_a_clean_up
        if self._was_at_rest_for_a_clean_up and not (has_outlived_it and run.state == "running"):
            return LIKE_A_CLEAN_UP
        held = self._indexes(task)
        if key in self._seen or key in self._logged or index < max(held, default=index):
            return None
        if airflow.is_2:
            is_known = run.version is today and (len(self.versions) == 1 or (run.rows and not held))
        else:
            is_known = all(task in version.tasks for version in self.versions)
        if not is_known:
            return NO_STRUCTURE
        is_in_doubt = MAPPED.get((run.dag_id, task)) == "make" and self._is_producer_in_doubt
        return NO_LENGTH if held and is_in_doubt else None

    def _indexes(self, task):
        return {index for name, index in self.run.rows if name == task}


def one_row_form(key):
    """A placeholder and the only index of its expansion are the same row."""
    return key[0], max(key[1], 0)
