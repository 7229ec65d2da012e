"""The HTTP server: joins the routes, and guards those that hold forensic data."""

import hmac
import ipaddress
import socket
import threading
from functools import partial
from urllib.parse import urlsplit

from flask import Flask, Request, Response, g, jsonify, request
from prometheus_client import CollectorRegistry
from waitress.server import create_server
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import (
    BadRequest,
    Forbidden,
    HTTPException,
    InternalServerError,
    ServiceUnavailable,
    Unauthorized,
)

from ti_watchdog.checks import StatusBoard
from ti_watchdog.config.base import Address
from ti_watchdog.config.outputs import HttpSettings, is_token
from ti_watchdog.config.secrets import UnreadableFileError, read_secret
from ti_watchdog.config.settings import Settings
from ti_watchdog.errors import ConfigError, StateError, describe_bug
from ti_watchdog.store.directory import StateDirectory
from ti_watchdog.store.search import BadFilterError
from ti_watchdog.web.api import EXTERNAL_URL, api, probes
from ti_watchdog.web.manual import manual
from ti_watchdog.web.pages import pages
from ti_watchdog.web.rendering import CONTENT_POLICY, Renderer

SET_A_TOKEN = "Set http.token or http.token_file to open them."

THREADS = 6
# However busy the pages are, a scrape and a probe find a thread.
THREADS_FOR_PAGES = THREADS - 2
# Any other route is closed, also one that is added later. The manual holds nothing of the site's,
# and an alert's link to it must work where no token is set.
OPEN_ROUTES = ("probes", "manual")
HEADERS = {
    "Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

# Idle connections cost a descriptor and no thread, and are closed after this long.
IDLE_SECONDS = 10
MAX_CONNECTIONS = 500
NEVER = 2**40


class Gate:
    """The address that we listen on decides, not the peer's: a proxy in the pod is a local peer."""

    def __init__(self, settings: HttpSettings, bound_host: str, is_open: bool = False) -> None:
        self._settings = settings
        self._is_open = is_open
        self._is_private = _is_loopback(bound_host)

    def admit(self, request: Request) -> None:
        """Raises the HTTP error that the request gets instead."""
        if self._is_open:
            return
        if token := self._token():
            offered = request.authorization
            secret = offered and (offered.password if offered.type == "basic" else offered.token)
            if not hmac.compare_digest((secret or "").encode(errors="replace"), token.encode()):
                raise Unauthorized(
                    "Send the token as a bearer token, or as the password with any user name.",
                    www_authenticate=WWWAuthenticate("basic", {"realm": "ti-watchdog"}),
                )
        elif not self._is_private:
            raise Forbidden(f"The pages and the API are closed off loopback. {SET_A_TOKEN}")
        elif not self._is_addressed_locally(request):
            # Another site's name can be made to point at 127.0.0.1 in a visitor's browser.
            raise Forbidden(f"The pages and the API answer only as localhost. {SET_A_TOKEN}")

    def _is_addressed_locally(self, request: Request) -> bool:
        try:
            host = urlsplit(f"//{request.headers.get('Host', 'localhost')}").hostname or ""
        except ValueError:
            return False
        return _is_loopback(host) or host == self._settings.listen.host.lower()

    def _token(self) -> str | None:
        path, token = self._settings.token_file, self._settings.token
        if path is None:
            return token.get_secret_value() if token else None
        try:
            text = read_secret(path, "http.token_file").strip()
        except UnreadableFileError as error:
            raise ServiceUnavailable(f"http.token_file cannot be read: {error.reason}.") from None
        if not is_token(text):
            raise ServiceUnavailable("http.token_file does not hold a token: one word of ASCII.")
        return text


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def create_app(
    settings: Settings,
    gate: Gate,
    board: StatusBoard,
    state: StateDirectory,
    registry: CollectorRegistry,
) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.url_map.strict_slashes = False
    render = Renderer(settings)
    app.register_blueprint(probes(board, registry))
    app.register_blueprint(pages(settings.airflow, board, state, render))
    app.register_blueprint(api(state))
    app.register_blueprint(manual(render))
    if settings.http.external_url:
        board.publish({EXTERNAL_URL: {(settings.http.external_url,): 1}})
    page_threads = threading.Semaphore(THREADS_FOR_PAGES)
    # Pages made side by side come no sooner, and take memory and time from the checks.
    one_at_a_time = threading.Lock()

    @app.before_request
    def guard() -> None:
        if request.blueprint in OPEN_ROUTES or request.routing_exception:
            return
        gate.admit(request)
        g.is_admitted = True
        g.has_thread = page_threads.acquire(blocking=False)
        if not g.has_thread:
            raise ServiceUnavailable("Too many requests at once. Try again.", retry_after=1)
        one_at_a_time.acquire()

    @app.teardown_request
    def release(_error: BaseException | None) -> None:
        if g.pop("has_thread", False):
            one_at_a_time.release()
            page_threads.release()

    @app.after_request
    def add_headers(response: Response) -> Response:
        if request.blueprint != "probes":
            response.headers.update(HEADERS)
        return response

    app.register_error_handler(Exception, partial(_error_response, render))
    return app


def _error_response(render: Renderer, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        failure = error
    elif isinstance(error, BadFilterError):
        failure = BadRequest(str(error))
    elif isinstance(error, StateError):
        failure = ServiceUnavailable(f"Whether anything is lost is not known: {error}")
    else:
        failure = InternalServerError(describe_bug(error))
    if request.path.startswith("/api/"):
        response = jsonify(error=failure.description)
    else:
        response = Response(render("error.html", error=failure))
    response.status_code = failure.code or 500
    response.headers.extend(each for each in failure.get_headers() if each[0] != "Content-Type")
    return response


class WebServer:
    def __init__(
        self,
        settings: Settings,
        board: StatusBoard,
        state: StateDirectory,
        registry: CollectorRegistry,
        is_open: bool,
    ) -> None:
        listen = settings.http.listen
        family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        try:
            listener = socket.create_server(listen, family=family)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot listen on {listen} (http.listen): {error}") from None
        self.address = Address(*listener.getsockname()[:2])
        gate = Gate(settings.http, self.address.host, is_open)
        self._server = create_server(
            create_app(settings, gate, board, state, registry),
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
