"""Installs real Airflow releases, each in its own environment, and runs their programs."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.programs import CACHE, UV, built_once

MYSQL_DRIVERS = ("mysqlclient", "aiomysql", "cryptography")
POSTGRESQL_DRIVERS = ("psycopg2-binary", "psycopg[binary]", "asyncpg")

# Airflow leaves most dependencies unpinned, so each release gets those of its own day.
RESOLVED_AS_OF = {
    "2.7.3": "2023-11-10",
    "2.11.2": "2026-03-25",
    "3.0.6": "2025-09-05",
    "3.1.7": "2026-02-10",
    "3.2.0": "2026-04-15",
    "3.3.1": None,
    "3.4.1": None,
}
RELEASES = tuple(RESOLVED_AS_OF)
# 3.4.1 is installable only as the core package, which holds the migrations and the serializer:
# take the Task SDK of 3.4.0, and leave out the meta package that providers ask for.
OVERRIDES = {"3.4.1": "apache-airflow-task-sdk==1.4.0\napache-airflow; python_version < '3'\n"}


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
    venv = CACHE / "airflow" / release
    distribution = "apache-airflow-core" if release.startswith("3.4") else "apache-airflow"
    cutoff = RESOLVED_AS_OF[release]
    with built_once(venv) as needed:
        if needed:
            # 3.11 is the newest Python that all these releases support.
            python = sys.executable if sys.version_info[:2] == (3, 11) else "3.11"
            subprocess.run([*UV, "venv", "--python", python, venv], check=True)
            packages = [f"{distribution}=={release}", *MYSQL_DRIVERS, *POSTGRESQL_DRIVERS]
            options = ["--python", venv, *(["--exclude-newer", cutoff] if cutoff else [])]
            if release in OVERRIDES:
                (venv / "overrides.txt").write_text(f"{packages[0]}\n{OVERRIDES[release]}")
                options += ["--overrides", venv / "overrides.txt"]
            subprocess.run([*UV, "pip", "install", *options, *packages], check=True)
    return venv


def configure(release, home, database, **settings):
    """An Airflow of `release` on `database`; `settings` are named like `core__dags_folder`."""
    venv = install(release)
    home.mkdir(parents=True, exist_ok=True)
    # The drivers that Airflow's documentation recommends.
    db_url = database.admin_url.replace("+pymysql", "+mysqldb").replace("+psycopg", "+psycopg2")
    settings = {"database__sql_alchemy_conn": db_url, "core__load_examples": False, **settings}
    env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    env |= {f"AIRFLOW__{name.upper()}": str(value) for name, value in settings.items()}
    env |= {"AIRFLOW_HOME": str(home), "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return Airflow(venv, env)
