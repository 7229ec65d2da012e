"""Installs real Airflow releases, each in its own environment, and runs their programs."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import CACHE, UV, built_once, conda_prefix

DRIVERS = ("pymysql", "aiomysql", "cryptography", "psycopg2-binary", "psycopg[binary]", "asyncpg")


class Build(NamedTuple):
    schema: str
    """The release of tests/schemas that has the same tables."""
    python: str
    resolved_as_of: str
    """Airflow leaves most dependencies unpinned, so each release gets those of its own day."""


# Between them they use every Python that Airflow 2.7 to 3.4 allow.
BUILDS = {
    "2.7.3": Build("2.7.3", "3.8", "2023-11-10"),
    "2.11.2": Build("2.11.2", "3.10", "2026-03-25"),
    "3.0.6": Build("3.0.6", "3.9", "2025-09-05"),
    "3.1.7": Build("3.1.7", "3.13", "2026-02-10"),
    "3.2.0": Build("3.2.0", "3.14", "2026-04-15"),
    "3.2.2": Build("3.2.0", "3.11", "2026-06-05"),
    "3.3.0": Build("3.3.1", "3.11", "2026-07-13"),
    "3.3.1": Build("3.3.1", "3.11", "2026-12-24"),
    "3.3.2": Build("3.3.1", "3.11", "2026-12-30"),
    "3.4.0": Build("3.4.1", "3.12", "2026-12-24"),
    "3.4.1": Build("3.4.1", "3.11", "2026-12-30"),
}
RELEASES = tuple(release for release, build in BUILDS.items() if build.schema == release)
# 3.4 is published only as the core package, so the meta package that providers ask for is left out.
OVERRIDES_FOR_3_4 = "apache-airflow; python_version < '3'\n"
# The auth manager of the official chart, on the release that recovery is tried on with it.
EXTRAS = {"3.3.2": ("apache-airflow-providers-fab",)}


@dataclass(frozen=True)
class Airflow:
    """One installed release with its home directory and settings."""

    venv: Path
    env: dict

    def command(self, program, *arguments):
        return [str(self.venv / "bin" / program), *map(str, arguments)]

    def run(self, program, *arguments):
        done = subprocess.run(
            self.command(program, *arguments),
            env=self.env,
            cwd=self.env["AIRFLOW_HOME"],
            capture_output=True,
            text=True,
            check=False,
            timeout=600,
        )
        if done.returncode:
            output = (done.stdout + done.stderr)[-6000:]
            raise RuntimeError(f"{program} {arguments} exited with {done.returncode}:\n{output}")
        return done.stdout


def install(release):
    """The virtual environment of `release`, made on first use."""
    venv, build = CACHE / "airflow" / release, BUILDS[release]
    distribution = "apache-airflow-core" if release.startswith("3.4") else "apache-airflow"
    with built_once(venv) as needed:
        if needed:
            python = conda_prefix(f"python-{build.python}") / "bin" / "python"
            with_mysqlclient = ["--python", python, "--system-site-packages"]
            subprocess.run([*UV, "venv", *with_mysqlclient, venv], check=True)
            packages = [f"{distribution}=={release}", *DRIVERS, *EXTRAS.get(release, ())]
            options = ["--python", venv, "--exclude-newer", build.resolved_as_of]
            if release.startswith("3.4"):
                (venv / "overrides.txt").write_text(f"{packages[0]}\n{OVERRIDES_FOR_3_4}")
                options += ["--overrides", venv / "overrides.txt"]
            subprocess.run([*UV, "pip", "install", *options, *packages], check=True)
    return venv


def url_for_airflow(database):
    """With the drivers that Airflow's documentation recommends."""
    if database.server.flavor.startswith("mariadb"):
        return database.admin_url  # This mysqlclient has no way to log in to MariaDB.
    return database.admin_url.replace("+pymysql", "+mysqldb").replace("+psycopg", "+psycopg2")


def configure(release, home, database, **settings):
    """An Airflow of `release` on `database`; `settings` are named like `core__dags_folder`."""
    venv = install(release)
    home.mkdir(parents=True, exist_ok=True)
    db_url = url_for_airflow(database)
    settings = {"database__sql_alchemy_conn": db_url, "core__load_examples": False, **settings}
    env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    env |= {f"AIRFLOW__{name.upper()}": str(value) for name, value in settings.items()}
    env |= {"AIRFLOW_HOME": str(home), "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return Airflow(venv, env)
