"""The `ti-watchdog` command. Each subcommand is the `command` of the module with its name."""

import gc
import importlib
import io
import os
import signal
import sys
from typing import Any

import click

from ti_watchdog import __version__
from ti_watchdog.config.secrets import without_passwords
from ti_watchdog.errors import WatchdogError, describe_bug
from ti_watchdog.words import printable

COMMANDS = ("run", "audit", "recover", "doctor", "deadlocks", "incidents", "demo")

EXIT_FINDINGS = 1
EXIT_FAILED = 2
# At Python's default, a third of the time for a large DAG or run goes to looking for cycles.
NEW_OBJECTS_PER_COLLECTION = 10_000


class _Commands(click.Group):
    """Imports only the subcommand that is used, and turns a failure into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        gc.set_threshold(NEW_OBJECTS_PER_COLLECTION)
        # structlog would load it, and 4 MB with it, for coloured tracebacks that we never print.
        sys.modules.setdefault("rich.console", None)  # type: ignore[arg-type]
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        gc.freeze()  # The libraries stay for good, so no collection needs to walk through them.
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if os.getpid() == 1:  # A container's first process gets no signal that it does not handle.
            signal.signal(signal.SIGTERM, lambda number, _frame: os._exit(128 + number))
        try:
            return super().invoke(ctx)
        except WatchdogError as error:
            message = str(error)
        except KeyboardInterrupt:
            message = "interrupted"
        except click.ClickException as error:
            said = error.format_message()  # It quotes what was typed.
            if (message := without_passwords(said)) == said:
                raise
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except OSError as error:
            message = f"{error.filename or 'cannot write the output'}: {error.strerror}"
        except Exception as error:
            # Python's own exit code, 1, would read as "findings".
            message = describe_bug(error)
        click.echo(f"ti-watchdog: {printable(without_passwords(message))}", err=True)
        raise click.exceptions.Exit(EXIT_FAILED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ti-watchdog")
def main() -> None:
    """Find task instances that Airflow lost, incomplete runs, orphaned triggers and deadlocks.

    Exit codes: 0 nothing found, 1 findings, 2 could not do the job.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
