"""All settings. Those of what the daemon serves, writes and sends are in outputs.py."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, SecretStr, field_validator

from ti_watchdog.config.base import (
    BaseUrl,
    Duration,
    FilePath,
    PositiveDuration,
    Section,
    split_words,
)
from ti_watchdog.config.outputs import ExportSettings, HttpSettings, RetentionSettings

LONGEST_NAME = 100
# v-6f2421c0b7e35d9a8814:2:suspected
ACKNOWLEDGED_ENTRY = re.compile(
    r"[a-z]-[0-9a-f]{20}(:[1-9][0-9]{0,8})?(:suspected|:record_only|:confirmed)?"
)


class TlsSettings(Section):
    mode: Literal["disable", "require", "verify-ca", "verify-full"] | None = None
    """One of disable, require, verify-ca, verify-full. Unset: as the URL says, or verify-full
    when ca_file is set."""
    ca_file: FilePath | None = None
    """The certificate authority that signed the server's certificate."""
    cert_file: FilePath | None = None
    """A client certificate, if the server asks for one."""
    key_file: FilePath | None = None
    """The client certificate's key."""


class DatabaseSettings(Section):
    url: SecretStr | None = None
    """SQLAlchemy URL of Airflow's metadata database (--db-url). Airflow's driver names work.
    Unset: url_file, then AIRFLOW__DATABASE__SQL_ALCHEMY_CONN or AIRFLOW__CORE__SQL_ALCHEMY_CONN."""
    url_file: FilePath | None = None
    """A file that holds the URL. Read at each new connection."""
    password_file: FilePath | None = None
    """A file whose content replaces the URL's password. Read at each new connection, so the
    password can rotate."""
    schema_name: str | None = Field(default=None, alias="schema")
    """Where the tables are, if Airflow's sql_alchemy_schema moves them."""
    transaction_timeout: PositiveDuration = timedelta(seconds=2)
    """The longest that one of our transactions may last, and so hold up a migration."""
    socket_timeout: PositiveDuration = timedelta(seconds=10)
    """How long to wait for a server that does not answer."""
    tls: TlsSettings = TlsSettings()


class DeadlockSettings(Section):
    enabled: bool = True
    error_log: FilePath | None = None
    """The server's log file, if it can be mounted: the only source that explains every deadlock.
    For PostgreSQL it may also be the log's directory, or a pattern. Rotation is followed."""
    storm_interval: Duration = timedelta(milliseconds=50)
    """Without error_log, the shortest pause between two looks for deadlocks within one poll: on
    MySQL during a storm, and on PostgreSQL always. 0s switches these looks off."""
    long_lock_wait: Duration = timedelta(seconds=2)
    """A lock wait of this age is logged, with the statement that blocks it."""


class VanishedSettings(Section):
    enabled: bool = True
    audit_window: Duration = timedelta(days=7)
    """The daemon audits the runs of this window at start, and then periodically. 0s: never.
    The check for incomplete runs looks back as far, and as often."""
    audit_interval: PositiveDuration = timedelta(hours=1)
    """The pause between two audits."""
    suspected_expiry: PositiveDuration = timedelta(days=1)
    """A suspected loss that nothing confirms in this time is resolved as expired."""
    stalled_after: PositiveDuration = timedelta(minutes=30)
    """A lost row that is back warns if its work has neither run nor moved for this long."""
    max_run_rows: PositiveInt = 250_000
    """A run with more task instances is named as not judged. Each takes about 1 KB of memory."""


class GraceSettings(Section):
    """How long each condition must last before it is an incident."""

    dangling_trigger_id: Duration = timedelta(0)
    """Even at 0s, a condition must be seen in two polls."""
    deferred_without_trigger: Duration = timedelta(seconds=30)
    stale_trigger_id: Duration = timedelta(seconds=60)
    unreferenced_trigger: Duration = timedelta(seconds=120)
    unowned_trigger: Duration = timedelta(seconds=120)
    overdue_timeout: Duration = timedelta(seconds=60)
    no_dag_version: Duration = timedelta(seconds=60)
    """This and the next also count from the row's last change, so an old row shows at once."""
    task_not_in_dag_version: Duration = timedelta(seconds=60)
    stalled_triggerer: Duration = timedelta(minutes=10)
    """How long a triggerer must end no deferral, and by how much some must be late."""
    watcher_without_trigger: Duration = timedelta(minutes=5)
    """After this it is suspected, and it is confirmed once its DAG has been parsed twice more."""


