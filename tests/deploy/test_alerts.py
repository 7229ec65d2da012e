"""The life of each alert, checked by `promtool test rules`.

Series have one sample a minute, in promtool's notation: `1x9` is ten ones, `_x5` five gaps.
"""

import re
from functools import partial

import pytest
import yaml

from tests.deploy.charts import CHART, DEPLOY, EVERYTHING_ON, one, render
from tests.support.processes import run
from tests.support.programs import CHECKOUT, system_program
from ti_watchdog.daemon.metrics import CATALOG, PREFIX
from ti_watchdog.metadb.exposure import StaysOut

RULE_FILE = CHART / "files" / "alerts.yaml"
GROUPS = yaml.safe_load(RULE_FILE.read_text())["groups"]
ALERTS = [rule for group in GROUPS for rule in group["rules"] if "alert" in rule]
SERVICE = "http://ti-watchdog.airflow.svc:9742"
JOB = "airflow/ti-watchdog"
ALWAYS = "1x120"
SHOWN_LABELS = ("dag_id", "open_losses", "cause", "check", "state", "process", "work", "wave")

VANISHED = 'alertname="AirflowTaskInstanceVanished", dag_id="etl"'
GREEN = 'alertname="AirflowRunSucceededWithLostWork", dag_id="etl"'
RECORD = 'alertname="AirflowTaskRecordLost", dag_id="etl"'
DEADLOCKS = 'alertname="AirflowDeadlockRateHigh"'
ABSENT = 'alertname="AirflowWatchdogAbsent"'
STORM = 'alertname="AirflowLossStorm"'
DROPPED = 'alertname="AirflowWatchdogMessageDropped"'


def wave(minute):
    return f'alertname="AirflowNewWaveOfLosses", wave="{minute * 60}"'


def again(open_losses):
    return (
        f'alertname="AirflowTaskInstanceVanishedAgain", dag_id="etl", open_losses="{open_losses}"'
    )


def not_redone(work):
    return f'alertname="AirflowLostWorkNotRedone", dag_id="etl", work="{work}"'


def series(name, values, copy="a", job=JOB, **labels):
    labels |= {"namespace": "airflow", "job": job, "instance": copy, "pod": copy}
    matchers = ",".join(f'{label}="{value}"' for label, value in labels.items())
    return {"series": f"{PREFIX}{name}{{{matchers}}}", "values": values}


def watchdog(up=ALWAYS, audited=None, **who):
    return [
        series("build_info", up, **who),
        series("state_up", up, **who),
        series("last_audit_timestamp_seconds", audited or up, **who),
    ]


def lost(count, newest=None, outcome="run_active", confidence="confirmed", dag_id="etl", **who):
    labels = {"dag_id": dag_id, "outcome": outcome, "confidence": confidence}
    found = [series("open_vanished_task_instances", count, **labels, **who)]
    if newest:
        found.append(series("dag_last_vanished_timestamp_seconds", newest, dag_id=dag_id, **who))
    return found


def damaged(dags, runs=None, **who):
    return [series("damaged_dags", dags, **who), series("damaged_runs", runs or dags, **who)]


def unsettled(count, work):
    return series("unsettled_task_instances", count, dag_id="etl", work=work)


def deadlocks(reports, uncaptured="0x60", **who):
    return [
        series("deadlock_reports_total", reports, table="task_instance", signature="known", **who),
        series("uncaptured_deadlocks_total", uncaptured, **who),
    ]


def check(name, last_success, copy="a", **states):
    return [
        series("check_last_success_timestamp_seconds", last_success, copy, check=name),
        *(series("check_state", v, copy, check=name, state=state) for state, v in states.items()),
    ]


def guard(active, exposed):
    return [
        series("guard_active", active, process="scheduler"),
        series("exposure", exposed, fault="trigger_cascade", exposed="yes"),
    ]


def stays_out(values, reason="unknown_code"):
    return series("guard_stays_out", values, reason=reason)


