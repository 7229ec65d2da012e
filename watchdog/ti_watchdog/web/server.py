"""The HTTP server."""

import socket
import threading

from flask import Flask
from prometheus_client import CollectorRegistry
from waitress.server import create_server

from ti_watchdog.config.base import Address
from ti_watchdog.config.settings import Settings
from ti_watchdog.daemon.status import StatusBoard
from ti_watchdog.errors import ConfigError
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.web.probes import probes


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
        app = Flask(__name__)
        app.register_blueprint(probes(board, registry))
        self._server = create_server(app, sockets=[listener], channel_timeout=30)

    def start(self) -> None:
        threading.Thread(target=self._server.run, name="http", daemon=True).start()

    def stop(self) -> None:
        self._server.task_dispatcher.shutdown(timeout=0)