class TriggerSettings(Section):
    enabled: bool = True
    heartbeat_limit: PositiveDuration | None = None
    """A job with an older heartbeat is dead. If unset, it is learnt from the heartbeats."""
    capacity: PositiveInt | None = None
    """Triggers that one triggerer takes. If unset, it is learnt from what each one holds."""
    grace: GraceSettings = GraceSettings()


class IncompleteSettings(Section):
    enabled: bool = True
    grace: Duration = timedelta(minutes=10)
    """How long a run must have lacked its DAG, or its DAG version, before that is an incident."""


class AirflowSettings(Section):
    name: str | None = None
    """What you call this Airflow, such as "prod-eu". Set it if you have several: it is shown on
    incidents, messages, pages and reports."""
    release: str | None = None
    """The exact release, such as "3.3.1". The schema cannot tell some releases apart."""
    row_level_locking: bool = True
    """Airflow's [scheduler] use_row_level_locking, which bears on the exposure."""
    parsing_cleanup_interval: PositiveDuration = timedelta(seconds=60)
    """Airflow's [scheduler] parsing_cleanup_interval: how often its scheduler deletes triggers."""
    ui_url: BaseUrl | None = None
    """Base URL of Airflow's UI, for links from the incident pages."""

    @field_validator("name")
    @classmethod
    def _is_name(cls, value: str | None) -> str | None:
        name = (value or "").strip()
        if len(name) > LONGEST_NAME or "\n" in name:
            raise ValueError(f"expected one line of at most {LONGEST_NAME} characters")
        if unseen := next((each for each in name if not each.isprintable()), None):
            raise ValueError(f"it holds the invisible character U+{ord(unseen):04X}")
        return name or None

    @field_validator("release")
    @classmethod
    def _is_release(cls, value: str | None) -> str | None:
        if value is not None and not re.match(r"\d{1,4}\.\d{1,4}\.\d{1,4}(?!\d)", value):
            raise ValueError("expected a release with three numbers, such as 3.3.1")
        return value


class PollSettings(Section):
    interval: PositiveDuration = timedelta(seconds=5)
    """How often each check reads the database (--interval)."""


class StateSettings(Section):
    dir: FilePath = Path("~/.local/state/ti-watchdog")
    """Where incidents, and what the checks have seen, are kept (--state-dir)."""


class IncidentSettings(Section):
    acknowledged: tuple[str, ...] = ()
    """Incidents that are dealt with, as ID:suspected, ID:record_only or ID:confirmed. An id alone
    covers only a suspicion. An entry covers the first occurrence; if the row is lost again the
    incident reopens, and ID:2:confirmed covers that. In the environment, separate with commas."""

    @field_validator("acknowledged", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return () if value is None else split_words(value)

    @field_validator("acknowledged")
    @classmethod
    def _are_ids(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        for place, entry in enumerate(value, 1):
            if not ACKNOWLEDGED_ENTRY.fullmatch(entry):
                raise ValueError(
                    f"entry {place} is not a whole incident id, or ID:OCCURRENCE, "
                    "with or without :suspected, :record_only or :confirmed"
                )
        return value


class MetricSettings(Section):
    max_label_values: PositiveInt = 100
    """Distinct values of a dag_id, table or signature label. The rest count as __other__."""


class LogSettings(Section):
    lines_per_group: PositiveInt = 10
    """Lines a minute on stdout for incidents of one cause, or deadlocks of one signature. The rest
    are summed up in one line, and all are stored. Lost rows are never held back."""


class Settings(Section):
    database: DatabaseSettings = DatabaseSettings()
    airflow: AirflowSettings = AirflowSettings()
    poll: PollSettings = PollSettings()
    state: StateSettings = StateSettings()
    http: HttpSettings = HttpSettings()
    vanished: VanishedSettings = VanishedSettings()
    triggers: TriggerSettings = TriggerSettings()
    deadlocks: DeadlockSettings = DeadlockSettings()
    incomplete: IncompleteSettings = IncompleteSettings()
    incidents: IncidentSettings = IncidentSettings()
    metrics: MetricSettings = MetricSettings()
    log: LogSettings = LogSettings()
    export: ExportSettings = ExportSettings()
    retention: RetentionSettings = RetentionSettings()