def promtool_test(directory, rule_file, inputs, timeline, names=".+", whole_alerts=()):
    """`timeline` maps minutes to all the alerts that fire then. Each must fire just once."""
    alerts = f'ALERTS{{alertstate="firing", alertname=~"{names}"}}'
    firing = f"count by (alertname, {', '.join(SHOWN_LABELS)}) ({alerts})"
    expectations = [
        {
            "expr": firing,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f"{{{alert}}}", "value": 1} for alert in alerts],
        }
        for minutes, alerts in timeline.items()
        for minute in ([minutes] if isinstance(minutes, int) else minutes)
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": expectations}
    test["alert_rule_test"] = list(whole_alerts)
    suite = {"rule_files": [str(rule_file)], "evaluation_interval": "30s", "tests": [test]}
    (directory / "test.yaml").write_text(yaml.safe_dump(suite))
    run(system_program("promtool", "prometheus"), "test", "rules", directory / "test.yaml")


def rules_of_the_chart(directory, **values):
    rules = directory / "rules.yaml"
    rules.write_text(yaml.safe_dump(one(render(EVERYTHING_ON | values), "PrometheusRule")["spec"]))
    return rules


STORIES = {
    "a healthy Airflow raises nothing": (
        [
            *watchdog(),
            *check("vanished", "0+60x120", ok=ALWAYS, failing="0x120"),
            *check("deadlocks", "0x120", unpermitted=ALWAYS, failing="1 0x119"),
            *check("triggers", "0x120", disabled=ALWAYS, failing="0x120"),
            *lost(ALWAYS, confidence="suspected", outcome="silent_success"),
            series("orphaned_triggers", "0x120", cause="unowned_trigger"),
            series("orphaned_triggers", ALWAYS, cause="stale_trigger_id"),
            series("stalled_triggerers", "0x120"),
            series("oldest_lock_wait_seconds", "3x120"),
            series("last_dropped_message_timestamp_seconds", "0x120"),
            *damaged("0x120"),
        ],
        {range(30): []},
    ),
    "the very first loss fires, and ends when it is dealt with": (
        [*watchdog(), *lost("_x5 1x9 stale", "_x5 300x9 stale")],
        {4: [], range(5, 15): [VANISHED], range(15, 30): []},
    ),
    "a loss fires again after an earlier one has ended": (
        [*watchdog(), *lost("1x4 stale _x4 1x9", "1x4 stale _x4 600x9")],
        {4: [VANISHED], 7: [], range(10, 19): [VANISHED]},
    ),
    "each later loss fires while the first is open": (
        [*watchdog(), *lost("1x9 2x2 3x30", "1x9 600x2 780x30")],
        {9: [VANISHED], 10: [VANISHED, again(2)], 13: [VANISHED, again(3)], 25: [VANISHED]},
    ),
    "a later loss fires though another ends at that moment": (
        [*watchdog(), *lost("1x30", "1x9 600x20")],
        {9: [VANISHED], 10: [VANISHED, again(1)]},
    ),
    "dealing with one of two losses starts nothing": (
        [*watchdog(), *lost("2x9 1x20", "60x9 1x20")],
        {range(25): [VANISHED]},
    ),
    "dealing with all losses ends both alerts at once": (
        [*watchdog(), *lost("1x4 2x1 stale", "1x4 300x1 stale")],
        {6: [VANISHED, again(2)], 7: []},
    ),
    "each DAG fires for itself": (
        [*watchdog(), *lost(ALWAYS), *lost("_x5 1x9", dag_id="reports")],
        {4: [VANISHED], 5: [VANISHED, VANISHED.replace("etl", "reports")]},
    ),
    "three copies fire once, though they find the loss at different times": (
        [
            *(each for copy in "abc" for each in watchdog(copy=copy)),
            *lost("_x5 1x30", "_x5 300x30", copy="a"),
            *lost("_x6 1x30", "_x6 360x30", copy="b", outcome="failed"),
            *lost("_x7 1x30", "_x7 420x30", copy="c"),
        ],
        {range(5, 30): [VANISHED]},
    ),
    "a restart with the state kept changes nothing": (
        [
            *watchdog("1x9 stale _x2 1x30"),
            *lost("2x9 stale _x2 2x30", "5x9 stale _x2 5x30", outcome="silent_success"),
        ],
        {range(30): [VANISHED, GREEN]},
    ),
    "a new pod that finds the losses again one by one changes nothing": (
        [
            *watchdog("1x9 stale"),
            *lost("3x9 stale", "5x9 stale"),
            *watchdog("_x12 1x30", audited="_x16 1x26", copy="b"),
            *lost("_x14 1 2 3x26", "_x14 840 900 960x26", copy="b"),
        ],
        {range(35): [VANISHED]},
    ),
    "a restart does not bring back a loss that was dealt with": (
        [*watchdog("1x9 stale _x2 1x30"), *lost("1x7 stale")],
        {7: [VANISHED], range(8, 20): []},
    ),
    "a loss acknowledged through the settings ends after the restart": (
        [*watchdog("1x9 stale _x1 1x30"), *lost("1x9 stale")],
        {11: [VANISHED], 12: []},
    ),
    "a loss ends also where the audit is switched off": (
        [
            series("build_info", ALWAYS),
            series("state_up", ALWAYS),
            *check("audit", "0x120", disabled=ALWAYS),
            *lost("1x4 stale _x4 1x9", "1x4 stale _x4 600x4 900x4"),
        ],
        {4: [VANISHED], 5: [], 15: [VANISHED, again(1)]},
    ),
    "a new pod with the audit off ends nothing before its first poll": (
        [
            series("build_info", ALWAYS),
            series("state_up", ALWAYS),
            series("caught_up", "1x4 0x4 1x30"),
            *check("audit", "0x120", disabled=ALWAYS),
            *lost("1x4 stale"),
        ],
        {range(10): [VANISHED], 10: []},
    ),
    "a run that ends green fires as such": (
        [*watchdog(), *lost("1x4 stale"), *lost("_x5 1x9 stale", outcome="silent_success")],
        {4: [VANISHED], 5: [VANISHED, GREEN], 15: []},
    ),
    "a run that can never end fires as such": (
        [*watchdog(), *lost("1x9 stale", outcome="stranded")],
        {0: [VANISHED, 'alertname="AirflowRunCanNeverEnd", dag_id="etl"'], 10: []},
    ),
    "lost records warn, however many follow, and end when they are dealt with": (
        [*watchdog(), *lost("_x5 1x4 3x4 stale", outcome="record_only")],
        {4: [], range(5, 15): [RECORD], 15: []},
    ),
    "a lost record beside lost work is no further loss": (
        [*watchdog(), *lost(ALWAYS, ALWAYS), *lost("_x5 1x30", outcome="record_only")],
        {4: [VANISHED], range(5, 20): [VANISHED, RECORD]},
    ),
    "a lost record that its run comes to need pages": (
        [*watchdog(), *lost("1x4 stale", outcome="record_only"), *lost("_x5 1x9", "_x5 1x9")],
        {4: [RECORD], 5: [VANISHED]},
    ),
    "work that fails once the row is back warns until it runs again": (
        [
            *watchdog(),
            unsettled("1x4 stale _x9 1x9", "running"),
            unsettled("_x5 1x9 stale", "failed"),
        ],
        {range(7): [], range(7, 15): [not_redone("failed")], range(15, 25): []},
    ),
    "work that has stalled warns until it moves": (
        [
            *watchdog(),
            unsettled("1x4 stale _x9 1x9", "running"),
            unsettled("_x5 1x9 stale", "stalled"),
        ],
        {range(7): [], range(7, 15): [not_redone("stalled")], range(15, 25): []},
    ),
    "children that are not run again warn, also through a restart": (
        [
            *watchdog("1x9 stale _x2 1x30"),
            unsettled("1x9 stale _x2 1x4 stale", "children_not_rerun"),
        ],
        {range(2, 18): [not_redone("children_not_rerun")], 18: []},
    ),
    "children that a recovery clears a moment later raise nothing": (
        [*watchdog(), unsettled("_x5 1 stale", "children_not_rerun")],
        {range(12): []},
    ),
    "stranded deferred tasks fire once, through a new pod's grace period": (
        [
            *watchdog(),
            series("orphaned_triggers", "0x4 7x4 stale", cause="unowned_trigger"),
            series("orphaned_triggers", "_x11 0x1 7x6 0x20", "b", cause="unowned_trigger"),
        ],
        {
            4: [],
            range(5, 20): ['alertname="AirflowDeferredTasksStranded", cause="unowned_trigger"'],
            26: [],
        },
    ),
    "rows that no triggerer will start are stranded too": (
        [
            *watchdog(),
            series("orphaned_triggers", "0x4 12x4 0x20", cause="no_dag_version"),
            series("orphaned_triggers", "0x19 1x9", cause="task_not_in_dag_version"),
        ],
        {
            4: [],
            5: ['alertname="AirflowDeferredTasksStranded", cause="no_dag_version"'],
            16: [],
            20: ['alertname="AirflowDeferredTasksStranded", cause="task_not_in_dag_version"'],
        },
    ),
    "a watcher without a trigger has an alert of its own, through a restart": (
        [
            *watchdog(),
            series("orphaned_triggers", "0x4 1x2 0x6 1 0x20", cause="watcher_without_trigger"),
        ],
        {4: [], range(5, 25): ['alertname="AirflowAssetWatcherWithoutTrigger"'], 26: []},
    ),
    "a stalled triggerer fires once for two copies, through a restart, and ends": (
        [
            *watchdog(),
            series("stalled_triggerers", "0x4 1x4 stale"),
            series("stalled_triggerers", "0x6 1x2 _x1 0 1x7 0x20", "b"),
        ],
        {4: [], range(5, 20): ['alertname="AirflowTriggererStalled"'], 26: []},
    ),
    "incomplete runs warn once for each cause, through a restart, and end": (
        [
            *watchdog(),
            series("incomplete_runs", "0x4 2x4 stale", cause="dag_gone"),
            series("incomplete_runs", "_x11 0 2x7 0x20", "b", cause="dag_gone"),
            series("incomplete_runs", "0x40", "b", cause="task_never_ran"),
        ],
        {4: [], range(5, 20): ['alertname="AirflowRunIncomplete", cause="dag_gone"'], 26: []},
    ),
    "a long lock wait fires and ends": (
        [*watchdog(), series("oldest_lock_wait_seconds", "0x4 45 0x20")],
        {4: [], 5: ['alertname="AirflowLongLockWait"'], 11: []},
    ),
    "deadlocks fire from the third, once for three copies": (
        [
            *watchdog(),
            *(each for copy in "abc" for each in deadlocks("9x19 11x4 12x30", copy=copy)),
        ],
        {24: [], 25: [DEADLOCKS], 36: []},
    ),
    "deadlocks of new signatures and those with no report count too": (
        [
            *watchdog(),
            *deadlocks("0x60", uncaptured="0x19 1x40"),
            series("deadlock_reports_total", "_x21 1x30", table="dag_run", signature="new"),
            series("deadlock_reports_total", "_x22 1x30", table="trigger", signature="newer"),
        ],
        {21: [], 22: [DEADLOCKS]},
    ),
    "two deadlocks just after a start are not taken for three": (
        [*watchdog(), *deadlocks("_x5 9 11x20")],
        {range(20): []},
    ),
    "deadlocks are added up across a new pod with the state, and while it was down": (
        [*watchdog(), *deadlocks("9x4 10 stale"), *deadlocks("_x8 11 12x30", copy="b")],
        {8: [], 9: [DEADLOCKS], 21: []},
    ),
    "and across one without it": (
        [*watchdog(), *deadlocks("9x4 10 stale"), *deadlocks("_x8 1 2x30", copy="b")],
        {8: [], 9: [DEADLOCKS], 21: []},
    ),
    "two deadlocks stay two while copies with different pasts come and go": (
        [
            *watchdog(),
            *deadlocks("40x1 41x1 stale _x2 42x2 stale _x3 42x9"),
            *deadlocks("0x2 1x1 2x5 stale 2x9", copy="b"),
        ],
        {range(20): []},
    ),
    "a blind copy does not hide the deadlocks that another sees": (
        [
            *watchdog(),
            *deadlocks("40x20"),
            *check("deadlocks", "0x20", failing=ALWAYS),
            *deadlocks("0x4 3x15", copy="b"),
        ],
        {4: [], 5: [DEADLOCKS]},
    ),
    "deadlocks of other schemas do not fire": (
        [
            *watchdog(),
            *deadlocks("0x30"),
            series("innodb_deadlocks_total", "90+5x30"),
            series("other_schema_deadlocks_total", "0+5x30"),
        ],
        {range(30): []},
    ),
    "PostgreSQL's deadlocks fire": (
        [*watchdog(), *deadlocks("0x30"), series("postgresql_deadlocks_total", "_ 70x8 74x20")],
        {range(10): [], 10: [DEADLOCKS]},
    ),
    "a failing check is blind after five minutes, and through a restart": (
        [
            *watchdog(),
            *check(
                "vanished", "0+60x9 540x9 stale _ 0x4 1620+60x9", failing="0x9 1x9 stale _ 1x4 0x9"
            ),
        ],
        {13: [], range(15, 27): ['alertname="AirflowWatchdogBlind", check="vanished"'], 27: []},
    ),
    "one copy that sees is enough": (
        [
            *watchdog(),
            *check("vanished", "0x30", failing=ALWAYS),
            *check("vanished", "0+60x30", "b", failing="0x30"),
        ],
        {range(30): []},
    ),
    "a run that waits five minutes for its verdict is reported until it has it": (
        [*watchdog(), series("longest_verdict_wait_seconds", "0 40 0+60x9 0x9")],
        {range(9): [], range(9, 12): ['alertname="AirflowRunNotJudged"'], 12: []},
    ),
    "but not if another copy has judged it": (
        [
            *watchdog(),
            series("longest_verdict_wait_seconds", "0+60x30"),
            series("longest_verdict_wait_seconds", "0x30", "b"),
        ],
        {range(30): []},
    ),
    "a revoked grant is reported, but not as blindness": (
        [*watchdog(), *check("vanished", "0x30", failing="0x30", unpermitted="1x9 0x20")],
        {
            4: [],
            9: ['alertname="AirflowWatchdogCheckCannotRun", check="vanished", state="unpermitted"'],
            10: [],
        },
    ),
    "a guard that a redeploy dropped is reported until it is back": (
        [*watchdog(), *guard("1x4 0x19 1x9", "0x4 1x19 0x9")],
        {14: [], range(15, 25): ['alertname="AirflowGuardDropped", process="scheduler"'], 25: []},
    ),
    "a guard that stays out is reported once, with its reason": (
        [*watchdog(), *guard("1x4 0x115", "0x4 1x115"), stays_out("_x5 1x115")],
        {14: [], (15, 100): ['alertname="AirflowGuardDropped"']},
    ),
    "so is one on a release too new to judge, whose clean-up is not recognised": (
        [
            *watchdog(),
            series("exposure", ALWAYS, fault="trigger_cascade", exposed="possibly"),
            stays_out(ALWAYS),
        ],
        {9: [], 10: ['alertname="AirflowGuardDropped"']},
    ),
    "but not one that is not needed against lost rows": (
        [
            *watchdog(),
            *guard("0x30", "0x30"),
            series("exposure", ALWAYS, fault="trigger_cascade", exposed="no"),
            stays_out(ALWAYS),
        ],
        {range(30): []},
    ),
    "an Airflow that never had the guard raises nothing": (
        [*watchdog(), *guard("0x30", "1x30")],
        {range(30): []},
    ),
    "nor does a guard that is not needed against lost rows": (
        [*watchdog(), *guard("1x4 0x25", "0x30")],
        {range(30): []},
    ),
    "nor does a guarded process that is down": (
        [*watchdog(), *guard("1x4 stale", "0x4 1x25")],
        {range(30): []},
    ),
    "a sink that stays down is reported": (
        [*watchdog(), series("undelivered_changes", "1x3 0 1x19 0x9", sink="webhook")],
        {19: [], 20: ['alertname="AirflowWatchdogExportStuck"'], 25: []},
    ),
    "a dropped message is reported for an hour, though it came before the first scrape": (
        [*watchdog(), series("last_dropped_message_timestamp_seconds", "_x3 120x2 stale")],
        {2: [], (3, 61): [DROPPED], 62: []},
    ),
    "a watchdog that never came is absent": (watchdog("_x20 1x9"), {4: [], 5: [ABSENT], 20: []}),
    "a watchdog that went is absent, and its losses end after an hour": (
        [*watchdog("1x9 stale"), *lost("1x9 stale")],
        {14: [VANISHED], (15, 60): [VANISHED, ABSENT], 75: [ABSENT]},
    ),
    "another deployment does not hide an absent one": (
        [*watchdog("1x9 stale"), *watchdog(job="staging/ti-watchdog")],
        {14: [], 15: [ABSENT]},
    ),
}


