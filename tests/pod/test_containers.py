"""The image, and what the chart's and the sidecar's containers make of their Secrets and mounts."""

import json
import re
import shlex

import pytest

from tests.deploy import charts
from tests.pod.kubelet import LOOPBACK_OF_THE_NODE, NETWORK
from tests.pod.node import NODE, as_account, podman
from tests.pod.watchdogs import (
    AIRFLOWS_SECRET,
    BOTH,
    IMAGE,
    Watchdog,
    chart_pod,
    from_a_pod,
    lone_sidecar,
    pod_of_kind,
    put_url,
)
from tests.support.processes import request, run, wait_for
from tests.support.programs import CHECKOUT
from tests.support.servers import HOST, free_port

TOKEN = "a-token-that-is-long-enough-for-this"


def test_the_image_is_not_root_and_holds_no_build_tools():
    [image] = json.loads(podman("image", "inspect", IMAGE))
    find = ("--entrypoint=find", IMAGE, "/", "-xdev", "-maxdepth", 4, "-not", "-readable", "-prune")
    files = podman("run", "--rm", "--network=none", *find, "-o", "-print").split()

    assert int(image["Config"]["User"].partition(":")[0]) > 0
    assert "/opt/ti-watchdog/bin/ti-watchdog" in files
    assert not {"/source", "/opt/ti-watchdog/bin/pip"} & set(files)


def test_the_manuals_docker_command_works_as_any_user(airflow_on, cleanup):
    airflow, port = airflow_on("mysql-8.0"), free_port()
    airflow.start_run("chain", "damaged_run").cascade("wait")
    manual = (CHECKOUT / "docs" / "deploy.md").read_text().replace("\\\n", "")
    typed = re.search("^docker run (.*)", manual, re.MULTILINE)[1].replace("REGISTRY/", "")
    options = shlex.split(typed.replace(":9742:", f":{port}:"))
    as_docker = ["--read-only-tmpfs=false", "--passwd=false", "--user=54321:54321"]
    network = [f"--network={NETWORK}", f"--add-host={NODE}:{LOOPBACK_OF_THE_NODE}"]
    url = {"TI_WATCHDOG__DATABASE__URL": from_a_pod(airflow.database.reader_url)}
    cleanup.callback(podman, "volume", "rm", "--force", "ti-watchdog")

    run(*as_account("podman", "run", *as_docker, *network, *options, **url))

    wait_for(lambda: '"caught_up":true' in request(f"http://{HOST}:{port}/readyz")[1], "the audit")
    assert "damaged_run" in podman("exec", "ti-watchdog", "ti-watchdog", "incidents", "list")


def test_the_charts_container_connects_with_tls_and_guards_its_pages(kubelet, mysql_db):
    """The account needs a client certificate, so being ready shows that all the files arrived."""
    mysql_db.server.administer(f"ALTER USER {mysql_db.reader} REQUIRE X509")
    files = {"ca.crt": "ca.pem", "tls.crt": "client-cert.pem", "tls.key": "client-key.pem"}
    tls = {key: (mysql_db.server.data / name).read_text() for key, name in files.items()}
    put_url(kubelet, mysql_db.reader_url, "watchdog-database")
    kubelet.put("Secret", "database-tls", tls)
    kubelet.put("Secret", "watchdog-token", {"token": TOKEN})

    watchdog = Watchdog(kubelet, chart_pod(kubelet, charts.EVERYTHING_ON)).wait_until_ready()

    assert watchdog.probes() == {"live": True, "ready": True}
    assert 'id="airflowlossstorm"' in watchdog.get("/docs/runbooks.md")[1]
    assert watchdog.get("/api/v1/incidents")[0] == 401
    assert watchdog.get("/api/v1/incidents", TOKEN)[0] == 200

    kubelet.put("Secret", "watchdog-token", {"token": f"new-{TOKEN}"})

    assert watchdog.get("/api/v1/incidents", TOKEN)[0] == 401
    assert watchdog.get("/api/v1/incidents", f"new-{TOKEN}")[0] == 200


