"""Prints the Grafana dashboard. `make dashboard` writes it to deploy/helm/files/."""

import re
from functools import partial

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    logs,
    loki,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from ti_watchdog.deadlocks.signatures import DESCRIPTIONS

PROMETHEUS = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
LOKI = model.DataSourceRef(type_val="loki", uid="${loki}")

# @open_vanished_task_instances{confidence="confirmed"} or @innodb_total|postgresql_total
SHORT_SELECTOR = re.compile(r"@([\w|]+)(?:\{(.*?)\})?")

# Zero only while a copy can see, and has caught up. Otherwise the panel says that it has no value.
OR_ZERO_IF_SEEING = (
    ' or 0 * max(@check_state{check="vanished", state="ok"} == 1'
    ' and on (instance) @check_state{check="audit", state=~"ok|disabled"} == 1'
    " and on (instance) @caught_up == 1)"
)

# While one of these has this value, a copy's counters are behind, and another copy's count.
BLIND_TO_LOSSES = (('@check_state{check="vanished", state="failing"}', 1), ("@caught_up", 0))
BLIND_TO_DEADLOCKS = (('@check_state{check="deadlocks", state=~"failing|disabled"}', 1),)


def promql(short):
    """Expand each `@name{matchers}` to the full metric name, within the chosen deployment."""

    def expand(match):
        prefix = "" if match[1].startswith("process_") else "airflow_watchdog_"
        matchers = ", ".join(filter(None, ['job="$job"', match[2]]))
        if "|" in match[1]:
            return f'{{__name__=~"{prefix}({match[1]})", {matchers}}}'
        return f"{prefix}{match[1]}{{{matchers}}}"

    return SHORT_SELECTOR.sub(expand, short)


def query(expression, legend=""):
    return prometheus.Dataquery().expr(promql(expression)).legend_format(legend)


def panel(kind, title, description, queries, width, height=8, source=PROMETHEUS):
    return (
        kind.Panel()
        .title(title)
        .description(description)
        .datasource(source)
        .targets([each.ref_id(chr(ord("A") + place)) for place, each in enumerate(queries)])
        .span(width)
        .height(height)
    )


def number(title, description, expression, color, width=3):
    """A count that is green at zero, `color` above it, and grey when it is not known."""
    steps = [model.Threshold(None, "gray"), model.Threshold(0, "green"), model.Threshold(1, color)]
    return (
        panel(stat, title, description, [query(expression).instant()], width, height=5)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_mode(options.BigValueColorMode.BACKGROUND)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .no_value("Unknown")
        .decimals(0)
    )


def graph(title, description, *queries, unit="short", width=8, totals=()):
    legend = (
        common.VizLegendOptions()
        .calcs(list(totals))
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )
    ranges = [each.range() for each in queries]
    return (
        panel(timeseries, title, description, ranges, width)
        .unit(unit)
        .min(0)
        .fill_opacity(10)
        .legend(legend)
    )


def bars(title, description, *queries, width=8):
    """Events: a bar for each step, which starts at its time, and their total in the legend."""
    return (
        graph(title, description, *queries, width=width, totals=["sum"])
        .interval("1m")
        .max_data_points(120)
        .draw_style(options.GraphDrawStyle.BARS)
        .bar_alignment(options.BarAlignment.AFTER)
        .fill_opacity(60)
        .decimals(0)
    )


def listing(title, description, expression, value_name, width=8):
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": value_name}}
    rows = query(expression).instant().format(PromQueryFormat.TABLE)
    return panel(table, title, description, [rows], width).with_transformation(
        model.DataTransformerConfig(id_val="organize", options=columns)
    )


def open_losses(matchers, gauge="open_vanished_task_instances"):
    per_copy = f"sum by (instance) (@{gauge}{{{matchers}}})"
    return f"max({per_copy}){OR_ZERO_IF_SEEING}"