@pytest.mark.system
@pytest.mark.parametrize("story", STORIES)
def test_alert(tmp_path, story):
    promtool_test(tmp_path, RULE_FILE, *STORIES[story])


# Only the alerts for a whole deployment are compared.
STORMS = {
    "a storm builds up past the cap on labels, and lasts until its last loss is dealt with": (
        [
            *watchdog(),
            *lost("1 4 5 55x6 3 1 stale", dag_id="__other__"),
            *damaged("1 4 5 55x6 3 1 0x9"),
        ],
        {(0, 1): [], range(2, 13): [STORM], 13: []},
    ),
    "many runs of one DAG are a storm": (
        [*watchdog(), *lost("19 20"), *damaged("1 1", runs="19 20")],
        {0: [], 1: [STORM]},
    ),
    "the DAGs of two Airflows are not added up, nor those of two copies": (
        [
            each
            for who in ({}, {"copy": "b"}, {"job": "staging"})
            for each in (*watchdog(**who), *lost("4x3", **who), *damaged("4x3", **who))
        ],
        {3: []},
    ),
    "a new pod that finds a storm again makes no new storm and no wave": (
        [
            *watchdog("1x15 stale"),
            *lost("55x15 stale", "1x15 stale"),
            *damaged("55x15 stale"),
            *watchdog("_x17 1x9", audited="_x20 1x9", copy="b"),
            *lost("_x18 2 30 55x9", "_x18 1080 1140 1200x9", copy="b"),
            *damaged("_x17 0 2 30 55x9", copy="b"),
        ],
        {range(23): [STORM]},
    ),
    "a loss after a lull is a new wave, also in a storm and though another loss ends": (
        [*watchdog(), *lost("55x19 55x4 stale", "1x19 1200x4 stale"), *damaged("55x24 0x9")],
        {19: [STORM], (20, 24): [STORM, wave(20)], 26: []},
    ),
    "losses that never pause are a new wave each hour": (
        [*watchdog(), *lost("1+1x61")],
        {59: [], (60, 61): [wave(60)]},
    ),
}


