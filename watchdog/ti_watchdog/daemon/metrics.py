"""Renders the metrics from the store and the last readings. A scrape never reaches Airflow."""

import contextlib
import platform
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from ti_watchdog import __version__
from ti_watchdog.checks import CheckState, Labels, Metric, Readings, StatusBoard
from ti_watchdog.daemon import exposure
from ti_watchdog.deadlocks import metrics as deadlock_metrics
from ti_watchdog.delivery import sinks
from ti_watchdog.errors import StateError
from ti_watchdog.incomplete import metrics as incomplete_metrics
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.triggers import metrics as trigger_metrics
from ti_watchdog.vanished import metrics as vanished_metrics
from ti_watchdog.vanished.metrics import LAST_AUDIT
from ti_watchdog.web.api import EXTERNAL_URL

PREFIX = "airflow_watchdog_"
CAPPED_LABELS = ("dag_id", "table", "signature")
OVERFLOW = "__other__"

BUILD_INFO = Metric("build_info", "gauge", "Always 1.", ("version", "python"))
DEPLOYMENT_INFO = Metric(
    "deployment_info", "gauge", "Always 1. The label is the setting airflow.name.", ("deployment",)
)
DB_UP = Metric("db_up", "gauge", "Whether the metadata database answered any check's last poll.")
CAUGHT_UP = Metric(
    "caught_up", "gauge", "Whether losses from before the daemon's start are found and stored."
)
STATE_UP = Metric("state_up", "gauge", "Whether the state directory can be read.")
CHECK_STATE = Metric("check_state", "gauge", "1 for the check's current state.", ("check", "state"))
CHECK_LAST_SUCCESS = Metric(
    "check_last_success_timestamp_seconds",
    "gauge",
    "When the check last succeeded; 0 before its first success.",
    ("check",),
)
CHECK_DURATION = Metric(
    "check_duration_seconds", "gauge", "How long the check's last poll took.", ("check",)
)
CHECK_ERRORS = Metric("check_errors_total", "counter", "Polls that failed.", ("check",))

CATALOG: tuple[Metric, ...] = (
    *vanished_metrics.METRICS,
    *incomplete_metrics.METRICS,
    *trigger_metrics.METRICS,
    *deadlock_metrics.METRICS,
    *exposure.METRICS,
    *sinks.METRICS,
    CHECK_STATE,
    CHECK_LAST_SUCCESS,
    CHECK_DURATION,
    CHECK_ERRORS,
    CAUGHT_UP,
    DB_UP,
    STATE_UP,
    BUILD_INFO,
    DEPLOYMENT_INFO,
    EXTERNAL_URL,
)


class WatchdogCollector(Collector):
    def __init__(
        self,
        board: StatusBoard,
        state: StateDirectory,
        max_label_values: int,
        deployment: str | None,
    ) -> None:
        self._board = board
        self._state = state
        self._max_label_values = max_label_values
        self._deployment = deployment
        self._last_stored: Readings = {}

    def collect(self) -> Iterator[Family]:
        # Only what had caught up before the store was read, and still has, vouches for it.
        had_caught_up, had_audited = self._board.has_caught_up(), self._last_audit()
        values = {**self._stored(), **self._board.readings(), **self._health()}
        values[CAUGHT_UP] = {(): had_caught_up and self._board.has_caught_up()}
        values[LAST_AUDIT] = had_audited and self._last_audit()
        for metric in CATALOG:
            if series := values.get(metric):
                kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
                family = kind(PREFIX + metric.name, metric.help, labels=metric.labels)
                for labels, value in self._capped(metric, series):
                    family.add_metric(labels, value)
                yield family

    def _last_audit(self) -> Mapping[Labels, float]:
        return self._board.readings().get(LAST_AUDIT, {})

    def _stored(self) -> Readings:
        """An unreadable store gives its last values, never zeros: that would end live alerts."""
        with contextlib.suppress(StateError):
            store = self._state.store()
            counters = store.counters()
            self._last_stored = {
                **{
                    metric: dict.fromkeys(metric.starts_at_zero, 0) | counters.get(metric.name, {})
                    for metric in CATALOG
                },
                **vanished_metrics.from_store(store),
                **trigger_metrics.from_store(store),
                **incomplete_metrics.from_store(store),
                **sinks.from_store(store),
            }
            return {**self._last_stored, STATE_UP: {(): 1}}
        return {**self._last_stored, STATE_UP: {(): 0}}

    def _health(self) -> Readings:
        checks = self._board.checks()
        return {
            BUILD_INFO: {(__version__, platform.python_version()): 1},
            DEPLOYMENT_INFO: {(self._deployment or "",): 1},
            DB_UP: {(): self._board.is_database_up},
            CHECK_STATE: {
                (check.name, state.value): check.state is state
                for check in checks
                for state in CheckState
            },
            CHECK_LAST_SUCCESS: {
                (check.name,): check.last_success.timestamp() if check.last_success else 0
                for check in checks
            },
            CHECK_DURATION: {(check.name,): check.duration for check in checks},
            CHECK_ERRORS: {(check.name,): check.errors for check in checks},
        }

    def _capped(
        self, metric: Metric, series: Mapping[Labels, float]
    ) -> Iterable[tuple[Labels, float]]:
        """The first values of a capped label keep their names; the rest share one."""
        named: dict[str, set[str]] = {name: set() for name in CAPPED_LABELS}

        def shown(name: str, value: str) -> str:
            if name in named and len(named[name]) < self._max_label_values:
                named[name].add(value)
            return value if name not in named or value in named[name] else OVERFLOW

        merged: dict[Labels, float] = {}
        is_time = metric.name.endswith("_timestamp_seconds")
        for labels, value in series.items():
            key = tuple(map(shown, metric.labels, labels))
            so_far = merged.get(key, 0)
            merged[key] = max(so_far, value) if is_time else so_far + value
        return merged.items()


def build_registry(
    board: StatusBoard, state: StateDirectory, max_label_values: int, deployment: str | None = None
) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(WatchdogCollector(board, state, max_label_values, deployment))
    ProcessCollector(registry=registry)
    return registry
