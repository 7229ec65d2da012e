"""Renders the chart, and the sidecar's values, with the real Helm."""

import copy
import json
import shutil
import subprocess

import yaml

from tests.support.programs import CHECKOUT, conda_prefix

DEPLOY = CHECKOUT / "deploy"
CHART = DEPLOY / "helm"
AIRFLOW_STAND_IN = CHECKOUT / "tests" / "deploy" / "airflow_stand_in"
NAMESPACE = "airflow"
WORKLOADS = ("Deployment", "StatefulSet")

EVERYTHING_ON = {
    "database": {
        "existingSecret": "watchdog-database",
        "tls": {
            "mode": "verify-ca",
            "existingSecret": "database-tls",
            "clientCertificateKey": "tls.crt",
            "clientPrivateKey": "tls.key",
        },
    },
    "http": {"token": {"existingSecret": "watchdog-token"}},
    "config": {"poll": {"interval": "1s"}, "airflow": {"release": "3.3.1"}},
    "extraEnv": [{"name": "TI_WATCHDOG__METRICS__MAX_LABEL_VALUES", "value": "50"}],
    "persistence": {"enabled": True, "storageClass": "fast"},
    "podLabels": {"team": "data"},
    "podAnnotations": {"owner": "data"},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "general"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {"enabled": True},
    "dashboard": {"enabled": True},
}


class HelmError(Exception):
    pass


def helm(*arguments, values=None):
    command = [conda_prefix("helm") / "bin" / "helm", *arguments, "--values", "-"]
    done = subprocess.run(
        command, input=json.dumps(values or {}), capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def render(values=None, release="ti-watchdog", chart=CHART, files=()):
    options = [part for path in files for part in ("--values", path)]
    text = helm("template", release, chart, "--namespace", NAMESPACE, *options, values=values)
    return [document for document in yaml.safe_load_all(text) if document]


def one(objects, kind, name="ti-watchdog"):
    [found] = [o for o in objects if o["kind"] == kind and o["metadata"]["name"] == name]
    return found


def sidecar_file(name):
    return yaml.safe_load((DEPLOY / "sidecar" / name).read_text())


def pod_of(objects, component):
    """The pod template of one of Airflow's components."""
    specs = (each["spec"] for each in objects if each["kind"] in WORKLOADS)
    [spec] = [s for s in specs if s["template"]["metadata"]["labels"].get("component") == component]
    pod = copy.deepcopy(spec["template"])
    for name in (claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", ())):
        claim = {"claimName": f"{name}-{component}-0"}  # As its controller would add it.
        pod["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": claim})
    return pod


def triggerer_pod(chart=AIRFLOW_STAND_IN, values=None):
    """With the sidecar as its only container."""
    objects = render(values, "airflow", chart, [DEPLOY / "sidecar" / "values.yaml"])
    pod = pod_of(objects, "triggerer")
    pod["metadata"]["name"] = "triggerer"
    del pod["spec"]["containers"][:-1]
    return {"apiVersion": "v1", "kind": "Pod", **pod}


def stand_in(version, directory):
    """The stand-in, behaving as that version of the official chart."""
    chart = shutil.copytree(AIRFLOW_STAND_IN, directory / version)
    description = yaml.safe_load((chart / "Chart.yaml").read_text())
    (chart / "Chart.yaml").write_text(yaml.safe_dump(description | {"version": version}))
    return chart