@pytest.mark.system
@pytest.mark.parametrize("story", STORMS)
def test_alert_of_a_deployment(tmp_path, story):
    promtool_test(tmp_path, RULE_FILE, *STORMS[story], "AirflowLossStorm|AirflowNewWaveOfLosses")


@pytest.mark.system
def test_the_charts_storm_alert_has_the_counts_the_command_and_the_name(tmp_path):
    inputs = [
        *watchdog(),
        *lost("100x3"),
        *lost("20x3", outcome="silent_success", dag_id="__other__"),
        *lost("9x3", outcome="stranded"),
        *lost("7x3", outcome="record_only"),
        *damaged("55x3", runs="109x3"),
        series("deployment_info", ALWAYS, deployment="prod-eu"),
        series("deployment_info", ALWAYS, job="airflow/other", deployment="staging"),
    ]
    storm = {
        "exp_labels": {"namespace": "airflow", "job": JOB, "severity": "critical"},
        "exp_annotations": {
            "summary": "Airflow has lost many task instances.",
            "description": "129 task instance(s) are lost from 109 run(s) in 55 DAG(s). "
            "20 of them are in runs that Airflow shows as successful. "
            "9 are in runs that can never end. "
            "Run `ti-watchdog recover`, which changes nothing, to see the damaged runs and a plan "
            "for each.",
            "deployment": "prod-eu",
            "runbook_url": f"{SERVICE}/docs/runbooks.md#airflowlossstorm",
        },
    }
    expected = {"eval_time": "1m", "alertname": "AirflowLossStorm", "exp_alerts": [storm]}

    promtool_test(tmp_path, rules_of_the_chart(tmp_path), inputs, {}, whole_alerts=[expected])