@pytest.mark.parametrize("kind", BOTH)
def test_commands_in_the_container_have_the_daemons_settings(kubelet, airflow_on, kind):
    """Alerts and pages give them with no option."""
    airflow = airflow_on("mysql-8.0")
    airflow.start_run("chain", "damaged_run").cascade("wait")
    put_url(kubelet, airflow.database.reader_url)
    watchdog = Watchdog(kubelet, pod_of_kind(kubelet, kind))
    watchdog.wait_for_losses(1)

    assert "The account cannot write" in watchdog.cli("doctor", exit_code=1)
    assert "damaged_run" in watchdog.cli("recover", exit_code=1)


def test_the_sidecar_uses_airflows_secret_and_stops_cleanly(kubelet, mysql_db):
    put_url(kubelet, mysql_db.admin_url, AIRFLOWS_SECRET)
    sidecar = Watchdog(kubelet, lone_sidecar()).wait_until_ready()

    assert sidecar.get("/")[0] == 403
    assert sidecar.delete() == 0
    assert '"stopped"' in sidecar.log()
    assert "create ti-watchdog-database" not in sidecar.log()


@pytest.mark.parametrize(
    ("values", "is_kept"),
    [
        pytest.param({}, True, marks=pytest.mark.full_size),
        ({"logs": {"persistence": {"enabled": True}}}, False),
    ],
)
def test_the_sidecars_state_outlives_the_pod_on_the_triggerers_own_volume(
    kubelet, airflow_on, values, is_kept
):
    airflow = airflow_on("mysql-8.0")
    put_url(kubelet, airflow.database.reader_url)
    lost = airflow.start_run("chain")
    lost.cascade("wait")
    sidecar = Watchdog(kubelet, lone_sidecar(values))
    sidecar.wait_for_losses(1)
    assert sidecar.delete() == 0

    lost.delete()
    # What the official chart's log groomer does, once everything is old.
    [logs] = kubelet.directory.glob("*logs*")
    old = ("(", "-name", "*.log", "-o", "-type", "d", "-empty", ")")
    run("find", logs, "-mindepth", 1, *old, "-delete")
    sidecar = Watchdog(kubelet, lone_sidecar(values)).wait_until_ready()

    assert len(sidecar.losses()) == is_kept
    assert ("the state goes with the pod" in sidecar.log()) != is_kept
    assert [each.name for each in logs.iterdir()] == [".ti-watchdog"] * is_kept


def test_the_sidecar_prefers_an_account_of_its_own(kubelet, mysql_db):
    put_url(kubelet, mysql_db.admin_url.replace("admin-", "wrong-"), AIRFLOWS_SECRET)
    put_url(kubelet, mysql_db.reader_url)

    sidecar = Watchdog(kubelet, lone_sidecar()).wait_until_ready()

    assert sidecar.has_metric("db_up 1")


def test_the_sidecar_stays_up_while_the_database_refuses_it(kubelet, mysql_db):
    put_url(kubelet, mysql_db.admin_url.replace("admin-", "wrong-"), AIRFLOWS_SECRET)
    sidecar = Watchdog(kubelet, lone_sidecar())
    sidecar.wait_for_log("Access denied")

    assert sidecar.has_metric("db_up 0")
    assert sidecar.pod.has_stayed_up()


def test_the_sidecar_stays_up_after_a_bad_setting(kubelet):
    kubelet.put("ConfigMap", "ti-watchdog-settings", {"TI_WATCHDOG__POLL__INTERVAL": "often"})
    sidecar = Watchdog(kubelet, lone_sidecar())
    sidecar.wait_for_log("poll.interval")
    wait_for(lambda: "sleep" in sidecar.exec("sh", "-c", "cat /proc/*/comm").stdout, "the pause")

    assert "create ti-watchdog-database" in sidecar.log()
    assert sidecar.pod.has_stayed_up()
    assert sidecar.delete() == 0
