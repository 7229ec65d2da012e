"""Finds the real programs that the tests run, fetching those of conda-forge on first use."""

import asyncio
import fcntl
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import rattler

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("TI_WATCHDOG_TEST_CACHE") or CHECKOUT / ".cache").resolve()

CONDA_PACKAGES = {
    "mysql-8.0": "mysql-server 8.0.*",
    "mysql-8.4": "mysql-server 8.4.*",
    "mysql-9": "mysql-server 9.6.*",
    "postgresql": "postgresql 16.*",
    "helm": "kubernetes-helm 3.19.*",
    "kubernetes": "kubernetes-server 1.34.*",
}


class MissingProgramError(RuntimeError):
    """A program is neither installed nor fetchable. Tests fail on this; they never skip."""


@contextmanager
def built_once(directory):
    """Yield whether `directory` is still to be built, holding a lock against other test runs."""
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
            try:
                _install(_solve(CONDA_PACKAGES[name]), prefix)
            except Exception as error:
                raise MissingProgramError(
                    f"could not fetch {CONDA_PACKAGES[name]} from conda-forge: {error}"
                ) from error
    return prefix


def clone_conda_prefix(name, target):
    """Install the same packages again at `target`, from the local package cache."""
    manifests = (conda_prefix(name) / "conda-meta").glob("*.json")
    _install([rattler.PrefixRecord.from_path(path) for path in manifests], target)
    return target


def system_program(name, debian_package):
    """The path of a program that the operating system provides."""
    search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
    found = shutil.which(name, path=search_path)
    if found is None:
        raise MissingProgramError(f"{name} is not installed (Debian package {debian_package})")
    return Path(found)


def _solve(spec):
    return asyncio.run(
        rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=CACHE / "conda" / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
    )


def _install(records, prefix):
    packages = CACHE / "conda" / "packages"
    asyncio.run(rattler.install(records, prefix, cache_dir=packages, show_progress=False))