@pytest.mark.system
@pytest.mark.parametrize("reason", StaysOut)
def test_the_alert_says_why_the_guard_stays_out(tmp_path, reason):
    inputs = [*watchdog(), *guard("0x30", "1x30"), stays_out(ALWAYS, reason.value)]
    alert = {
        "exp_labels": {"namespace": "airflow", "job": JOB, "severity": "warning"}
        | {"reason": reason.value},
        "exp_annotations": {
            "summary": "The guard is installed, but changes nothing.",
            "description": f"The guard stays out because {reason.in_words}. "
            "Task instances can be lost again. "
            "Run `ti-watchdog doctor` to see which process lacks the guard.",
            "deployment": JOB,
            "runbook_url": f"{SERVICE}/docs/runbooks.md#airflowguarddropped",
        },
    }
    expected = {"eval_time": "11m", "alertname": "AirflowGuardDropped", "exp_alerts": [alert]}

    promtool_test(tmp_path, rules_of_the_chart(tmp_path), inputs, {}, whole_alerts=[expected])


def with_the_page_replaced(directory):
    rules = directory / "rules.yaml"
    rules.write_text(RULE_FILE.read_text().replace("docs/runbooks.md", "https://wiki.example/dog"))
    return rules


INSTALLED = {
    "file": lambda _: RULE_FILE,
    "edited file": with_the_page_replaced,
    "chart": rules_of_the_chart,
    "sidecar": partial(rules_of_the_chart, deployment={"enabled": False}),
}


