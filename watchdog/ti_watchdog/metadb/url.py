"""Turns a URL written for Airflow into one for the drivers that we ship."""

import re
from pathlib import Path

from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError

from ti_watchdog.config.database import DatabaseSettings
from ti_watchdog.errors import ConfigError, UnreachableError

DRIVERS = {
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "sqlite": "sqlite+pysqlite",
}

# mysql://user:p@ss@host/db, where the tail of the password would be shown as the host
UNESCAPED_AT_SIGN = re.compile(r"[^:]+://[^:/]*:[^@]*@.*@", re.DOTALL)


def check_url_settings(settings: DatabaseSettings) -> None:
    """Refuse what waiting cannot mend. A file that is missing now may yet be mounted."""
    if settings.url:
        parse_url(settings.url.get_secret_value())
    elif not settings.url_file:
        raise ConfigError(
            "no database URL: pass --db-url, or set TI_WATCHDOG__DATABASE__URL, database.url_file "
            "or AIRFLOW__DATABASE__SQL_ALCHEMY_CONN (its _CMD and _SECRET forms are not run)"
        )


def current_url(settings: DatabaseSettings) -> URL:
    """The URL as it is now, with any files read afresh."""
    if settings.url:
        url = parse_url(settings.url.get_secret_value())
    else:
        assert settings.url_file
        url = parse_url(_read_secret(settings.url_file, "database.url_file"))
    if settings.password_file:
        url = url.set(password=_read_secret(settings.password_file, "database.password_file"))
    return url


def parse_url(text: str) -> URL:
    text = text.strip()
    if UNESCAPED_AT_SIGN.match(text):
        raise ConfigError("the database URL has a second '@': write one in a password as %40")
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise ConfigError(
            "the database URL is not of the form mysql://USER:PASSWORD@HOST:PORT/DATABASE"
        ) from None
    backend = url.drivername.partition("+")[0].lower()
    if backend not in DRIVERS:
        raise ConfigError(f"the database URL names {backend}: expected mysql, postgresql or sqlite")
    if backend == "sqlite" and url.database in (None, "", ":memory:"):
        raise ConfigError("the database URL names no file: expected sqlite:////path/airflow.db")
    if DRIVERS[backend].startswith("mysql") and not url.database:
        raise ConfigError("the database URL names no database: add /DATABASE after the host")
    return url.set(drivername=DRIVERS[backend])


def describe_url(url: URL) -> str:
    """Name the database without the password or the parameters, which can hold one too."""
    if url.get_backend_name() == "sqlite":
        return f"sqlite:///{url.database}"
    user = f"{url.username}@" if url.username else ""
    port = f":{url.port}" if url.port else ""
    return f"{url.get_backend_name()}://{user}{url.host or ''}{port}/{url.database or ''}"


def _read_secret(path: Path, setting: str) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise UnreachableError(f"cannot read {setting} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UnreachableError(f"{setting} {path} is not UTF-8 text") from None
