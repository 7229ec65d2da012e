"""A program that was written against a release keeps working. Additions are allowed."""

import json
from importlib.metadata import entry_points
from importlib.resources import files

import pytest
import time_machine
import yaml

from tests.deploy.charts import CHART
from tests.released import interface
from tests.released.commands import commands
from tests.released.pinned import differences, read_json, read_lines
from tests.support.daemon import cli, doctor, in_process
from tests.support.programs import CHECKOUT
from ti_watchdog import __version__
from ti_watchdog.cli import main
from ti_watchdog.incident import WORK_GONE_WRONG

CHECK_CONFIG = ("run", "--check-config", "--db-url", "sqlite:///airflow.db")


@pytest.fixture
def released(pinned):
    return read_json(pinned / "interface.json")


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def flattened(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def test_the_python_names_are_where_they_were():
    (script,) = entry_points(group="console_scripts", name="ti-watchdog")
    schema = json.loads(files("ti_watchdog").joinpath("incident.schema.json").read_text())

    assert (script.value, script.load()) == ("ti_watchdog.cli:main", main)
    assert cli("--version").stdout == f"ti-watchdog, version {__version__}\n"
    assert schema["properties"]["schema_version"] == {"const": 1}


def test_commands_take_what_they_took(released):
    assert differences(released["commands"], commands()) == []


def test_exit_codes_mean_what_they_meant(released, richest_site):
    with time_machine.travel(richest_site.resumed_at):
        today = interface.exit_codes(richest_site, lambda *words: in_process(*words).exit_code)

    assert differences(released["exit_codes"], today) == []


def test_doctor_gives_the_same_findings_and_fields(released, richest_site):
    with time_machine.travel(richest_site.resumed_at):
        _, findings = doctor(richest_site.database.reader_url)

    today = {name: dict.fromkeys(finding, True) for name, finding in findings.items()}
    assert differences(released["doctor"], today) == []


def test_settings_keep_their_defaults(pinned):
    """Another test holds the example file to the settings."""
    today = read_yaml(CHECKOUT / "config.example.yaml")
    kinds = ["vanished_task_instance", "orphaned_trigger", "deadlock"]

    assert differences(read_yaml(pinned / "config.yaml"), today) == [
        "/triggers/heartbeat_limit was '30s', and is None",
        "/triggers/capacity was 1000, and is None",
        *(
            f"/export/{sink}/kinds was {kinds}, and is {[*kinds, 'incomplete_run']}"
            for sink in ("webhook", "slack")
        ),
    ]


def test_every_setting_is_taken_from_a_file_and_from_the_environment(pinned):
    settings = {
        key: ",".join(value) if isinstance(value, list) else value
        for key, value in flattened(read_yaml(pinned / "config.yaml"))
        if value
    }

    assert in_process(*CHECK_CONFIG, "--config", pinned / "config.yaml").exit_code == 0
    assert in_process(*CHECK_CONFIG, settings=settings).exit_code == 0
    refusal = in_process(*CHECK_CONFIG, settings={"poll.interval": "soon"})
    assert (refusal.exit_code, "TI_WATCHDOG__POLL__INTERVAL" in refusal.stderr) == (2, True)


def test_routes_answer_as_they_did(released, richest_site):
    """But that work gone wrong is no longer resolved. The changelog has its upgrade step."""
    incidents = read_lines(richest_site.folder / "export.jsonl")
    undone = {each["id"] for each in incidents if each["evidence"].get("work") in WORK_GONE_WRONG}
    resolved = released["routes"]["/api/v1/incidents?kind=vanished,deadlock&status=resolved"]
    resolved["ids"] = " ".join(each for each in resolved["ids"].split() if each not in undone)

    today = interface.routes(richest_site, incidents[0]["id"])
    assert differences(released["routes"], today) == []


@pytest.mark.parametrize("flavor", ["sqlite", "mysql-8.0", "postgresql"])
def test_metrics_keep_their_names_types_and_labels(released, richest_site, airflow_on, flavor):
    watched = richest_site.database
    if flavor != "sqlite":
        airflow = airflow_on(flavor)
        airflow.start_run("chain")  # An empty database would not be taken for the one watched.
        watched = airflow.database

    assert differences(released["metrics"][flavor], interface.metrics(richest_site, watched)) == []


def test_alerts_keep_their_names_and_labels(released):
    assert differences(released["alerts"], interface.alerts(CHART)) == []


def test_chart_values_keep_their_defaults(pinned):
    """But for those that lost the state or killed the daemon. The changelog has their steps."""
    today = read_yaml(CHART / "values.yaml")

    assert differences(read_yaml(pinned / "chart-values.yaml"), today) == [
        "/persistence/enabled was False, and is True",
        "/resources/limits/memory was '512Mi', and is '1536Mi'",
        "/podSecurityContext/fsGroupChangePolicy is gone",
    ]


@pytest.mark.slow
def test_chart_values_have_the_effect_that_they_had(released):
    """With the two defaults that they leave alone set back, as anyone may."""
    chart = released["chart"]
    values = chart["values"] | {
        "resources": {"limits": {"memory": "512Mi"}},
        "podSecurityContext": {"fsGroupChangePolicy": "OnRootMismatch"},
    }

    assert differences(chart["manifests"], interface.manifests(CHART, values)) == []