@pytest.mark.system
@pytest.mark.parametrize(
    ("way", "external_url", "page"),
    [
        ("file", None, "http://10.0.0.7:9742/docs/runbooks.md"),
        ("file", "https://example.com/dog", "https://example.com/dog/docs/runbooks.md"),
        ("edited file", None, "https://wiki.example/dog"),
        ("chart", None, f"{SERVICE}/docs/runbooks.md"),
        ("chart", "https://example.com", "https://example.com/docs/runbooks.md"),
        ("sidecar", None, "http://10.0.0.7:9742/docs/runbooks.md"),
        ("sidecar", "https://example.com", "https://example.com/docs/runbooks.md"),
    ],
)
def test_an_alert_has_a_whole_link_and_command_also_once_the_watchdog_is_gone(
    tmp_path, way, external_url, page
):
    up, who = "1x2 stale", {"copy": "10.0.0.7:9742"}
    options = {"etl": " --dag etl", "__other__": "", "etl; reboot": ""}
    inputs = [*watchdog(up, **who), *(s for dag in options for s in lost(up, dag_id=dag, **who))]
    inputs += watchdog(copy="10.0.0.8:9742", job="other")
    if external_url:
        inputs.append(series("external_url_info", up, url=external_url, **who))
    alerts = [
        {
            "exp_labels": {"namespace": "airflow", "job": JOB, "severity": "critical"}
            | {"dag_id": dag_id},
            "exp_annotations": {
                "summary": f"DAG {dag_id} has lost a task instance.",
                "description": f"1 task instance(s) of {dag_id} vanished from Airflow's database. "
                "Airflow will not report it. Run `ti-watchdog incidents list --kind vanished "
                f"--status open{option}` to see what is lost.",
                "deployment": JOB,
                "runbook_url": f"{page}#airflowtaskinstancevanished",
            },
        }
        for dag_id, option in options.items()
    ]
    expected = [
        {"eval_time": time, "alertname": "AirflowTaskInstanceVanished", "exp_alerts": alerts}
        for time in ("1m", "20m")
    ]

    promtool_test(tmp_path, INSTALLED[way](tmp_path), inputs, {}, whole_alerts=expected)


