"""Options that several commands share."""

from pathlib import Path

import click

config_option = click.option(
    "--config",
    "config_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="YAML settings; config.example.yaml shows them all.",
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