def in_each_step(in_the_last_minute):
    """Adds up the minutes, so that each event is in exactly one step.

    increase() will not do: it extrapolates, and misses the first value of a series. The step looks
    forward, because Grafana rounds "now" down to its start. The millisecond keeps the minute on a
    step's edge out of two steps, whichever edges this Prometheus includes.
    """
    return f"sum_over_time((\n{in_the_last_minute}\n)[$__interval:1m] offset -${{__interval}}1ms)"


def events(counter, label="job", blind=(), is_found_again=False):
    """Events that every copy counts, though not in the same second nor from the same number.

    `is_found_again` says that a copy which has lost its state counts old events once more.
    """

    def by_copy(series, offset=""):
        unless = (f" unless on (instance) {each}{offset} == {value}" for each, value in blind)
        return f"(sum by (instance, {label}) ({series}{offset}){''.join(unless)})"

    def most(copies):
        return f"max by ({label}) ({copies})"

    # A copy that went without a word keeps its last value for five minutes.
    now = by_copy(f"@{counter} and present_over_time(@{counter}[90s])")
    before = by_copy(f"@{counter}", " offset 1m")
    last_known = f"last_over_time({now}[1d:1m] offset 1m)"
    # The first that has a value counts.
    ways = [
        # The highest of the copies that have counted all through the minute.
        f"{most(f'{now} >= {before}')} - {most(f'{before} <= {now}')}",
        # A series that began within the minute, on a copy that was there before.
        label == "signature"
        and most(f"({now} unless on (instance, {label}) {before}) and on (instance) {before}"),
        # Every copy has restarted, perhaps under a new name: go on from where one left off.
        f"{most(now)} - {most(f'{last_known} <= on ({label}) group_left () {most(now)}')}",
        # Or the count has begun again. With no history at all, its events may be of any age.
        not is_found_again and f"{most(now)} and on () {last_known}",
    ]
    return in_each_step("\nor ".join(f"({way})" for way in ways if way))


def own_events(counter, label):
    """Events of a single copy, which counts them from zero at each start."""
    before = f"last_over_time(@{counter}[1d] offset 1m)"
    rise = f"@{counter} - {before} >= 0 or (@{counter} and on () {before})"
    return in_each_step(f"sum by ({label}) ({rise})")


def lost_now():
    yield number(
        "Lost task instances",
        "Work neither back nor acknowledged. Unknown: the watchdog is blind, absent or starting.",
        open_losses('confidence="confirmed", outcome!="record_only"'),
        "red",
    )
    yield number(
        "In green runs",
        "Lost from runs that Airflow shows as successful.",
        open_losses('confidence="confirmed", outcome="silent_success"'),
        "red",
    )
    yield number(
        "In runs that can never end",
        "Each such run holds a max_active_runs slot.",
        open_losses('confidence="confirmed", outcome="stranded"'),
        "red",
    )
    yield number(
        "Back, but not done",
        "The row is back, but its work failed or has stalled, "
        "or tasks that ran without it have not run again.",
        open_losses('work=~"failed|children_not_rerun|stalled"', "unsettled_task_instances"),
        "orange",
    )
    yield number(
        "Lost records",
        "Deleted after they had finished. Nothing needs to run again, so these do not page.",
        open_losses('confidence="confirmed", outcome="record_only"'),
        "yellow",
    )
    yield number(
        "Suspected",
        "The evidence is short, so these do not page.",
        open_losses('confidence="suspected"'),
        "yellow",
    )
    yield number(
        "Orphaned triggers",
        "Those that have outlasted their grace period.",
        "sum(max by (cause) (@orphaned_triggers))"
        ' and on () @check_state{check="triggers", state="ok"} == 1',
        "orange",
    )
    yield number(
        "Blind checks",
        "Checks that fail on every copy.",
        'sum(min by (check) (@check_state{state="failing"}))',
        "red",
    )