@pytest.mark.system
def test_the_charts_rules_fire_for_their_own_release_only(tmp_path):
    other = {"job": "airflow/other"}
    inputs = [*watchdog(), *lost(ALWAYS), *lost(ALWAYS, dag_id="reports", **other)]
    inputs += damaged("55x9", **other)

    promtool_test(tmp_path, rules_of_the_chart(tmp_path), inputs, {range(10): [VANISHED]})


@pytest.mark.system
def test_a_wrong_expectation_fails(tmp_path):
    with pytest.raises(AssertionError, match="FAILED"):
        promtool_test(tmp_path, RULE_FILE, watchdog(), {1: [VANISHED]})


@pytest.mark.system
def test_the_example_configuration_loads_the_rules():
    example = CHECKOUT / "deploy" / "prometheus" / "prometheus.yml"

    assert "rules found" in run(
        system_program("promtool", "prometheus"), "check", "config", example
    )


@pytest.mark.system
def test_the_collectors_recipe_scrapes_as_the_example_does(tmp_path):
    recipe = yaml.safe_load((DEPLOY / "integrations" / "otel-collector.yaml").read_text())
    example = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    scraping = recipe["receivers"]["prometheus"]["config"]
    (tmp_path / "scraping.yml").write_text(yaml.safe_dump(scraping))

    run(system_program("promtool", "prometheus"), "check", "config", tmp_path / "scraping.yml")
    assert scraping["scrape_configs"] == example["scrape_configs"]


