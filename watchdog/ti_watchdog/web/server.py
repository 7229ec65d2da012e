"""The HTTP server."""

import socket
import threading

from prometheus_client import CollectorRegistry
from waitress.server import create_server

from ti_watchdog.config.base import Address
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import ConfigError
from ti_watchdog.status import StatusBoard
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.web.app import THREADS, create_app

# Idle connections cost a descriptor and no thread, and are closed after this long.
IDLE_SECONDS = 10
MAX_CONNECTIONS = 500
NEVER = 2**40


class WebServer:
    def __init__(
        self,
        settings: Settings,
        board: StatusBoard,
        state: StateDirectory,
        registry: CollectorRegistry,
    ) -> None:
        listen = settings.http.listen
        family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        try:
            listener = socket.create_server(listen, family=family)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot listen on {listen} (http.listen): {error}") from None
        self.address = Address(*listener.getsockname()[:2])
        self._server = create_server(
            create_app(settings, self.address.host, board, state, registry),
            sockets=[listener],
            threads=THREADS,
            ident="ti-watchdog",
            connection_limit=MAX_CONNECTIONS,
            channel_timeout=IDLE_SECONDS,
            cleanup_interval=2,
            asyncore_use_poll=True,
            max_request_header_size=32768,
            max_request_body_size=4096,
            # It would spill to a temporary file, and the file system may be read-only.
            outbuf_overflow=NEVER,
        )

    def start(self) -> None:
        threading.Thread(target=self._server.run, name="http", daemon=True).start()

    def stop(self) -> None:
        self._server.task_dispatcher.shutdown(timeout=0)