def losses():
    yield listing(
        "Open losses by DAG and outcome",
        "`ti-watchdog incidents list` names each row.",
        "max by (dag_id, outcome, confidence) (@open_vanished_task_instances)",
        "task instances",
        width=12,
    ).no_value("None known")
    yield graph(
        "Open losses over time",
        "Confirmed losses.",
        query(
            'max by (dag_id, outcome) (@open_vanished_task_instances{confidence="confirmed"})',
            "{{dag_id}}: {{outcome}}",
        ),
        width=12,
    ).no_value("None known")
    yield graph(
        "Damaged DAGs and runs",
        "With an open loss of work. Five DAGs or twenty runs are a storm.",
        query("max(@damaged_dags)", "DAGs"),
        query("max(@damaged_runs)", "runs"),
        width=6,
    )
    found = partial(events, blind=BLIND_TO_LOSSES, is_found_again=True)
    yield bars(
        "New losses by cause",
        "Confirmed losses, at the time when they were found.",
        query(found("vanished_task_instances_total", "cause"), "{{cause}}"),
        width=6,
    )
    yield bars(
        "Ordinary removals",
        "Rows that Airflow removed on purpose. They raise nothing.",
        query(found("explained_removals_total", "reason"), "{{reason}}"),
        width=6,
    )
    yield listing(
        "Exposure to the upstream faults",
        "`ti-watchdog doctor` explains each. The guard mends both.",
        "max by (fault, exposed) (@exposure) == 1",
        "current",
        width=6,
    )


def incomplete_runs():
    yield number(
        "Incomplete runs",
        "Green without their work, red with no failed task, or unable to end, with no row lost. "
        "These do not page.",
        "sum(max by (cause) (@incomplete_runs))"
        ' and on () @check_state{check="incomplete", state="ok"} == 1',
        "orange",
    )
    yield graph(
        "Incomplete runs by cause",
        "`ti-watchdog incidents list --kind incomplete` names each run.",
        query("max by (cause) (@incomplete_runs)", "{{cause}}"),
        width=21,
    ).height(5)


def triggers():
    yield graph(
        "Orphans by cause",
        "Zero on a healthy Airflow.",
        query("max by (cause) (@orphaned_triggers)", "{{cause}}"),
        query("max(@stalled_triggerers)", "stalled_triggerer"),
        width=6,
    )
    yield graph(
        "Deferred task instances",
        "A steady rise with a fresh heartbeat is a triggerer that is alive but stuck.",
        query("max(@deferred_task_instances)", "deferred"),
        width=6,
    )
    yield graph(
        "Longest waits",
        "Of a task that is deferred, and of one that has resumed and not started.",
        query("max(@oldest_deferral_seconds)", "deferred"),
        query("max(@oldest_resumed_seconds)", "resumed, not started"),
        unit="s",
        width=6,
    )
    yield graph(
        "Heartbeat age",
        "Of each component's freshest job.",
        query("min by (component) (@heartbeat_age_seconds)", "{{component}}"),
        unit="s",
        width=6,
    )


def deadlocks():
    seen = partial(events, blind=BLIND_TO_DEADLOCKS)
    yield bars(
        "Deadlocks by signature",
        "Captured reports in Airflow's schema. A signature names the statements that met:\n"
        + "".join(f"\n- **{name}**: {text}" for name, text in sorted(DESCRIPTIONS.items())),
        query(seen("deadlock_reports_total", "signature"), "{{signature}}"),
        width=12,
    )
    yield bars(
        "Deadlocks by the server's count",
        "If many have no report, `ti-watchdog doctor` says how to capture all.",
        query(seen("innodb_deadlocks_total|postgresql_deadlocks_total"), "all"),
        query(seen("uncaptured_deadlocks_total"), "no report"),
        query(seen("other_schema_deadlocks_total"), "other schemas"),
        width=12,
    )
    yield graph("Lock waits", "On Airflow's tables.", query("max(@lock_waits)", "waiting"))
    yield bars(
        "Lock wait time-outs",
        "MySQL's error 1205, on the whole server.",
        query(seen("lock_wait_timeouts_total"), "timed out"),
    )
    yield graph(
        "Longest lock wait",
        "On Airflow's tables.",
        query("max(@oldest_lock_wait_seconds)", "age"),
        unit="s",
    )