def test_datadogs_recipe_names_metrics_that_exist():
    recipe = yaml.safe_load((DEPLOY / "integrations" / "datadog.yaml").read_text())
    (instance,) = recipe["instances"]

    named = {*instance["metrics"], *instance["share_labels"]}
    assert named <= {metric.name.removesuffix("_total") for metric in CATALOG}


def test_the_rules_use_only_metrics_that_exist():
    used = set(re.findall(rf"(?<![:\w]){PREFIX}(\w+)", RULE_FILE.read_text()))

    assert used
    assert used <= {metric.name for metric in CATALOG}


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group["name"])
def test_a_group_fits_mimir_and_does_not_depend_on_when_another_is_evaluated(group):
    expressions = " ".join(rule["expr"] for rule in group["rules"])
    recorded = {rule.get("record") for rule in group["rules"]}

    assert len(group["rules"]) <= 20
    assert set(re.findall(rf"\w+:{PREFIX}\w+:\w+", expressions)) <= recorded


def test_both_groups_mean_the_same_by_an_informed_copy():
    rules = (rule for group in GROUPS for rule in group["rules"])
    first, second = (rule["expr"] for rule in rules if "informed" in rule.get("record", ""))

    assert first == second


def test_the_runbook_links_differ_only_in_their_anchors():
    assert len({alert["annotations"]["runbook_url"].partition("#")[0] for alert in ALERTS}) == 1


def test_every_alert_names_its_airflow():
    assert [alert["alert"] for alert in ALERTS if "deployment" not in alert["annotations"]] == []


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_each_alert_links_to_its_runbook_and_ends_with_its_first_step(alert):
    anchor = alert["annotations"]["runbook_url"].partition("#")[2]
    sections = (CHECKOUT / "docs" / "runbooks.md").read_text().split("\n## ")

    [section] = [each for each in sections if each.partition("\n")[0].lower() == anchor]
    assert section.startswith(alert["alert"])
    assert re.findall(r"^\*\*(\w+)", section, re.MULTILINE) == ["Meaning", "Check", "Recover"]
    step = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", re.search(r"\*\*Check\.\*\* (.+)", section)[1])
    of_the_dag = (
        """ {{- if match "^[[:alnum:]][[:word:].-]*$" $labels.dag_id }}"""
        " --dag {{ $labels.dag_id }}{{ end }}"
    )
    assert alert["annotations"]["description"].endswith(step.replace(" --dag DAG_ID", of_the_dag))
