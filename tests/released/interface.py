"""Observes what a program can rely on. The same code asks a release, and today's source.

A set is written as a mapping to `true`, so that `differences` lets it grow.
"""

import json
import urllib.error
import urllib.request

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.charts import render
from tests.released.pinned import catch_up
from tests.support.servers import execute

TOKEN = "token-of-the-pages"
FREE_LABELS = ("version", "python")
# How the guard's search begins, by which the watchdog knows it in MySQL's statement digests.
GUARDS_SEARCHES = [
    f"SELECT id AS ti_guard_{process} FROM `trigger` AS ti_guard"
    for process in ("triggerer", "scheduler")
]
ROUTES = (
    "/metrics",
    "/healthz",
    "/readyz",
    "/",
    "/?kind=vanished&status=open",
    "/?work=failed",
    "/?status=misspelt",
    "/runs",
    "/runs?dag=map*",
    "/runs?page=2",
    "/incidents/{id}",
    "/incidents/{id:.10}",
    "/incidents/v-00000000000000000000",
    "/api/v1/incidents",
    "/api/v1/incidents?limit=2",
    "/api/v1/incidents?limit=501",
    "/api/v1/incidents?misspelt=1",
    "/api/v1/incidents?kind=vanished,deadlock&status=resolved",
    "/api/v1/incidents?kind=orphaned_trigger&confidence=suspected",
    "/api/v1/incidents?dag=map*&run=silent",
    "/api/v1/incidents?group=unowned_trigger",
    "/api/v1/incidents?since=48h",
    "/api/v1/incidents?until=2020-01-01",
    "/api/v1/incidents?since=2+days",
    "/api/v1/incidents?since=6M",
    "/api/v1/incidents?work=running,done",
    "/api/v1/incidents?work=failed,children_not_rerun",
    "/api/v1/incidents?work=misspelt",
    "/api/v1/incidents/{id}",
    "/api/v1/incidents/{id:.10}",
    "/api/v1/incidents/v-00000000000000000000",
)
COMMAND_LINES = (
    "--version",
    "--help",
    "no-such-command",
    "run --check-config --db-url {airflow}",
    "run --check-config --db-url {airflow} --interval soon",
    "audit --db-url {airflow} --since all",
    "audit --db-url {airflow} --since all --dag timed",
    "audit --db-url {nowhere}",
    "audit --db-url {airflow} --since 6M",
    "recover --db-url {airflow} --state-dir {state}",
    "recover --db-url {airflow} --state-dir {state} --since all --format json",
    "recover --db-url {airflow} --state-dir {state} --dag mapped --run silent",
    "recover --db-url {airflow} --state-dir {state} --run quiet",
    "recover --db-url {airflow} --state-dir {state} --run record_only",
    "recover --db-url {airflow} --state-dir {state} --run stranded",
    "recover --db-url {airflow} --state-dir {state} v-00000000000000000000",
    "recover --db-url {airflow} --state-dir {state} --apply",
    "recover --db-url {airflow} --state-dir {state} --max-parallel 0",
    "recover --db-url {airflow} --state-dir {state}/no-such-directory",
    "recover --db-url {nowhere} --state-dir {state}",
    "doctor --db-url {airflow}",
    "doctor --db-url {nowhere}",
    "deadlocks {deadlock}",
    "deadlocks {state}/no-such-file",
    "incidents list --state-dir {state}",
    "incidents list --state-dir {state}/no-such-directory",
    "incidents list --state-dir {state} --status misspelt",
    "incidents list --state-dir {state} --work failed",
    "incidents show --state-dir {state} v-00000000000000000000",
    "incidents export --state-dir {state}",
    "incidents export --state-dir {state} -o {state}/report.txt",
    "incidents export --state-dir {state} -o {state}/report.pdf",
    "incidents ack --state-dir {state}",
    "incidents ack --state-dir {state} --all",
)


def exit_codes(site, run):
    """`run(*arguments)` gives a command's exit code."""
    places = {
        "airflow": site.database.reader_url,
        "nowhere": f"sqlite:///{site.state_dir}/no-such.db",
        "state": site.state_dir,
        "deadlock": site.folder.parent / "deadlock.txt",
    }
    return {line: run(*(word.format(**places) for word in line.split())) for line in COMMAND_LINES}


def routes(site, incident_id):
    with site.daemon({"http.token": TOKEN}) as daemon:
        catch_up(daemon)
        return {route: _answer(daemon, route.format(id=incident_id)) for route in ROUTES}


def _answer(daemon, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {TOKEN}")]
    try:
        response = opener.open(f"http://127.0.0.1:{daemon.port}{path}")
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        answer = {
            "status": response.status,
            "status_without_token": daemon.get(path)[0],
            "type": response.headers.get_content_type(),
        }
        body = json.load(response) if answer["type"] == "application/json" else {}
    if "incidents" in body:
        answer["ids"] = " ".join(incident["id"] for incident in body["incidents"])
    return answer | {"fields": field_types(body)}


def field_types(document):
    return {name: type(value).__name__ for name, value in document.items()}


def metrics(site, database):
    """Each metric's type and labels, and the labels' values, while it watches this database."""
    if database.server.dialect == "mysql":
        execute(database.engine, GUARDS_SEARCHES)
    with site.daemon(url=database.reader_url) as daemon:
        catch_up(daemon)
        if database.server.dialect != "sqlite":
            daemon.settle("deadlocks")
        text = daemon.get("/metrics")[1]
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("airflow_watchdog_"):
                metric = found.setdefault(sample.name, {"type": family.type, "labels": {}})
                for label, value in sample.labels.items():
                    values = metric["labels"].setdefault(label, {})
                    values |= {} if label in FREE_LABELS else {value: True}
    return found


def alerts(chart):
    groups = yaml.safe_load((chart / "files" / "alerts.yaml").read_text())["groups"]
    rules = (rule for group in groups for rule in group["rules"] if "alert" in rule)
    return {rule["alert"]: rule["labels"] for rule in rules}


def manifests(chart, values):
    """What the chart makes of these values, less what changes with every release."""
    found = {}
    for manifest in render(values, chart=chart):
        if manifest["kind"] == "PrometheusRule":
            del manifest["spec"]
        if "dashboard" in manifest["metadata"]["name"]:
            manifest["data"] = dict.fromkeys(manifest["data"], True)
        found[f"{manifest['kind']} {manifest['metadata']['name']}"] = _by_name(manifest)
    return found


def _by_name(value):
    """Containers, variables and volumes by their names, so that more may be added."""
    if isinstance(value, dict):
        changing = ("app.kubernetes.io/version", "helm.sh/chart", "checksum/config")
        return {key: _by_name(each) for key, each in value.items() if key not in changing}
    if isinstance(value, list) and value and all(_has_name(each) for each in value):
        return {each["name"]: _by_name(each) for each in value}
    return value


def _has_name(value):
    return isinstance(value, dict) and "name" in value
