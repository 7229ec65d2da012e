"""A real Prometheus and Alertmanager on the shipped files, and the receivers that they notify."""

import contextlib
import copy
import json
import re
from urllib.parse import urlencode

import yaml

from tests.deploy.charts import CHART, DEPLOY
from tests.support.processes import Process, request
from tests.support.programs import system_program
from tests.support.receiver import Receiver
from tests.support.servers import HOST, free_port

# Minutes are cut to seconds. A wave keeps its length, so that a slow machine starts no new one.
QUICKER = {"offset 1m": "offset 2s", "[1m]": "[2s]", "interval: 30s": "interval: 500ms"}
ROUTING_KEY = "0123456789abcdef0123456789abcdef"


class Monitoring:
    def __init__(self, directory, webhook, pagerduty=None):
        self.directory = directory
        self.prometheus = f"{HOST}:{free_port()}"
        self.alertmanager = f"{HOST}:{free_port()}"
        self.webhook = webhook
        self.pagerduty = pagerduty

    def get(self, path, **parameters):
        status, text = request(f"http://{self.prometheus}/api/v1/{path}?{urlencode(parameters)}")
        assert status in (None, 200, 503), text
        return json.loads(text)["data"] if status == 200 else {}

    def query(self, expression):
        return self.get("query", query=expression).get("result", [])

    def alerts(self, which):
        """Those that Alertmanager holds as `active`, which it notifies of, or `suppressed`."""
        _, text = request(f"http://{self.alertmanager}/api/v2/alerts")
        return [each["labels"] for each in json.loads(text) if each["status"]["state"] == which]

    def write_rules(self, changes=()):
        text = (CHART / "files" / "alerts.yaml").read_text()
        for shipped, changed in (QUICKER | dict(changes)).items():
            text, places = re.subn(rf"{re.escape(shipped)}(?!s)", changed, text)
            assert places
        (self.directory / "rules.yml").write_text(text)

    def change_rules(self, changes):
        self.write_rules(changes)
        assert request(f"http://{self.prometheus}/-/reload", "POST")[0] == 200

    def prometheus_configuration(self, targets):
        configuration = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
        (scraping,) = configuration["scrape_configs"]
        configuration["rule_files"] = ["rules.yml"]
        configuration["scrape_configs"] = [
            scraping
            | {"job_name": job, "scrape_interval": "1s", "static_configs": [{"targets": of}]}
            for job, of in targets.items()
        ]
        (alertmanager,) = configuration["alerting"]["alertmanagers"]
        alertmanager["static_configs"] = [{"targets": [self.alertmanager]}]
        return configuration

    def alertmanager_configuration(self):
        """The shipped one, and beside its route for losses that of the PagerDuty recipe."""
        configuration = yaml.safe_load((DEPLOY / "prometheus" / "alertmanager.yml").read_text())
        route = configuration["route"]
        route |= {"group_wait": "0s"}
        route["routes"][0] |= {"group_wait": "4s", "group_interval": "500ms"}
        for receiver in configuration["receivers"]:
            receiver["webhook_configs"][0]["url"] = self.webhook.url

        key_file = self.directory / "pagerduty-key"
        key_file.write_text(ROUTING_KEY)
        receiver = yaml.safe_load((DEPLOY / "integrations" / "pagerduty.yml").read_text())
        receiver["pagerduty_configs"][0] |= {
            "url": self.pagerduty.url,
            "routing_key_file": str(key_file),
        }
        configuration["receivers"].append(receiver | {"name": "pagerduty"})
        losses = copy.deepcopy(route["routes"][0]) | {"receiver": "pagerduty", "continue": True}
        route["routes"].insert(0, losses)
        return configuration

    @contextlib.contextmanager
    def running(self, prometheus, alertmanager, *prometheus_options):
        """Takes the configuration of each."""

        def start(program, configuration, *options):
            file = self.directory / f"{program}.yml"
            file.write_text(yaml.safe_dump(configuration))
            command = [system_program(program, program), f"--config.file={file}", *options]
            return Process(command, self.directory / f"{program}.log")

        with (
            start(
                "prometheus-alertmanager",
                alertmanager,
                f"--storage.path={self.directory / 'alerts'}",
                f"--web.listen-address={self.alertmanager}",
                "--cluster.listen-address=",
            ),
            start(
                "prometheus",
                prometheus,
                f"--storage.tsdb.path={self.directory / 'series'}",
                f"--web.listen-address={self.prometheus}",
                *prometheus_options,
            ),
        ):
            yield self


@contextlib.contextmanager
def start_monitoring(directory, targets):
    """`targets` maps each job to the addresses of its copies."""
    with Receiver() as webhook, Receiver() as pagerduty:
        monitoring = Monitoring(directory, webhook, pagerduty)
        monitoring.write_rules()
        with monitoring.running(
            monitoring.prometheus_configuration(targets),
            monitoring.alertmanager_configuration(),
            "--web.enable-lifecycle",
            # For some seconds after a reload it sends no alert, and must make up for that.
            "--rules.alert.resend-delay=2s",
        ):
            yield monitoring
