"""The options that say where Airflow's API is and how to sign in. None of them takes a secret."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import click
from pydantic import SecretStr

from ti_watchdog.errors import WatchdogError
from ti_watchdog.recovery.access import Credentials, Password, TokenFile, read_password
from ti_watchdog.timestamps import parse_duration

FILE = click.Path(path_type=Path, readable=False)
PASSWORD_VARIABLE = "AIRFLOW_PASSWORD"


class Duration(click.ParamType[timedelta]):
    name = "duration"

    def convert(self, value: Any, param: Any, ctx: Any) -> timedelta:
        try:
            return value if isinstance(value, timedelta) else parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


OPTIONS = (
    click.option(
        "--airflow-url",
        envvar="AIRFLOW_URL",
        metavar="URL",
        help="Airflow's address, with its path if it has one.  [default: $AIRFLOW_URL]",
    ),
    click.option("--airflow-user", metavar="NAME", help="Sign in as this user."),
    click.option(
        "--airflow-password-file",
        type=FILE,
        metavar="FILE",
        help=f"That user's password.  [default: ${PASSWORD_VARIABLE}, else a prompt]",
    ),
    click.option(
        "--airflow-token-file", type=FILE, metavar="FILE", help="A bearer token, instead of a user."
    ),
    click.option(
        "--airflow-ca-file", type=FILE, metavar="FILE", help="A private authority's certificate."
    ),
    click.option(
        "--airflow-timeout",
        type=Duration(),
        default="2m",
        show_default=True,
        help="How long Airflow may take to answer a request.",
    ),
)


def airflow_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(OPTIONS):
        command = option(command)
    return command


def credentials(
    user: str | None, password_file: Path | None, token_file: Path | None
) -> Credentials:
    if token_file and not (user or password_file):
        return TokenFile(token_file)
    if token_file or not user:
        raise WatchdogError("--apply needs either --airflow-user or --airflow-token-file")
    if ":" in user:
        raise WatchdogError("--airflow-user takes only the name, and not the password")
    if password_file:
        return Password(user, read_password(password_file))
    if password := os.environ.get(PASSWORD_VARIABLE):
        return Password(user, SecretStr(password))
    if not sys.stdin.isatty():
        raise WatchdogError(f"--airflow-user needs --airflow-password-file or ${PASSWORD_VARIABLE}")
    return Password(user, SecretStr(click.prompt("Password", hide_input=True, err=True)))
