"""The chart's pod and the sidecar's, started from the shipped files and seen as by an operator."""

import json
import os

from tests.deploy import charts
from tests.pod.node import NODE
from tests.support.processes import attempt, request, wait_for
from tests.support.servers import HOST
from ti_watchdog import __version__

IMAGE = f"ti-watchdog:{__version__}"
CONTAINER = "ti-watchdog"
AIRFLOW_CHART = os.environ.get("AIRFLOW_CHART") or charts.AIRFLOW_STAND_IN
AIRFLOWS_SECRET, OWN_SECRET = "airflow-metadata", "ti-watchdog-database"
BOTH = ("chart", "sidecar")


def from_a_pod(url):
    return url.replace(HOST, NODE)


def put_url(kubelet, url, secret=OWN_SECRET):
    """With no driver's name, as the manual and the official chart write it."""
    kubelet.put("Secret", secret, {"connection": from_a_pod(url).replace("+pymysql", "")})


def chart_pod(kubelet, values=None, chart=charts.CHART):
    objects = charts.render(
        {"database": {"existingSecret": OWN_SECRET}} | (values or {}), chart=chart
    )
    kubelet.apply(objects)
    return charts.one(objects, "Deployment")["spec"]["template"]


def lone_sidecar(values=None):
    """The triggerer's pod without Airflow, which takes a minute to start."""
    pod = charts.triggerer_pod(AIRFLOW_CHART, values)
    spec = pod["spec"]
    spec.pop("initContainers", None)
    mounted = {mount["name"] for mount in spec["containers"][0]["volumeMounts"]}
    spec["volumes"] = [volume for volume in spec["volumes"] if volume["name"] in mounted]
    return pod


def pod_of_kind(kubelet, kind, uid=None):
    if kind == "sidecar":
        return lone_sidecar(uid and {"uid": uid})
    return chart_pod(kubelet, uid and {"podSecurityContext": {"runAsUser": uid}})


class Watchdog:
    def __init__(self, kubelet, template):
        self.pod = kubelet.start(template)
        self.limits = self.pod.limits[CONTAINER]
        [port] = self.pod.containers[CONTAINER]["ports"]
        self.url = self.pod.url(port["name"])

    def get(self, path, token=None):
        return request(self.url + path, token=token)

    def wait_for_status(self, path, status):
        wait_for(lambda: self.get(path)[0] == status, f"{status} from {path}")

    def wait_until_ready(self):
        self.wait_for_status("/readyz", 200)
        return self

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log(), f"{text!r} in the log", pause=0.5)

    def wait_until_it_loads(self, library):
        def is_loaded():
            maps = (f"/proc/{pid}/maps" for pid in self.limits.processes())
            return attempt("grep", "--quiet", library, "/dev/null", *maps).returncode == 0

        wait_for(is_loaded, library, pause=0.05)

    def probes(self):
        """Whether each one that the container has would pass now."""
        container = self.pod.containers[CONTAINER]
        return {
            name: self.get(container[field]["httpGet"]["path"])[0] == 200
            for name, field in {"live": "livenessProbe", "ready": "readinessProbe"}.items()
            if field in container
        }

    def has_metric(self, line):
        return f"\nairflow_watchdog_{line}.0\n" in self.get("/metrics")[1]

    def wait_for_metric(self, line):
        wait_for(lambda: self.has_metric(line), line)

    def wait_for_losses(self, count):
        self.wait_for_metric(f'vanished_task_instances_total{{cause="trigger_cascade"}} {count}')

    def exec(self, *command):
        return self.pod.exec(CONTAINER, *command)

    def cli(self, *arguments, exit_code=0):
        done = self.exec("ti-watchdog", *arguments)
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done.stdout

    def losses(self):
        found = json.loads(self.cli("incidents", "list", "--kind=vanished", "--format=json"))
        return sorted(found, key=lambda each: each["run_id"])

    def log(self):
        return self.pod.log(CONTAINER)

    def delete(self):
        """The watchdog's exit code, which is 137 if it outlasted the grace period."""
        return self.pod.delete()[CONTAINER]
