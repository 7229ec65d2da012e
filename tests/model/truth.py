"""What has really happened to a run, and which of its losses a witness can show."""

from dataclasses import dataclass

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


@dataclass
class Loss:
    key: tuple
    excuse: str | None = GONE_AGAIN
    """None if a witness could show it at the next poll."""
    is_pending: bool = True
    is_due: bool = False
    """It must have a confirmed incident."""
    reported_as: str | None = None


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
        self._logged = set()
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
        self.is_unwatched_change |= self.run.state != "running"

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

    def before_a_poll(self):
        """Decides which of the new losses it must confirm."""
        pending = [loss for loss in self.lost.values() if loss.is_pending]
        for loss in pending:
            task = loss.key[0]
            loss.excuse = self._excuse(loss.key)
            loss.is_pending, loss.is_due = False, loss.excuse is None
            if (self.run.dag_id, task) in MAPPED and not self._indexes(task):
                self.vague |= set() if loss.key in self._seen else {task}
        # A row that comes and goes between two polls leaves the run's fingerprint as it was.
        is_unchanged = set(map(one_row_form, self._seen)) == set(map(one_row_form, self.run.rows))
        self.is_unwatched_change |= bool(pending) and is_unchanged

    def after_a_poll(self):
        self._seen = set(self.run.rows) if self.run.state == "running" else set()
        self._is_seen_since_a_clean_up = True
        self.is_unwatched_change = False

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
