"""The systemd unit and the Compose file as files. `make test-pod` runs both."""

import sys
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import pytest
import yaml

from tests.deploy.charts import CHART, DEPLOY
from tests.support.processes import attempt, run
from tests.support.programs import system_program

UNIT = DEPLOY / "systemd" / "ti-watchdog.service"
COMPOSE = DEPLOY / "compose"
SERVICES = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
MOST_EXPOSURE = 15  # Of 100. A service with no hardening has 96.


@pytest.mark.system
def test_systemd_finds_no_fault_in_the_unit_and_little_exposure(tmp_path):
    analyze, unit = system_program("systemd-analyze", "systemd"), tmp_path / UNIT.name
    unit.write_text(
        UNIT.read_text().replace("/opt/ti-watchdog/bin", str(Path(sys.executable).parent))
    )

    verified = attempt(analyze, "verify", unit)

    # An unknown setting is only warned of.
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    run(analyze, "security", "--offline=true", f"--threshold={MOST_EXPOSURE}", unit)


def test_compose_opens_its_ports_only_to_this_machine():
    ports = [port for service in SERVICES.values() for port in service["ports"]]

    assert [port.partition(":")[0] for port in ports] == ["127.0.0.1"] * len(SERVICES)


def test_grafana_is_given_the_dashboard_and_the_prometheus_beside_it():
    grafana = SERVICES["grafana"]
    mounts = (volume.split(":") for volume in grafana["volumes"])
    files = {PurePosixPath(inside): (COMPOSE / outside).resolve() for outside, inside, _ in mounts}

    def in_folder(folder):
        [file] = [file for inside, file in files.items() if str(inside.parent) == folder]
        return file

    def provisioned(kind):
        return yaml.safe_load(in_folder(f"/etc/grafana/provisioning/{kind}").read_text())

    [provider], [source] = (
        provisioned("dashboards")["providers"],
        provisioned("datasources")["datasources"],
    )
    home = PurePosixPath(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    address = urlsplit(source["url"])

    assert in_folder(provider["options"]["path"]) == files[home] == CHART / "files/dashboard.json"
    assert SERVICES[address.hostname]["ports"][0].endswith(f":{address.port}")
