# Every setting of ti-watchdog, with its default. Use it with: ti-watchdog run --config FILE
# Flags override the environment (TI_WATCHDOG__SECTION__KEY), which overrides this file.
# Durations are written 500ms, 5s, 10m, 48h or 7d.

database:
  # SQLAlchemy URL of Airflow's metadata database (--db-url). Airflow's driver names work. Unset:
  # url_file, then AIRFLOW__DATABASE__SQL_ALCHEMY_CONN or AIRFLOW__CORE__SQL_ALCHEMY_CONN.
  url: null
  # A file that holds the URL. Read at each new connection.
  url_file: null
  # A file whose content replaces the URL's password. Read at each new connection, so the password
  # can rotate.
  password_file: null
  # Where the tables are, if Airflow's sql_alchemy_schema moves them.
  schema: null
  # The longest that one of our transactions may last, and so hold up a migration.
  transaction_timeout: 2s
  # How long to wait for a server that does not answer.
  socket_timeout: 10s
  tls:
    # One of disable, require, verify-ca, verify-full. Unset: as the URL says, or verify-full when
    # ca_file is set.
    mode: null
    # The certificate authority that signed the server's certificate.
    ca_file: null
    # A client certificate, if the server asks for one.
    cert_file: null
    # The client certificate's key.
    key_file: null

airflow:
  # What you call this Airflow, such as "prod-eu". Set it if you have several: it is shown on
  # incidents, messages, pages and reports.
  name: null
  # The exact release, such as "3.3.1". The schema cannot tell some releases apart.
  release: null
  # Airflow's [scheduler] use_row_level_locking, which bears on the exposure.
  row_level_locking: true
  # Airflow's [scheduler] parsing_cleanup_interval: how often its scheduler deletes triggers.
  parsing_cleanup_interval: 1m
  # Base URL of Airflow's UI, for links from the incident pages.
  ui_url: null

poll:
  # How often each check reads the database (--interval).
  interval: 5s

state:
  # Where incidents, and what the checks have seen, are kept (--state-dir).
  dir: ~/.local/state/ti-watchdog

http:
  # Where to serve metrics, probes, pages and the API (--listen).
  listen: 127.0.0.1:9742
  # Opens the pages and the API, as a bearer token or as a browser's password. Without one they are
  # served only while listen is a loopback address. Metrics, probes and the runbooks never need it.
  token: null
  # A file that holds the token. Read at each request, so the token can rotate.
  token_file: null
  # Where people reach the pages, for links in messages and to the alerts' runbooks.
  external_url: null

vanished:
  enabled: true
  # The daemon audits the runs of this window at start, and then periodically. 0s: never. The check
  # for incomplete runs looks back as far, and as often.
  audit_window: 7d
  # The pause between two audits.
  audit_interval: 1h
  # A suspected loss that nothing confirms in this time is resolved as expired.
  suspected_expiry: 1d
  # A lost row that is back warns if its work has neither run nor moved for this long.
  stalled_after: 30m
  # A run with more task instances is named as not judged. Each takes about 1 KB of memory.
  max_run_rows: 250000

triggers:
  enabled: true
  # A job with an older heartbeat is dead. If unset, it is learnt from the heartbeats.
  heartbeat_limit: null
  # Triggers that one triggerer takes. If unset, it is learnt from what each one holds.
  capacity: null
  # How long each condition must last before it is an incident.
  grace:
    # Even at 0s, a condition must be seen in two polls.
    dangling_trigger_id: 0s
    deferred_without_trigger: 30s
    stale_trigger_id: 1m
    unreferenced_trigger: 2m
    unowned_trigger: 2m
    overdue_timeout: 1m
    # This and the next also count from the row's last change, so an old row shows at once.
    no_dag_version: 1m
    task_not_in_dag_version: 1m
    # How long a triggerer must end no deferral, and by how much some must be late.
    stalled_triggerer: 10m
    # After this it is suspected, and it is confirmed once its DAG has been parsed twice more.
    watcher_without_trigger: 5m

deadlocks:
  enabled: true
  # The server's log file, if it can be mounted: the only source that explains every deadlock. For
  # PostgreSQL it may also be the log's directory, or a pattern. Rotation is followed.
  error_log: null
  # Without error_log, the shortest pause between two looks for deadlocks within one poll: on MySQL
  # during a storm, and on PostgreSQL always. 0s switches these looks off.
  storm_interval: 50ms
  # A lock wait of this age is logged, with the statement that blocks it.
  long_lock_wait: 2s

incomplete:
  enabled: true
  # How long a run must have lacked its DAG, or its DAG version, before that is an incident.
  grace: 10m

incidents:
  # Incidents that are dealt with, as ID:suspected, ID:record_only or ID:confirmed. An id alone
  # covers only a suspicion. An entry covers the first occurrence; if the row is lost again the
  # incident reopens, and ID:2:confirmed covers that. In the environment, separate with commas.
  acknowledged: []

metrics:
  # Distinct values of a dag_id, table or signature label. The rest count as __other__.
  max_label_values: 100

log:
  # Lines a minute on stdout for incidents of one cause, or deadlocks of one signature. The rest are
  # summed up in one line, and all are stored. Lost rows are never held back.
  lines_per_group: 10

# Where incidents go besides stdout.
export:
  # A JSON Lines file with every change of every incident.
  file:
    path: null
    # The size at which the file is renamed to PATH.1.
    max_size: 100MiB
    # How many renamed files are kept.
    backups: 5
  # POSTs JSON: one message for the like incidents of a run, a cause or a signature.
  webhook:
    url: null
    # A file that holds the URL. Read for each message.
    url_file: null
    # The kinds of incident to send. In the environment, separate with commas.
    kinds:
    - vanished_task_instance
    - orphaned_trigger
    - deadlock
    - incomplete_run
    timeout: 10s
    # Sent as a bearer token.
    token: null
  # A Slack incoming webhook. It gets confirmed incidents only, at a message a second.
  slack:
    url: null
    # A file that holds the URL. Read for each message.
    url_file: null
    # The kinds of incident to send. In the environment, separate with commas.
    kinds:
    - vanished_task_instance
    - orphaned_trigger
    - deadlock
    - incomplete_run
    timeout: 10s

# How long resolved incidents are kept. None is dropped while it has work left to do.
retention:
  # Counted from an incident's last change.
  max_age: 90d
  # Past this size of the state file, the oldest resolved incidents go first.
  max_size: 500MiB
