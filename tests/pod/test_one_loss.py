"""One loss in a real Airflow, from the page to the end of its alert, with every wait as shipped.

The scheduler and the triggerer run in their pods with the guard, and the rest of Airflow beside.
"""

import contextlib
import json
import re
import shlex
import time
from urllib.parse import urlsplit

import pexpect
import pytest
import yaml

from tests.deploy import charts
from tests.deploy.monitoring import Monitoring
from tests.e2e.stack import DAGS, PASSWORD, USER, Stack
from tests.pod import images
from tests.pod.watchdogs import (
    AIRFLOW_CHART,
    AIRFLOWS_SECRET,
    BOTH,
    CONTAINER,
    OWN_SECRET,
    Watchdog,
    from_a_pod,
    put_url,
)
from tests.support.processes import wait_for
from tests.support.programs import CHECKOUT
from tests.support.receiver import Receiver
from tests.support.servers import start_server

pytestmark = [pytest.mark.full_size, pytest.mark.timeout(2400)]

RELEASE, DAG = "3.3.1", "shipping"
ALERT = "AirflowTaskInstanceVanished"
TOKEN = "a-token-that-is-long-enough-for-this"
PATIENCE_SECONDS = 420
# Longer than Alertmanager's group_interval, after which it would tell of any change.
QUIET_SECONDS = 150
SETTINGS_OF_THE_STACK = ("API_AUTH__JWT_SECRET", "CORE__EXECUTION_API_SERVER_URL")


class ApiAndDagProcessor(Stack):
    def _command_lines(self):
        lines = super()._command_lines()
        return (line for line in lines if line[0] not in ("scheduler", "triggerer"))


@pytest.fixture(scope="module")
def airflow_image():
    return images.build_airflow(RELEASE, DAGS / f"{DAG}.py")


@pytest.fixture
def airflow(tmp_path):
    with start_server("mysql-8.0") as server:
        database = server.create_database(release=None)
        with ApiAndDagProcessor(RELEASE, tmp_path / "airflow", database, [f"{DAG}.py"]) as stack:
            yield stack


def airflows_release(kubelet, airflow, image, *files):
    """Its objects, with values that lead it to the rest of this Airflow."""
    repository, tag = image.split(":")
    names = [f"AIRFLOW__{name}" for name in SETTINGS_OF_THE_STACK]
    env = {name: from_a_pod(airflow.env[name]) for name in names} | {
        "AIRFLOW__CORE__PARALLELISM": "2",
        "AIRFLOW__CORE__AUTH_MANAGER": "airflow.api_fastapi.auth.managers.simple"
        ".simple_auth_manager.SimpleAuthManager",
    }
    values = {
        "airflowVersion": RELEASE,
        "defaultAirflowRepository": repository,
        "defaultAirflowTag": tag,
        "executor": "LocalExecutor",
        "statsd": {"enabled": False},
        "enableBuiltInSecretEnvVars": {names[0]: False},
        "env": [{"name": name, "value": value} for name, value in env.items()],
    }
    paths = [charts.DEPLOY / name / "values.yaml" for name in files]
    objects = charts.render(values, "airflow", AIRFLOW_CHART, paths)
    kubelet.apply(objects)
    put_url(kubelet, airflow.database.admin_url, AIRFLOWS_SECRET)
    return objects


def deploy(kind, kubelet, airflow, image):
    """As docs/deploy.md says. The watchdog's pod, its rules, and how it is to be scraped."""
    put_url(kubelet, airflow.database.reader_url)
    files = ["sidecar", "guard"] if kind == "sidecar" else ["guard"]
    release = airflows_release(kubelet, airflow, image, *files)
    kubelet.start(charts.pod_of(release, "scheduler"))
    values = {"prometheusRule": {"enabled": True}}
    if kind == "sidecar":
        kubelet.put("Secret", "ti-watchdog-settings", {"TI_WATCHDOG__HTTP__TOKEN": TOKEN})
        ours = charts.render(values | {"deployment": {"enabled": False}})
        template, job = charts.pod_of(release, "triggerer"), f"{charts.NAMESPACE}/airflow"
        [endpoint] = charts.sidecar_file("podmonitor.yaml")["spec"]["podMetricsEndpoints"]
    else:
        kubelet.start(charts.pod_of(release, "triggerer"))
        kubelet.put("Secret", "token", {"token": TOKEN})
        values |= {"database": {"existingSecret": OWN_SECRET}, "serviceMonitor": {"enabled": True}}
        ours = charts.render(values | {"http": {"token": {"existingSecret": "token"}}})
        kubelet.apply(ours)
        template = charts.one(ours, "Deployment")["spec"]["template"]
        [endpoint] = charts.one(ours, "ServiceMonitor")["spec"]["endpoints"]
        job = endpoint["relabelings"][0]["replacement"]
    return template, charts.one(ours, "PrometheusRule")["spec"], endpoint | {"job": job}


