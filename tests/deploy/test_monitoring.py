"""From a row lost on MySQL, through three real daemons, Prometheus and Alertmanager, to a page.

The tests share all of those and run in this order.
"""

import json
import time

import pytest

from tests.deploy.charts import CHART
from tests.deploy.monitoring import start_monitoring
from tests.support.airflow_db import Airflow
from tests.support.daemon import COMMAND, Daemon
from tests.support.processes import run, wait_for
from tests.support.programs import system_program
from tests.support.servers import HOST

pytestmark = pytest.mark.system

DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    .replace("$job", "ti-watchdog")
    .replace("$__rate_interval", "1m")
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
VANISHED = "AirflowTaskInstanceVanished"
AGAIN = "AirflowTaskInstanceVanishedAgain"
GREEN = "AirflowRunSucceededWithLostWork"


@pytest.fixture(scope="module")
def airflow(servers):
    database = servers("mysql-8.0").create_database()
    airflow = Airflow(database)
    airflow.add_job("SchedulerJob")
    yield airflow
    database.drop()


@pytest.fixture(scope="module")
def copies(airflow, tmp_path_factory):
    url, settings = airflow.database.reader_url, {"poll.interval": "500ms"}
    daemons = [Daemon(url, tmp_path_factory.mktemp("copy"), settings) for _ in range(3)]
    yield daemons
    for daemon in daemons:
        daemon.kill()


@pytest.fixture(scope="module")
def monitoring(copies, tmp_path_factory):
    targets = [f"{HOST}:{daemon.port}" for daemon in copies]
    with start_monitoring(tmp_path_factory.mktemp("monitoring"), targets) as monitoring:
        wait_until_informed(monitoring, 3)
        yield monitoring


def wait_until_informed(monitoring, copies):
    informed = "instance:airflow_watchdog_informed:present"
    wait_for(lambda: len(monitoring.query(informed)) == copies, f"{copies} informed copies")


def value(monitoring, query):
    return [float(each["value"][1]) for each in monitoring.query(QUERIES[query])]


def hear(monitoring, *expected):
    """Wait for these notifications, and a little longer to be sure that they are the only ones."""
    wait_for(lambda: set(expected) <= set(monitoring.heard()), expected)
    time.sleep(2.5)
    assert sorted(monitoring.heard()) == sorted(expected)
    heard = monitoring.notifications[:]
    monitoring.notifications.clear()
    return heard


def test_the_first_loss_pages_once(airflow, monitoring):
    wait_for(lambda: value(monitoring, "Lost task instances A") == [0], "a zero on the dashboard")

    airflow.start_run("chain").cascade("wait")

    [notification] = hear(monitoring, (VANISHED, "firing"))
    assert notification["commonLabels"] == {
        "alertname": VANISHED,
        "dag_id": "chain",
        "job": "ti-watchdog",
        "severity": "critical",
    }
    assert notification["commonAnnotations"]["summary"] == "DAG chain has lost a task instance."
    assert value(monitoring, "Lost task instances A") == [1]


def test_a_restart_of_every_copy_neither_ends_nor_repeats_it(copies, monitoring):
    for daemon in copies:
        daemon.terminate()
    wait_until_informed(monitoring, 0)
    assert value(monitoring, "Lost task instances A") == []
    hear(monitoring)

    for daemon in copies:
        daemon.start()
    wait_until_informed(monitoring, 3)

    hear(monitoring)
    assert len(monitoring.query(f'ALERTS{{alertname="{VANISHED}"}}')) == 1


def test_a_later_loss_in_a_green_run_pages_again(airflow, monitoring):
    def lose_the_leaf():
        later = airflow.start_run("chain")
        later.cascade("publish")
        later.succeed()
        later.finish("success")

    airflow.together(lose_the_leaf)

    hear(monitoring, (AGAIN, "firing"), (GREEN, "firing"))


def test_promtool_finds_no_fault_in_the_metrics(copies, monitoring):
    _, text = copies[0].get("/metrics")

    assert "airflow_watchdog_open_vanished_task_instances{" in text
    run(system_program("promtool", "prometheus"), "check", "metrics", input=text)


@pytest.mark.parametrize("query", QUERIES)
def test_each_dashboard_query_returns_data(monitoring, query):
    assert value(monitoring, query)


def test_the_deployment_variable_lists_the_job(monitoring):
    [query] = [each["query"] for each in DASHBOARD["templating"]["list"] if each["name"] == "job"]
    metric, label = query.removeprefix("label_values(").removesuffix(")").split(", ")

    assert monitoring.get(f"label/{label}/values", **{"match[]": metric}) == ["ti-watchdog"]


def test_acknowledging_on_every_copy_ends_the_pages(copies, monitoring):
    for daemon in copies:
        run(*COMMAND, "incidents", "ack", "--all", "--state-dir", daemon.state_dir)

    hear(monitoring, (VANISHED, "resolved"), (AGAIN, "resolved"), (GREEN, "resolved"))
