"""The Compose file, run by Docker's own Compose on podman. It takes that file's ports."""

import json
import shutil
from urllib.parse import urlencode

import pytest
import yaml

from tests.deploy.charts import DEPLOY
from tests.pod import images
from tests.pod.node import as_account, open_directory
from tests.support.processes import Process, request, run, wait_for
from tests.support.programs import conda_prefix, system_program

pytestmark = pytest.mark.full_size

SERVICES = yaml.safe_load((DEPLOY / "compose" / "compose.yaml").read_text())["services"]
DEBIANS = {"prometheus": "prometheus", "alertmanager": "prometheus-alertmanager"}


def answer(url):
    status, text = request(url)
    return json.loads(text) if status == 200 else None


@pytest.fixture
def compose(cleanup):
    directory = cleanup.enter_context(open_directory())
    run("chmod", "--recursive", "a+rX", shutil.copytree(DEPLOY, directory / "deploy"))
    socket = directory / "podman.socket"
    service = as_account("podman", "system", "service", "--time=0", f"unix://{socket}")
    cleanup.enter_context(Process(service, directory / "podman.log"))
    wait_for(socket.exists, "podman's socket")
    [program, *_] = conda_prefix("compose").glob("bin/docker-compose")

    def call(*arguments):
        file = directory / "deploy" / "compose" / "compose.yaml"
        env = {"DOCKER_HOST": f"unix://{socket}", "HOME": str(directory)}
        return run(program, "--file", file, *arguments, env=env)

    cleanup.callback(call, "down", "--volumes")
    return call


def test_the_demos_loss_reaches_the_page_prometheus_and_alertmanager(compose):
    for name, program in DEBIANS.items():
        images.provide_one_program(SERVICES[name]["image"], name, system_program(program, program))
    compose("up", "--detach", "--no-build", "demo", *DEBIANS)

    def losses():
        alerts = answer("http://localhost:9093/api/v2/alerts") or ()
        return [a for a in alerts if a["labels"]["alertname"] == "AirflowTaskInstanceVanished"]

    alert = wait_for(losses, "an alert", seconds=180)[0]
    dashboards_jobs = urlencode({"match[]": "airflow_watchdog_build_info"})

    assert alert["labels"]["dag_id"] in request("http://localhost:9742/")[1]
    assert request(alert["annotations"]["runbook_url"])[0] == 200
    assert request(alert["generatorURL"])[0] == 200
    jobs = answer(f"http://localhost:9090/api/v1/label/job/values?{dashboards_jobs}")
    assert jobs["data"] == ["demo"]
