"""A real Prometheus and Alertmanager on the shipped rules, and a webhook that they notify."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode

import yaml

from tests.deploy.charts import CHART, DEPLOY
from tests.support.processes import Process, request
from tests.support.programs import system_program
from tests.support.servers import HOST, free_port


@dataclass
class Monitoring:
    address: str
    notifications: list = field(default_factory=list)

    def get(self, path, **parameters):
        status, text = request(f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}")
        assert status in (None, 200, 503), text
        return json.loads(text)["data"] if status == 200 else {}

    def query(self, expression):
        return self.get("query", query=expression).get("result", [])

    def heard(self):
        """`(alertname, status)` of each alert in each notification, in order."""
        alerts = (alert for each in self.notifications for alert in each["alerts"])
        return [(alert["labels"]["alertname"], alert["status"]) for alert in alerts]


@contextlib.contextmanager
def webhook(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


def prometheus_configuration(directory, targets, alertmanager):
    """The shipped example and rules, on our ports and with minutes cut to seconds."""
    text = (CHART / "files" / "alerts.yaml").read_text()
    rules = yaml.safe_load(text.replace("offset 1m", "offset 3s"))
    for group in rules["groups"]:
        group["interval"] = "1s"
    (directory / "rules.yml").write_text(yaml.safe_dump(rules))
    configuration = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    configuration["rule_files"] = ["rules.yml"]
    configuration["scrape_configs"][0] |= {
        "scrape_interval": "1s",
        "static_configs": [{"targets": targets}],
    }
    configuration["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager]}]
    return configuration


@contextlib.contextmanager
def start_monitoring(directory, targets):
    monitoring, alertmanager = Monitoring(f"{HOST}:{free_port()}"), f"{HOST}:{free_port()}"

    def start(program, configuration, *options):
        file = directory / f"{program}.yml"
        file.write_text(yaml.safe_dump(configuration))
        command = [system_program(program, program), f"--config.file={file}", *options]
        return Process(command, directory / f"{program}.log")

    with webhook(monitoring.notifications) as url:
        routing = {
            "route": {
                "receiver": "test",
                "group_by": ["alertname", "job", "dag_id"],
                "group_wait": "0s",
                "group_interval": "1s",
            },
            "receivers": [{"name": "test", "webhook_configs": [{"url": url}]}],
        }
        with (
            start(
                "prometheus-alertmanager",
                routing,
                f"--storage.path={directory / 'alerts'}",
                f"--web.listen-address={alertmanager}",
                "--cluster.listen-address=",
            ),
            start(
                "prometheus",
                prometheus_configuration(directory, targets, alertmanager),
                f"--storage.tsdb.path={directory / 'series'}",
                f"--web.listen-address={monitoring.address}",
            ),
        ):
            yield monitoring