def own_health():
    yield listing(
        "Checks",
        "How many copies have each check in each state.",
        "sum by (check, state) (@check_state) > 0",
        "copies",
    )
    yield graph(
        "Time since each check succeeded",
        "On the freshest copy.",
        query("time() - max by (check) (@check_last_success_timestamp_seconds > 0)", "{{check}}"),
        unit="s",
    )
    yield bars(
        "Failed polls",
        "Of all copies together. The log's check_failing line says why.",
        query(own_events("check_errors_total", "check"), "{{check}}"),
    )
    yield graph(
        "Poll time",
        "On the slowest copy. A large run's verdict can take several polls.",
        query("max by (check) (@check_duration_seconds)", "{{check}}"),
        query("max(@longest_verdict_wait_seconds)", "longest wait for a verdict"),
        unit="s",
        width=6,
    )
    yield graph(
        "What is watched",
        "The cost of a poll follows the first two. Unjudged runs had no usable DAG structure.",
        query("max(@watched_runs)", "runs"),
        query("max(@watched_task_instances)", "task instances"),
        query("max(@unjudged_runs)", "unjudged runs"),
        width=6,
    )
    yield graph(
        "Memory",
        "Resident.",
        query("@process_resident_memory_bytes", "{{instance}}"),
        unit="bytes",
        width=6,
    )
    yield graph(
        "CPU",
        "As a share of one core.",
        query("rate(@process_cpu_seconds_total[$__rate_interval])", "{{instance}}"),
        unit="percentunit",
        width=6,
    )
    yield graph(
        "Changes that wait for delivery",
        "The log's delivery_failed line says why.",
        query("max by (sink) (@undelivered_changes)", "{{sink}}"),
    )
    yield bars(
        "Refused messages",
        "The log's delivery_refused line says why.",
        query(events("refused_messages_total", "sink"), "{{sink}}: refused"),
        query(events("dropped_messages_total", "sink"), "{{sink}}: dropped"),
    )
    yield listing(
        "Airflow",
        "The setting airflow.name, which should be the same on every copy.",
        "count by (deployment) (@deployment_info)",
        "copies",
    )


def incident_log():
    lines = loki.Dataquery().expr(
        '{${loki_selector:raw}} | json event, status, summary, id | event="incident"'
        ' | line_format "{{.status}} {{.id}} {{.summary}}"'
    )
    description = "One line when an incident opens and one for each change."
    return (
        panel(logs, "Incidents", description, [lines], width=24, height=12, source=LOKI)
        .show_time(True)
        .wrap_log_message(True)
        .enable_log_details(True)
    )


def build():
    board = (
        dashboard.Dashboard("Airflow task instance watchdog")
        .uid("ti-watchdog")
        .tags(["airflow", "ti-watchdog"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(
            dashboard.QueryVariable("job")
            .label("Deployment")
            .datasource(PROMETHEUS)
            .query("label_values(airflow_watchdog_build_info, job)")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
        )
        .with_variable(dashboard.DatasourceVariable("loki").label("Loki (optional)").type("loki"))
        .with_variable(
            dashboard.TextBoxVariable("loki_selector")
            .label("Log stream")
            .default_value('container="ti-watchdog"')
        )
    )
    rows = {
        "Is anything lost now?": lost_now,
        "Losses": losses,
        "Incomplete runs": incomplete_runs,
        "Triggers": triggers,
        "Deadlocks and locks": deadlocks,
        "The watchdog's health and cost": own_health,
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for each in panels():
            board.with_panel(each)
    # Collapsed, so that it asks for nothing where there is no Loki.
    board.with_row(dashboard.Row("Incidents from Loki").collapsed(True).with_panel(incident_log()))
    built = board.build()
    every_panel = [*built.panels, *built.panels[-1].panels]
    for panel_id, each in enumerate(every_panel, 1):
        each.id_val = panel_id
    return built


if __name__ == "__main__":
    print(JSONEncoder(sort_keys=True, indent=2).encode(build()))
