"""The values that put the guard into the official Airflow chart."""

import sys

import pytest
import yaml

from tests.deploy.charts import AIRFLOW_STAND_IN, DEPLOY, helm, one
from tests.support.processes import run
from tests.support.programs import GUARD

VALUES = DEPLOY / "guard" / "values.yaml"
SIDECAR = DEPLOY / "sidecar" / "values.yaml"


def test_the_values_hold_todays_guard():
    written = run(sys.executable, DEPLOY / "guard_values.py")

    assert VALUES.read_text() == written, "run: make guard-values"


@pytest.mark.slow
@pytest.mark.parametrize("files", [[VALUES], [SIDECAR, VALUES], [VALUES, SIDECAR]])
def test_both_processes_get_the_file_as_it_is_with_or_without_the_sidecar(files):
    options = [part for path in files for part in ("--values", path)]
    objects = list(yaml.safe_load_all(helm("template", "prod", AIRFLOW_STAND_IN, *options)))

    for process in ("scheduler", "triggerer"):
        spec = one(objects, "Pod", process)["spec"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        [mount] = spec["containers"][0]["volumeMounts"]
        config_map = one(objects, "ConfigMap", volumes[mount["name"]]["configMap"]["name"])
        assert mount["mountPath"] == f"/opt/airflow/plugins/{GUARD.name}"
        assert config_map["data"][mount["subPath"]] == GUARD.read_text()
        mounted = {each["name"] for c in spec["containers"] for each in c["volumeMounts"]}
        assert mounted <= volumes.keys()
    assert ("ti-watchdog-state" in mounted) == (SIDECAR in files)
