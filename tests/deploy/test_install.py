"""The package installs as users install it, beside PyPI's `watchdog`, and its demo runs there."""

import os
import re
import sys

import pytest

from tests.support.processes import Process, request, run, wait_for
from tests.support.programs import CACHE, CHECKOUT, UV, system_program
from tests.support.servers import free_port

pytestmark = pytest.mark.slow

IMPORT_BOTH = "import ti_watchdog, watchdog.observers; print(ti_watchdog.__file__)"
LOSS = r"v-[0-9a-f]{20}"


def wheel(directory):
    """Built from the source distribution, so that one is checked too."""
    build = [sys.executable, "-m", "build", "--installer", "uv", "--outdir", directory / "dist"]
    run(*build, CHECKOUT, env=os.environ | {"UV_NO_CONFIG": "1", "UV_CACHE_DIR": str(CACHE / "uv")})
    [built] = (directory / "dist").glob("*.whl")
    return built


def git_url(directory):
    """A repository of the files as they are now, so that uncommitted work is tested too."""
    git = [system_program("git", "git"), "--git-dir", directory / "repository.git"]
    run(*git, "init", "--quiet", "--bare")
    git += ["--work-tree", CHECKOUT, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "add", ".", cwd=CHECKOUT)
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "Test", cwd=CHECKOUT)
    return f"git+{(directory / 'repository.git').as_uri()}"


def with_uv(python, *packages):
    run(*UV, "pip", "install", "--python", python, *packages)


def with_pip(python, *packages):
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", *packages)


@pytest.mark.parametrize(
    ("source", "install"),
    [(wheel, with_uv), pytest.param(git_url, with_pip, marks=pytest.mark.system)],
)
def test_it_installs_beside_the_watchdog_library_and_the_demo_runs(tmp_path, source, install):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    install(programs / "python", "watchdog", source(tmp_path))
    outside = {"cwd": tmp_path, "env": {"PATH": os.defpath, "HOME": str(tmp_path)}}

    imported = run(programs / "python", "-c", IMPORT_BOTH, **outside)
    address = f"127.0.0.1:{free_port()}"
    command = [programs / "ti-watchdog", "demo", "--listen", address]
    with Process(command, tmp_path / "demo.log", **outside) as demo:
        # The last of the package's files that it reads.
        wait_for(lambda: "Deadlock on task_instance" in demo.output(), "the recorded deadlock")
        overview = request(f"http://{address}/")[1]
        incident = request(f"http://{address}/incidents/{re.search(LOSS, overview)[0]}")
        runbooks = request(f"http://{address}/docs/runbooks.md")[1]

    assert imported.startswith(str(programs.parent))
    assert demo.popen.returncode == 0
    assert "simulat" in demo.output()
    assert (incident[0], "vanished" in incident[1]) == (200, True)
    assert 'id="airflowlossstorm"' in runbooks
