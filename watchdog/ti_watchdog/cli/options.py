"""Options that several commands share."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import click

from ti_watchdog.cli.output import tell
from ti_watchdog.config.base import expand_home
from ti_watchdog.errors import WatchdogError
from ti_watchdog.timestamps import is_bare_number, parse_duration, parse_moment


class PathType(click.Path):
    """A shell leaves the `~` of `--config=~/file` alone, and a service manager every `~`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = expand_home(Path(value))
        super().convert(str(path), param, ctx)
        return path


output_option = click.option(
    "--output", "-o", type=PathType(dir_okay=False, readable=False), metavar="FILE"
)
config_option = click.option(
    "--config",
    "config_file",
    envvar="TI_WATCHDOG_CONFIG",
    type=PathType(),
    metavar="FILE",
    help="YAML settings; config.example.yaml shows them all.  [default: $TI_WATCHDOG_CONFIG]",
)
db_url_option = click.option(
    "--db-url",
    metavar="URL",
    help="Airflow's metadata database.  [default: $AIRFLOW__DATABASE__SQL_ALCHEMY_CONN]",
)
listen_option = click.option(
    "--listen", metavar="HOST:PORT", help="Where to serve HTTP.  [default: 127.0.0.1:9742]"
)
state_dir_option = click.option(
    "--state-dir",
    metavar="DIR",
    help="Where incidents are kept.  [default: ~/.local/state/ti-watchdog]",
)
since_option = click.option(
    "--since",
    default="7d",
    show_default=True,
    metavar="48h|DATE|all",
    help="Active runs, and those that ended after this. A date without a zone is UTC.",
)
dag_option = click.option(
    "--dag",
    "dag_glob",
    default="*",
    metavar="GLOB",
    help="Only DAG ids that match.",
    # The pages and `incidents` take both ways to negate a set, and fnmatch only one.
    callback=lambda _context, _option, glob: glob.strip().replace("[^", "[!"),
)


def as_duration(_context: click.Context, _option: click.Parameter, text: str) -> timedelta:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def tell_if_bare(option: str, text: str) -> None:
    """Scripts may count on a bare number being seconds, but a person seldom means that."""
    if is_bare_number(number := text.strip()):
        tell(f"--{option} {number} is read as seconds: write {number}h or {number}d for more")


def start_of_window(since: str, now: datetime) -> datetime | None:
    tell_if_bare("since", since)
    try:
        return None if since.strip().lower() == "all" else parse_moment(since, now)
    except ValueError as error:
        raise WatchdogError(f"bad value for --since: {error} (or all, for every run)") from None
