"""The manual's steps for systemd, typed into a Debian 12 that has just booted in a container."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.pod import images
from tests.support.processes import Process, attempt, request, run, wait_for
from tests.support.programs import CACHE, CHECKOUT, built_once

pytestmark = pytest.mark.full_size

URL = "mysql://ti_watchdog:PASSWORD@HOST/airflow"
ADDRESS = "http://127.0.0.1:9742"


def manuals_steps():
    section = (CHECKOUT / "docs" / "deploy.md").read_text().split("### systemd\n")[1]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


def runbooks_prefix():
    return re.search(r"\| systemd \| `(.*)` \|", (CHECKOUT / "docs" / "runbooks.md").read_text())[1]


def debian():
    root = CACHE / "debian-with-systemd"
    with built_once(root) as needed:
        if needed:
            packages = "--include=systemd,dbus,sudo,python3-venv"
            run("mmdebstrap", "--variant=minbase", packages, "bookworm", root)
    return root


@pytest.fixture
def shell(cleanup, tmp_path):
    """`shell(script)`: as root in the clone. The machine shares this one's network."""
    root = tmp_path / "root"
    run("cp", "--archive", debian(), root)
    cleanup.callback(shutil.rmtree, root)
    shutil.copytree(CHECKOUT, root / "clone", ignore=images.NOT_IN_A_CLONE)
    mounts = [f"--bind-ro={mount}" for mount in images.pip_as_on_this_machine(tmp_path)]
    options = ["--boot", "--register=no", "--keep-unit", "--link-journal=no", "--console=read-only"]
    machine = cleanup.enter_context(
        Process(["systemd-nspawn", "--directory", root, *options, *mounts], tmp_path / "boot.log")
    )

    def first_process():
        return attempt("pgrep", "--parent", machine.popen.pid, "--exact", "systemd").stdout.strip()

    pid = wait_for(first_process, "systemd")
    wait_for(Path(f"/proc/{pid}/root/run/dbus/system_bus_socket").exists, "the boot")
    enter = ["nsenter", "--target", pid, "--all", "env", "--ignore-environment", "--chdir=/clone"]
    return lambda script: run(*enter, "bash", "--login", "-ec", f"exec 2>&1\n{script}")


@pytest.mark.parametrize("flavor", ["mysql-8.0", "postgresql"])
def test_the_service_finds_a_loss_and_comes_back_after_a_kill(airflow_on, shell, flavor):
    airflow = airflow_on(flavor)
    airflow.start_run("chain", "damaged_run").cascade("wait")

    def losses():
        listed = shell(f"{runbooks_prefix()} ti-watchdog incidents list --format json 2>/dev/null")
        return json.loads(listed)

    shell(manuals_steps().replace(URL, airflow.database.reader_url))
    wait_for(lambda: "damaged_run" in request(f"{ADDRESS}/")[1], "the loss on the page")
    shell(f"{runbooks_prefix()} ti-watchdog incidents ack {losses()[0]['id']}")

    assert shell("systemd-analyze verify /etc/systemd/system/ti-watchdog.service") == ""
    assert "damaged_run" in shell("journalctl -u ti-watchdog")
    assert re.findall(
        r"^(?:CapBnd|NoNewPrivs|Seccomp):\t(\d+)",
        shell("cat /proc/$(systemctl show --value --property=MainPID ti-watchdog)/status"),
        re.MULTILINE,
    ) == ["0" * 16, "1", "2"]

    shell("systemctl kill --signal=KILL ti-watchdog")
    wait_for(lambda: request(f"{ADDRESS}/readyz")[0] == 200, "the restart")
    shell("systemctl stop ti-watchdog")

    assert shell("systemctl show --value --property=Result ti-watchdog") == "success\n"
    assert [each["status"] for each in losses()] == ["acknowledged"]