class Operator(Monitoring):
    """Configures Prometheus as its Operator would, and changes only Alertmanager's addresses."""

    def watching(self, rules, endpoint, warnings):
        self._port = endpoint["port"]
        (self.directory / "rules.yml").write_text(yaml.safe_dump(rules))
        scraping = {
            "job_name": endpoint["job"],
            "metrics_path": endpoint["path"],
            "scrape_interval": endpoint["interval"],
            "file_sd_configs": [{"files": ["pods.json"], "refresh_interval": "5s"}],
        }
        prometheus = {
            "rule_files": ["rules.yml"],
            "scrape_configs": [scraping],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [self.alertmanager]}]}]},
        }
        alertmanager = yaml.safe_load((charts.DEPLOY / "prometheus/alertmanager.yml").read_text())
        for receiver in alertmanager["receivers"]:
            url = self.webhook.url if receiver["name"] == "page" else warnings.url
            receiver["webhook_configs"][0]["url"] = url
        return self.running(prometheus, alertmanager)

    def discover(self, pod):
        labels = {"namespace": charts.NAMESPACE, "pod": pod.name, "container": CONTAINER}
        target = {"targets": [urlsplit(pod.url(self._port)).netloc], "labels": labels}
        (self.directory / "pods.json").write_text(json.dumps([target]))
        wait_for(lambda: self.query(f'up{{pod="{pod.name}"}} == 1'), "a scrape", PATIENCE_SECONDS)


def runbooks_commands():
    """The one that shows the plan, and the one that carries it out."""
    runbooks = (CHECKOUT / "docs" / "runbooks.md").read_text()
    section = runbooks.split(f"## {ALERT}\n")[1].split("\n## ")[0].replace("DAG_ID", DAG)
    [plan], [to_add] = (
        re.findall(f"`({start}.*?)`", section) for start in ("ti-watchdog recover", "--apply")
    )
    return plan, f"{plan} {to_add}"


def at_a_terminal(watchdog, command, answers):
    """As with `kubectl exec -it`. The exit code, and all that was shown."""
    program, *arguments = watchdog.pod.exec_line(CONTAINER, *shlex.split(command), options=["-it"])
    options = {"encoding": "utf-8", "timeout": PATIENCE_SECONDS, "preexec_fn": watchdog.limits.join}
    shown = ""
    with contextlib.closing(pexpect.spawn(program, arguments, **options)) as terminal:
        for prompt, answer in answers.items():
            terminal.expect_exact(prompt)
            shown += terminal.before + prompt
            terminal.sendline(answer)
        shown += terminal.read()
        return terminal.wait(), shown


@pytest.mark.parametrize("kind", BOTH)
def test_a_loss_pages_once_is_recovered_in_the_container_and_its_alert_ends(
    kind, airflow, kubelet, airflow_image, cleanup, tmp_path
):
    template, rules, endpoint = deploy(kind, kubelet, airflow, airflow_image)
    pager, warnings = cleanup.enter_context(Receiver()), cleanup.enter_context(Receiver())
    monitoring = cleanup.enter_context(
        Operator(tmp_path, pager).watching(rules, endpoint, warnings)
    )
    watchdog = Watchdog(kubelet, template).wait_until_ready()
    monitoring.discover(watchdog.pod)
    assert airflow.trigger(DAG, "ordinary").ended() == "success"

    run = airflow.trigger(DAG, "damaged").reaches("deferred", "ship")
    run.lose(("ship", -1))
    lost_at = time.monotonic()
    [page] = wait_for(lambda: pager.messages, "the page", PATIENCE_SECONDS)
    print(f"It paged {time.monotonic() - lost_at:.0f} s after the loss.")
    [alert] = page["alerts"]
    link = urlsplit(alert["annotations"]["runbook_url"])
    [loss] = watchdog.losses()

    assert (alert["labels"]["alertname"], alert["labels"]["dag_id"]) == (ALERT, DAG)
    assert f'id="{link.fragment}"' in watchdog.get(link.path)[1]
    assert (loss["run_id"], loss["task_id"], loss["cause"]) == (
        "damaged",
        "ship",
        "trigger_cascade",
    )
    assert DAG in watchdog.get("/", TOKEN)[1]
    status, incident_page = watchdog.get(f"/incidents/{loss['id']}", TOKEN)
    assert (status, loss["summary"] in incident_page) == (200, True)

    # A new pod, with another address, neither ends the alert nor pages again.
    replaced = watchdog
    assert replaced.delete() == 0
    watchdog = Watchdog(kubelet, template)
    monitoring.discover(watchdog.pod)
    time.sleep(QUIET_SECONDS)
    assert pager.messages == [page]

    plan, apply = runbooks_commands()
    assert "Your choice  ship" in watchdog.cli(*shlex.split(plan)[1:], exit_code=1)
    apply = apply.replace("URL", from_a_pod(airflow.url)).replace("NAME", USER)
    answers = {"Password": PASSWORD, "to refuse those runs": "rerun", "Carry out the plans": "y"}
    exit_code, shown = at_a_terminal(watchdog, apply, answers)
    print(shown)

    # It would have refused, had it not seen the guard at work in both of Airflow's pods.
    assert exit_code == 0
    assert run.ended() == "success"
    assert run.rows() == {(task, -1): "success" for task in ("pack", "ship", "bill")}
    wait_for(lambda: len(pager.messages) > 1, "the end of the alert", PATIENCE_SECONDS)
    assert [each["status"] for each in pager.messages] == ["firing", "resolved"]
    assert [each["status"] for each in watchdog.losses()] == ["resolved"]
    assert [each["commonLabels"] for each in warnings.messages] == []
    assert all(pod.has_stayed_up() for pod in kubelet.pods)
    assert "CANARY" not in shown + incident_page + replaced.log() + watchdog.log() + str(page)
