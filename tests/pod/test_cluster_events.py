"""What a cluster does to the chart's pod and to the sidecar."""

import pytest

from tests.pod import images
from tests.pod.watchdogs import (
    AIRFLOWS_SECRET,
    BOTH,
    IMAGE,
    OWN_SECRET,
    Watchdog,
    chart_pod,
    lone_sidecar,
    pod_of_kind,
    put_url,
)
from tests.support.programs import unpack_revision
from tests.support.servers import READER_PASSWORD

RELEASED = "79ca46b"
NOTE = "The file was never needed"
CONFINEMENT = """
id -u; id -un >/dev/null 2>&1 || echo no name
grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/1/status
for folder in / /tmp /var/tmp /run /etc/ti-watchdog /opt/ti-watchdog; do
    touch $folder/file 2>&1 | grep -q 'Read-only file system' || echo $folder is writable
done
"""


@pytest.fixture
def airflow(airflow_on, kubelet):
    airflow = airflow_on("mysql-8.0")
    put_url(kubelet, airflow.database.reader_url)
    return airflow


@pytest.fixture
def airflow_of_its_own(airflow_on, kubelet):
    """On a server that the test may stop."""
    airflow = airflow_on("mysql-8.0", options=[])
    put_url(kubelet, airflow.database.reader_url)
    return airflow


def lose_a_row(airflow, run_id):
    run = airflow.start_run("chain", run_id)
    run.defer("extract")
    run.cascade("extract")


def leave_a_history(watchdog, airflow):
    """Two losses, of which the first is acknowledged."""
    lose_a_row(airflow, "first")
    lose_a_row(airflow, "second")
    watchdog.wait_for_losses(2)
    watchdog.cli("incidents", "ack", watchdog.losses()[0]["id"], "--note", NOTE)
    return watchdog.losses()


def assert_it_goes_on_from(history, watchdog, airflow):
    lose_a_row(airflow, "third")
    watchdog.wait_for_losses(3)
    *kept, new = watchdog.losses()

    for field in ("id", "opened_at", "detected_at", "status"):
        assert [each[field] for each in kept] == [each[field] for each in history]
    assert [each["status"] for each in (*kept, new)] == ["acknowledged", "open", "open"]
    assert NOTE in watchdog.cli("incidents", "show", history[0]["id"])
    assert history[1]["id"] not in watchdog.log(), "an old loss was announced again"


@pytest.mark.parametrize("kind", BOTH)
def test_a_new_pod_has_the_incidents_and_acknowledgements_even_under_another_uid(
    kubelet, airflow, kind
):
    before = Watchdog(kubelet, pod_of_kind(kubelet, kind))
    history = leave_a_history(before, airflow)
    assert before.delete() == 0

    after = Watchdog(kubelet, pod_of_kind(kubelet, kind, uid=54321))

    assert_it_goes_on_from(history, after, airflow)
    assert after.exec("sh", "-c", CONFINEMENT).stdout.split() == [
        *("54321", "no", "name", "CapEff:", "0" * 16, "CapBnd:", "0" * 16),
        *("NoNewPrivs:", "1", "Seccomp:", "2"),
    ]


@pytest.mark.parametrize(
    ("kind", "secret"),
    [
        ("sidecar", OWN_SECRET),
        pytest.param("sidecar", AIRFLOWS_SECRET, marks=pytest.mark.full_size),
        pytest.param("chart", OWN_SECRET, marks=pytest.mark.full_size),
    ],
)
def test_a_rotated_secret_needs_no_restart(kubelet, airflow_on, kind, secret):
    airflow = airflow_on("mysql-8.0")
    database, server = airflow.database, airflow.database.server
    put_url(kubelet, database.reader_url, secret)
    watchdog = Watchdog(kubelet, pod_of_kind(kubelet, kind)).wait_until_ready()

    server.administer(f"ALTER USER {database.reader} IDENTIFIED BY 'CANARY-rotated'")
    sessions = f"SELECT id FROM information_schema.processlist WHERE user = '{database.reader}'"
    server.administer(*(f"KILL {session}" for (session,) in server.ask(sessions)))
    watchdog.wait_for_metric("db_up 0")
    lose_a_row(airflow, "while_it_was_blind")
    put_url(kubelet, database.reader_url.replace(READER_PASSWORD, "CANARY-rotated"), secret)

    watchdog.wait_for_losses(1)
    assert "while_it_was_blind" in watchdog.cli("recover", exit_code=1)
    assert watchdog.log().count('"started"') == 1
    assert "CANARY" not in watchdog.log()
    assert READER_PASSWORD not in watchdog.log()


@pytest.mark.full_size
@pytest.mark.parametrize("kind", BOTH)
def test_it_waits_for_a_database_that_is_absent_at_the_start(kubelet, airflow_of_its_own, kind):
    airflow, server = airflow_of_its_own, airflow_of_its_own.database.server
    lose_a_row(airflow, "before_the_start")
    server.stop()
    watchdog = Watchdog(kubelet, pod_of_kind(kubelet, kind))
    watchdog.wait_for_log("cannot connect")

    assert watchdog.has_metric("db_up 0")
    assert watchdog.probes() == ({"live": True, "ready": False} if kind == "chart" else {})

    server.start()
    watchdog.wait_for_losses(1)
    watchdog.wait_until_ready()

    assert all(watchdog.probes().values())
    assert watchdog.pod.has_stayed_up()


@pytest.mark.full_size
@pytest.mark.parametrize("kind", BOTH)
def test_sigterm_ends_it_while_the_database_hangs(kubelet, airflow_of_its_own, kind):
    watchdog = Watchdog(kubelet, pod_of_kind(kubelet, kind)).wait_until_ready()
    airflow_of_its_own.database.server.pause()
    watchdog.wait_for_status("/readyz", 503)

    assert watchdog.delete() == 0
    assert '"stopped"' in watchdog.log()


@pytest.mark.parametrize("kind", BOTH)
def test_sigterm_ends_it_while_it_is_starting(kubelet, airflow, kind):
    """The kernel drops a signal to a container's first process, unless that has a handler."""
    template = pod_of_kind(kubelet, kind)
    template["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "100m"
    watchdog = Watchdog(kubelet, template)
    watchdog.wait_until_it_loads("_pydantic_core")

    assert watchdog.delete() in (0, 143)
    assert '"started"' not in watchdog.log()


@pytest.mark.full_size
@pytest.mark.parametrize("kind", BOTH)
def test_todays_image_takes_over_the_volume_of_the_last_release(kubelet, airflow, tmp_path, kind):
    released = images.build_watchdog("ti-watchdog:0.1.0", RELEASED)
    if kind == "chart":
        chart = unpack_revision(RELEASED, tmp_path / "tree") / "deploy" / "helm"
        template = chart_pod(kubelet, {"persistence": {"enabled": True}}, chart)
    else:  # That release's own values gave the sidecar no volume that outlives the pod.
        template = lone_sidecar()
        template["spec"]["containers"][0]["image"] = released
        (kubelet.claim("logs-triggerer-0") / ".ti-watchdog").mkdir()
    before = Watchdog(kubelet, template)
    history = leave_a_history(before, airflow)
    assert "0.1.0" in before.cli("--version")
    assert before.delete() == 0

    after = Watchdog(kubelet, pod_of_kind(kubelet, kind))

    assert IMAGE.partition(":")[2] in after.cli("--version")
    assert_it_goes_on_from(history, after, airflow)
