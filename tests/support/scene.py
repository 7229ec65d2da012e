"""A state directory with incidents of every kind, found by the real checks."""

import contextlib
import copy
import json
from dataclasses import replace
from datetime import timedelta

from tests.deadlocks.saved import STATUS
from tests.support.airflow_db import Airflow
from tests.support.watch import Watch
from ti_watchdog.checks import Findings
from ti_watchdog.config.settings import Settings
from ti_watchdog.daemon.daemon import Daemon
from ti_watchdog.deadlocks.pasted import explain_text
from ti_watchdog.incident import Incident, Kind, Status, incident_id
from ti_watchdog.timestamps import utc_now

EXPORT_FORMATS = ("jsonl", "json", "csv", "html", "markdown")
HOSTILE_RUN = "=1+1;@x <img src=x onerror=\"document.title='run'\"> | `a` '\x1b[2J\u202e"
SALES = {
    "extract_orders": ["wait_for_rates", "clean_orders"],
    "clean_orders": ["build_ledger"],
    "wait_for_rates": ["build_ledger"],
    "build_ledger": ["publish_report", "notify_finance"],
    "publish_report": [],
    "notify_finance": [],
}
SHARDS = [f"load.shard_{number:03}" for number in range(498)]
WAREHOUSE = {
    "start": ["snapshot"],
    "snapshot": SHARDS,
    **{shard: [f"{shard}.verify_row_counts"] for shard in SHARDS},
    **{f"{shard}.verify_row_counts": ["publish"] for shard in SHARDS},
    "publish": ["announce"],
    "announce": [],
}


def publish(airflow, dag_id, edges):
    document = airflow.sample("chain")
    plain = document["dag"]["tasks"][0]
    document["dag"]["tasks"] = [copy.deepcopy(plain) for _ in edges]
    for task, (task_id, downstream) in zip(document["dag"]["tasks"], edges.items(), strict=True):
        task["__var"].update(task_id=task_id, downstream_task_ids=downstream)
    airflow.publish(dag_id, document)


def build_scene(database, directory):
    """The incidents by a name each."""
    airflow = Airflow(database)
    airflow.add_job("SchedulerJob")
    airflow.add_trigger(classpath="acme.triggers.Rates")
    publish(airflow, "daily_sales", SALES)
    publish(airflow, "warehouse", WAREHOUSE)
    sales = airflow.start_run("daily_sales", "scheduled__2026-01-05T02:00:00+00:00")
    hostile = airflow.start_run("daily_sales", HOSTILE_RUN)
    large = airflow.start_run("warehouse", "acme_backfill")
    wide = airflow.start_run("warehouse", "acme_full")
    sales.succeed("extract_orders", "clean_orders")
    sales.defer("wait_for_rates")
    large.succeed("start", "snapshot", *SHARDS[:300])
    grace = {"grace": {"unreferenced_trigger": "0s"}}
    watch = Watch(database.reader_url, directory, triggers=grace)
    watch.poll()
    sales.cascade("wait_for_rates")
    sales.succeed("build_ledger", "publish_report")
    hostile.cascade("clean_orders")
    wide.cascade("snapshot")
    wide.succeed(*SHARDS[:40])
    large.cascade(SHARDS[400])
    stuck = airflow.start_run("daily_sales", "acme_stuck")
    stuck.succeed("extract_orders", "clean_orders")
    stuck.set("wait_for_rates", "removed")
    stuck.give_up()
    watch.poll("vanished", "triggers", "triggers", "incomplete", "incomplete")
    (deadlock,) = explain_text(STATUS)
    commit(watch.store, [replace(deadlock, detected_at=utc_now())])
    by_run = {each.run_id: each for each in watch.incidents()}
    scene = {
        "sales": by_run[sales.run_id],
        "hostile": by_run[HOSTILE_RUN],
        "large": by_run[large.run_id],
        "wide": by_run[wide.run_id],
        "orphan": next(each for each in watch.incidents(Kind.ORPHANED) if not each.task_id),
        "deadlock": watch.only(Kind.DEADLOCK),
        "incomplete": watch.only(Kind.INCOMPLETE),
    }
    watch.close()
    airflow.tables.close()
    return scene


LEAST_EVIDENCE = {
    "witnesses": ["structure"],
    "reasons": [],
    "last_seen": None,
    "trigger": None,
    "task_counts": {"before": None, "before_total": None, "after": {}, "after_total": 0},
    "log_events": [],
    "jobs": [],
    "run": {"id": 1, "state": "running", "run_type": "manual"}
    | dict.fromkeys(("logical_date", "start_date", "end_date")),
    "impact": {
        "ran_without_upstream": [],
        "ran_without_upstream_total": 0,
        "stranded": [],
        "stranded_total": 0,
        "can_never_end": False,
        "holds_max_active_runs_slot": False,
        "max_active_runs": None,
    },
    "recovery": {"airflow_release": "3.3.1", "steps": [], "reruns": [], "reruns_total": 0},
}


def loss(number, run="run_1", age=timedelta(0), **fields):
    """A lost row with the least evidence, for tests that need many."""
    return Incident(
        **{
            "id": incident_id(Kind.VANISHED, run, number),
            "kind": Kind.VANISHED,
            "detected_at": utc_now() - age,
            "summary": f"Task t{number} vanished.",
            "dag_id": "etl",
            "run_id": run,
            "task_id": f"t{number}",
            "map_index": -1,
            "outcome": "run_active",
            "group": f"run:{run}",
            **fields,
            "evidence": LEAST_EVIDENCE | fields.get("evidence", {}),
        }
    )


def resolved(incident):
    return replace(incident, status=Status.RESOLVED)


def commit(store, incidents, now=None, **more):
    store.commit("test", Findings(incidents=list(incidents), **more), now)


@contextlib.contextmanager
def serving(url, directory, checks=(), **sections):
    """The daemon in this process, with only these checks. Yields it, with `url` and `lines`."""
    every_check = "vanished", "triggers", "deadlocks", "incomplete"
    settings = {name: {"enabled": name in checks} for name in every_check}
    settings |= {"database": {"url": url}, "state": {"dir": directory}, **sections}
    settings["http"] = {"listen": "127.0.0.1:0", **sections.get("http", {})}
    lines = []
    daemon = Daemon(Settings.model_validate(settings), lambda line: lines.append(json.loads(line)))
    daemon.url, daemon.lines = f"http://127.0.0.1:{daemon.web.address.port}", lines
    daemon.start()
    try:
        yield daemon
    finally:
        daemon.stop()
