"""A whole audit as a stream of incidents, with the totals that it adds up on the way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from fnmatch import fnmatchcase

from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import DatabaseError
from ti_watchdog.incident import Confidence, Incident, Json
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.timestamps import utc_now
from ti_watchdog.triggers.audit import audit_triggers
from ti_watchdog.vanished.audit.scan import Step, audit
from ti_watchdog.vanished.model import RunRef
from ti_watchdog.vanished.read.cases import CaseReader
from ti_watchdog.vanished.report.aftermath import Aftermath
from ti_watchdog.vanished.report.incidents import Reporter, had_succeeded

MOST_GRAPHS = 500


class AuditReport:
    def __init__(self, database: MetadataDatabase, settings: Settings, dag_glob: str) -> None:
        self._database = database
        self._settings = settings
        self._dag_glob = dag_glob
        self.runs = 0
        self.rows = 0
        self.lost: Counter[tuple[str, str, Confidence]] = Counter()
        """By DAG, outcome and confidence."""
        self.damaged_runs: Counter[tuple[str, str, Confidence]] = Counter()
        self.orphans: Counter[tuple[str, Confidence]] = Counter()
        self.explained: Counter[str] = Counter()
        self.unjudged: defaultdict[str, list[RunRef]] = defaultdict(list)
        self.graphs: dict[str, Json] = {}
        self.trigger_error: DatabaseError | None = None
        """Kept for the end, so that the lost rows are still reported whole."""

    @property
    def has_confirmed(self) -> bool:
        return any(key[-1] is Confidence.CONFIRMED for key in (*self.lost, *self.orphans))

    def incidents(
        self, since: datetime | None, on_progress: Callable[[int, int], None], keep_graphs: bool
    ) -> Iterator[Incident]:
        for step in audit(self._database, CaseReader(self._settings), since, self._is_wanted):
            self.runs += step.runs
            self.rows += step.rows
            for run, reason in step.unjudged:
                self.unjudged[reason].append(run)
            yield from self._losses(step, keep_graphs)
            on_progress(self.runs, step.runs_in_all)
        try:
            for incident in audit_triggers(self._database, self._settings):
                if self._is_wanted(incident.dag_id or ""):
                    self.orphans[incident.cause or "", incident.confidence] += 1
                    yield incident
        except DatabaseError as error:
            self.trigger_error = error

    def _is_wanted(self, dag_id: str) -> bool:
        return fnmatchcase(dag_id, self._dag_glob)

    def _losses(self, step: Step, keep_graphs: bool) -> Iterator[Incident]:
        if not step.judged:
            return
        case, verdict = step.judged
        self.explained.update(removal.value for removal in verdict.explained.values())
        keys = [loss.key for loss in verdict.losses]
        aftermath = Aftermath(case, keys, {k.task_id for k in keys if not had_succeeded(case, k)})
        if keys and keep_graphs and len(self.graphs) < MOST_GRAPHS:
            self.graphs[case.run.ref.group] = aftermath.graph()
        reporter = Reporter(aftermath, utc_now())
        totals = Counter(
            (case.run.ref.dag_id, aftermath.outcome.value, loss.confidence)
            for loss in verdict.losses
        )
        self.lost.update(totals)
        self.damaged_runs.update(totals.keys())
        yield from map(reporter.opened, verdict.losses)
