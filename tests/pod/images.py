"""Builds the real Dockerfile, and stand-ins for the images that cannot be pulled."""

import os
import shutil
import ssl

from tests.pod.node import as_account, open_directory, podman
from tests.support import airflow_release
from tests.support.processes import attempt, run
from tests.support.programs import CHECKOUT, conda_prefix, unpack_revision

BASE = "python:3.11-slim-bookworm"
STAND_IN = "LABEL stand-in=true"
NOT_IN_A_CLONE = shutil.ignore_patterns(".git", ".venv", ".cache", ".*_cache")
PROXIES = ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY")

# As the official image: Airflow's home, its user, and the log groomer's script.
AIRFLOW = """
FROM {base}
COPY python {python}
COPY venv {venv}
COPY --chmod=755 clean-logs /clean-logs
RUN /usr/sbin/useradd --uid 50000 --gid 0 --create-home airflow \\
    && install --directory --owner=airflow --mode=775 /opt/airflow /opt/airflow/dags
COPY {dag} /opt/airflow/dags/
ENV PATH={venv}/bin:/usr/bin:/bin AIRFLOW_HOME=/opt/airflow
USER 50000
"""
CLEAN_LOGS = """
trap exit TERM
while true; do
    find /opt/airflow/logs -type f -name '*.log' -mtime +15 -delete
    find /opt/airflow/logs -mindepth 1 -type d -empty -delete
    sleep 5 & wait
done
"""
# As Prometheus's and Alertmanager's: one program, run by nobody in a folder that it owns.
ONE_PROGRAM = """
FROM {base}
COPY {name} /bin/{name}
COPY share /usr/share/prometheus
RUN install --directory --owner=nobody /{name}
WORKDIR /{name}
USER nobody
ENTRYPOINT ["/bin/{name}"]
"""


def is_to_be_had(image):
    return any(
        attempt(*as_account("podman", *command, **_proxies())).returncode == 0
        for command in (("image", "exists", image), ("pull", f"docker://{image}"))
    )


def provide_base():
    """The real one, or else Debian 12 with its own Python 3.11."""
    if not is_to_be_had(BASE):
        with open_directory() as directory:
            packages = "--include=python3,python3-venv,ca-certificates"
            run("mmdebstrap", "--variant=minbase", packages, "bookworm", directory / "root.tar")
            changes = ("--change", "ENV PATH=/usr/local/bin:/usr/bin:/bin", "--change", STAND_IN)
            podman("import", *changes, directory / "root.tar", BASE)


def build_watchdog(tag, revision=None):
    """From the checkout as it is, or from one of its commits."""
    with open_directory() as directory:
        context = directory / "context"
        if revision:
            unpack_revision(revision, context)
        else:
            shutil.copytree(CHECKOUT, context, ignore=NOT_IN_A_CLONE)
        mounts = pip_as_on_this_machine(directory)
        _build(context, tag, *(f"--volume={mount}:ro" for mount in mounts))
    return tag


def build_airflow(release, dag_file):
    tag, build = f"localhost/airflow:{release}", airflow_release.BUILDS[release]
    places = {
        "python": conda_prefix(f"python-{build.python}"),
        "venv": airflow_release.install(release),
    }
    with open_directory() as context:
        for name, place in places.items():
            shutil.copytree(place, context / name, symlinks=True)
        shutil.copy(dag_file, context)
        (context / "clean-logs").write_text(CLEAN_LOGS)
        (context / "Dockerfile").write_text(AIRFLOW.format(base=BASE, dag=dag_file.name, **places))
        _build(context, tag)
    return tag


def provide_one_program(image, name, debians):
    """The real image, or else one of that name with Debian's build of the program."""
    if not is_to_be_had(image):
        with open_directory() as context:
            shutil.copy(debians, context / name)
            shutil.copytree("/usr/share/prometheus", context / "share", symlinks=True)
            (context / "Dockerfile").write_text(ONE_PROGRAM.format(base=BASE, name=name) + STAND_IN)
            _build(context, image)


def _build(context, tag, *options):
    run("chmod", "--recursive", "a+rX", context)
    command = ["buildah", "bud", "--layers", "--pull-never", "--isolation=chroot", *options]
    run(*as_account(*command, "--tag", tag, context, **_proxies()))


def pip_as_on_this_machine(directory):
    """Mounts that lend pip this machine's index and authorities."""
    authorities = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    shutil.copyfile(authorities, directory / "authorities.pem")
    settings = ["[global]", "cert = /etc/authorities.pem"]
    if index := os.environ.get("PIP_INDEX_URL"):
        settings.append(f"index-url = {index}")
    (directory / "pip.conf").write_text("\n".join(settings))
    return [f"{directory / name}:/etc/{name}" for name in ("authorities.pem", "pip.conf")]


def _proxies():
    return {name: os.environ[name] for name in PROXIES if name in os.environ}
