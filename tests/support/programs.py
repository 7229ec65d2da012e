"""Finds the real programs that the tests run, fetching those of conda-forge on first use."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from uv import find_uv_bin

from tests.support.processes import run

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("TI_WATCHDOG_TEST_CACHE") or CHECKOUT / ".cache").resolve()
USUAL_POSTGRESQL = f"postgresql-{os.environ.get('TI_WATCHDOG_TEST_POSTGRESQL', '16')}"
OLDEST_POSTGRESQL = "postgresql-13"
GUARD = CHECKOUT / "guard" / "airflow_ti_guard.py"
UV = (find_uv_bin(), "--quiet", "--no-config", "--cache-dir", CACHE / "uv")

CONDA_PACKAGES = {
    "mysql-8.0": "mysql-server 8.0.*",
    "mysql-8.4": "mysql-server 8.4.*",
    "mysql-9": "mysql-server 9.6.*",
    "mysql-client": "mysql-client 8.4.*",
    **{name: f"{name.replace('-', ' ')}.*" for name in (USUAL_POSTGRESQL, OLDEST_POSTGRESQL)},
    "compose": "docker-compose 5.*",
    "etcd": "etcd",
    "helm": "kubernetes-helm 3.19.*",
    "kubernetes": "kubernetes-server 1.34.*",
    # With the MySQL driver that Airflow insists on, which PyPI has only as source.
    **{f"python-3.{minor}": f"python 3.{minor}.*, mysqlclient" for minor in range(8, 15)},
}

are_forbidden = False
"""Set by `--fast`."""


class MissingProgramError(RuntimeError):
    """A program is neither installed nor fetchable. Tests fail on this; they never skip."""


def check_allowed(name):
    if are_forbidden:
        raise MissingProgramError(f"a test that needs {name} must be marked `slow`")


@contextmanager
def built_once(directory):
    """Yield whether `directory` is still to be built, holding a lock against other test runs."""
    check_allowed(directory.name)
    directory.parent.mkdir(parents=True, exist_ok=True)
    done = directory.with_name(directory.name + ".done")
    with directory.with_name(directory.name + ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Environments hold absolute paths, so a moved checkout builds them again.
        if directory.exists() and done.exists() and done.read_text() == str(directory):
            yield False
            return
        done.unlink(missing_ok=True)
        shutil.rmtree(directory, ignore_errors=True)
        yield True
        done.write_text(str(directory))


def conda_prefix(name):
    """The directory in which one of CONDA_PACKAGES is installed."""
    prefix = CACHE / "programs" / name
    with built_once(prefix) as needed:
        if needed:
            conda_install(name, prefix)
    return prefix


def conda_install(name, prefix):
    """Install one of CONDA_PACKAGES at `prefix`. Downloads are cached."""
    spec = CONDA_PACKAGES[name]
    script = Path(__file__).with_name("conda_install.py")
    command = [sys.executable, "-P", script, spec, prefix, CACHE / "conda"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MissingProgramError(
            f"could not fetch {spec} from conda-forge:\n{done.stderr[-2000:]}"
        )
    return prefix


def unpack_revision(revision, tree):
    """This repository's files at that commit, in the new folder `tree`."""
    with tempfile.NamedTemporaryFile() as archive:
        run("git", "archive", revision, "--output", archive.name, cwd=CHECKOUT)
        shutil.unpack_archive(archive.name, tree, "tar")
    return tree


def system_program(name, debian_package):
    """The path of a program that the operating system provides."""
    check_allowed(name)
    search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
    found = shutil.which(name, path=search_path)
    if found is None:
        raise MissingProgramError(f"{name} is not installed (Debian package {debian_package})")
    return Path(found)
