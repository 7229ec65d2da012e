"""Carries out the Dockerfile's steps, and runs the result, without a container engine.

Bubblewrap gives each stage a root of its own. The base image is this machine's /usr, which
on Debian 12 has the same Python, so the base image itself is not tested.
"""

import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from dockerfile_parse import DockerfileParser

from tests.support.processes import Process, run
from tests.support.programs import CHECKOUT, system_program

BASE_IMAGE = "python:3.11-slim-bookworm"
FROM_THE_MACHINE = (
    *("/usr", "/bin", "/lib", "/lib64"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl", "/etc/pip.conf"),
    *("/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf"),
)
PACKAGE_INDEX_VARIABLES = ("PIP_INDEX_URL", "PIP_CERT", "HTTPS_PROXY", "https_proxy")


@dataclass
class Image:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": "/usr/bin:/bin"})
    workdir: str = "/"
    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=list)
    volumes: list = field(default_factory=list)
    ports: list = field(default_factory=list)

    def path(self, inside):
        return self.root / Path(self.workdir, inside).relative_to("/")

    def start(self, command, log, user, env, mounts):
        """Run on a read-only root as `user`, a (uid, gid). `mounts` maps paths to directories."""
        options = ["--unshare-user", "--uid", user[0], "--gid", user[1]]
        for inside, outside in mounts.items():
            self.path(inside).mkdir(parents=True, exist_ok=True)
            options += ["--bind", outside, inside]
        # Only root can really become another user, and so meet the files' permissions as one.
        account = {"user": user[0], "group": user[1], "extra_groups": []}
        return Process(
            [*self._sandbox("--ro-bind"), *options, *command],
            log,
            env=self.env | env,
            **(account if os.geteuid() == 0 else {}),
        )

    def run_step(self, script):
        index = {name: os.environ[name] for name in PACKAGE_INDEX_VARIABLES if name in os.environ}
        run(*self._sandbox("--bind"), "--tmpfs", "/tmp", "sh", "-c", script, env=self.env | index)

    def _sandbox(self, bind):
        command = [system_program("bwrap", "bubblewrap"), bind, self.root, "/"]
        for path in FROM_THE_MACHINE:
            command += ["--ro-bind-try", path, path]
        return [*command, "--dev", "/dev", "--proc", "/proc", "--chdir", self.workdir]


def build(directory):
    context = build_context(directory / "context")
    stages = {}
    with (CHECKOUT / "Dockerfile").open("rb") as dockerfile:
        steps = DockerfileParser(fileobj=dockerfile).structure
    for step in steps:
        text, words = step["value"], step["value"].split()
        match step["instruction"]:
            case "COMMENT":
                pass
            case "FROM":
                assert words[0] == BASE_IMAGE
                image = stages[words[-1]] = Image(directory / f"stage-{len(stages)}")
                image.path("/etc").mkdir(parents=True)
            case "WORKDIR":
                image.workdir = text
                image.path(text).mkdir(parents=True, exist_ok=True)
            case "COPY":
                origin = context
                if words[0].startswith("--from="):
                    origin = stages[words.pop(0).removeprefix("--from=")].root
                for source in words[:-1]:
                    copy(origin / source.lstrip("/"), image.path(words[-1]))
            case "RUN":
                image.run_step(text)
            case "ENV":
                pairs = (word.split("=", 1) for word in words)
                image.env |= {name: Template(value).substitute(image.env) for name, value in pairs}
            case "USER":
                image.user = text
            case "VOLUME":
                image.volumes += words
            case "EXPOSE":
                image.ports += map(int, words)
            case "ENTRYPOINT":
                image.entrypoint = json.loads(text)
            case "CMD":
                image.cmd = json.loads(text)
            case other:
                raise NotImplementedError(other)
    return image


def build_context(directory):
    """What .dockerignore lets through. It shuts out everything, then names the exceptions."""
    first, *rules = (CHECKOUT / ".dockerignore").read_text().split()
    assert first == "*"
    directory.mkdir()
    ignored = shutil.ignore_patterns(*(r.removeprefix("**/") for r in rules if r[0] != "!"))
    for name in (rule[1:] for rule in rules if rule[0] == "!"):
        copy(CHECKOUT / name, directory / name, ignored)
    return directory


def copy(source, target, ignored=None):
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, ignore=ignored)
    else:
        shutil.copy(source, target)
