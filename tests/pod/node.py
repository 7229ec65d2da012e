"""This machine as a node: rootless podman, and the cgroups that hold a container to its limits."""

import contextlib
import os
import pwd
import re
import tempfile
from pathlib import Path

from tests.support.processes import run, wait_for
from tests.support.programs import MissingProgramError

ACCOUNT = "ti-watchdog-pods"
NODE = "node"
"""The name under which a pod reaches this machine's loopback."""

CGROUPS = Path("/sys/fs/cgroup")
CPU_PERIOD = 100_000
UNITS = {"m": 0.001, "": 1, "Mi": 2**20, "Gi": 2**30}


def account():
    try:
        return pwd.getpwnam(ACCOUNT)
    except KeyError:
        raise MissingProgramError(f"there is no account {ACCOUNT}: run make test-pod") from None


def as_account(*command, **variables):
    """The command line that runs it as the account, with none of root's environment."""
    variables |= {"PATH": "/usr/sbin:/usr/bin", "HOME": account().pw_dir}
    variables |= {"XDG_RUNTIME_DIR": f"/run/{ACCOUNT}"}
    return [
        *("setpriv", f"--reuid={ACCOUNT}", f"--regid={ACCOUNT}", "--clear-groups"),
        *("env", "--ignore-environment", "--chdir=/", *map("=".join, variables.items())),
        *map(str, command),
    ]


def podman(*arguments, **options):
    return run(*as_account("podman", *arguments), **options)


def outside(id_in_a_container):
    """The user or group id that it has on this machine."""
    if id_in_a_container == 0:
        return account().pw_uid
    first = re.search(rf"^{ACCOUNT}:(\d+):", Path("/etc/subuid").read_text(), re.MULTILINE)[1]
    return int(first) + id_in_a_container - 1


@contextlib.contextmanager
def open_directory():
    """Unlike pytest's own, one that the account and the containers' users can enter."""
    with tempfile.TemporaryDirectory(prefix="ti-watchdog-pod-") as name:
        os.chown(name, account().pw_uid, account().pw_gid)
        os.chmod(name, 0o755)
        yield Path(name)


def quantity(text):
    number, unit = re.fullmatch(r"([\d.]+)(\D*)", str(text)).groups()
    return float(number) * UNITS[unit]


class Limits:
    """Podman leaves limits out for an account that has no cgroup of its own, so root sets them.

    Whatever is started with `join` as its `preexec_fn` shares them.
    """

    def __init__(self, name, limits):
        self._is_unified = (CGROUPS / "cgroup.controllers").exists()
        self._cpu, self._memory = (self._parent(each) / name for each in ("cpu", "memory"))
        for group in (self._cpu, self._memory):
            group.mkdir(exist_ok=True)
        if "cpu" in limits:
            file = "cpu.max" if self._is_unified else "cpu.cfs_quota_us"
            (self._cpu / file).write_text(str(round(quantity(limits["cpu"]) * CPU_PERIOD)))
        if "memory" in limits:
            file = "memory.max" if self._is_unified else "memory.limit_in_bytes"
            (self._memory / file).write_text(str(round(quantity(limits["memory"]))))

    def _parent(self, controller):
        if self._is_unified:
            return CGROUPS  # There a group with processes, as ours is, can limit no child.
        own = re.search(rf"[:,]{controller}(?:,\w+)?:/(.*)", Path("/proc/self/cgroup").read_text())
        return CGROUPS / controller / own[1]

    def join(self):
        for group in (self._cpu, self._memory):
            (group / "cgroup.procs").write_text("0")

    def processes(self):
        return [int(pid) for pid in (self._memory / "cgroup.procs").read_text().split()]

    def kills(self):
        """Of processes that passed the memory limit."""
        file = "memory.events" if self._is_unified else "memory.oom_control"
        return self._counter(file, "oom_kill")

    def mebibytes(self):
        """What the kernel cannot take back, as it can the cache of files."""
        return self._counter("memory.stat", "anon" if self._is_unified else "rss") / 2**20

    def _counter(self, file, name):
        text = (self._memory / file).read_text()
        return int(re.search(rf"^{name} (\d+)", text, re.MULTILINE)[1])

    def remove(self):
        wait_for(lambda: not self.processes(), "the container's last process")
        for group in {self._cpu, self._memory}:
            group.rmdir()
