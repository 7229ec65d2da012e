"""Calls Airflow's REST API. Its answers can hold a run's `conf`, so none is ever shown whole."""

import base64
import contextlib
import http.client
import json
import ssl
import urllib.request
from datetime import timedelta
from http import HTTPStatus
from urllib.error import HTTPError, URLError

from ti_watchdog import __version__
from ti_watchdog.errors import WatchdogError
from ti_watchdog.incident import Json
from ti_watchdog.recovery.access import Credentials, Password, TokenFile
from ti_watchdog.timestamps import format_duration
from ti_watchdog.vanished.plan.curl import NEEDS_BASIC_AUTH
from ti_watchdog.vanished.plan.requests import Request, api_root

NOT_SIGNED_IN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
# Airflow itself gives these, after it has rolled the request back.
ROLLED_BACK = (HTTPStatus.CONFLICT, HTTPStatus.INTERNAL_SERVER_ERROR)
# The reason given with any other status may quote a statement or the request.
WITH_SAFE_REASON = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND)
LONGEST_REASON = 200


class ApiUnusableError(WatchdogError):
    """No request can be expected to succeed. One that was under way may have taken effect."""


class RequestRefusedError(WatchdogError):
    """Airflow refused this one request, which has had no effect."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class AirflowApi:
    def __init__(
        self,
        url: str,
        credentials: Credentials,
        tls: ssl.SSLContext,
        timeout: timedelta,
        is_airflow_2: bool,
    ) -> None:
        self._url = url
        self._credentials = credentials
        self._timeout = timeout
        self.is_airflow_2 = is_airflow_2
        self._authorization = ""
        # No handler for redirects: one would carry the credentials elsewhere, and lose a POST.
        self._opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.ProxyHandler(),
            urllib.request.HTTPHandler(),
            urllib.request.HTTPSHandler(context=tls),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def sign_in(self) -> None:
        """Also shows that the address is an Airflow of the database's major release."""
        try:
            self._authorization = self._new_authorization()
            self._exchange(Request("GET", f"{api_root(self.is_airflow_2)}/dags?limit=1"))
        except RequestRefusedError as error:
            raise ApiUnusableError(f"{error}. {self._advice(error.status)}") from None

    def call(self, request: Request) -> Json:
        try:
            return self._exchange(request)
        except RequestRefusedError as error:
            if error.status not in NOT_SIGNED_IN:
                raise
        # The token may have expired. If signing in works, the refusal is about this request.
        self.sign_in()
        return self._exchange(request)

    def _new_authorization(self) -> str:
        if isinstance(self._credentials, TokenFile):
            return f"Bearer {self._credentials.read().get_secret_value()}"
        user, password = self._credentials.user, self._credentials.password.get_secret_value()
        if self.is_airflow_2:
            pair = f"{user}:{password}".encode(errors="surrogateescape")
            return f"Basic {base64.b64encode(pair).decode()}"
        self._authorization = ""
        body = {"username": user, "password": password}
        token = self._exchange(Request("POST", "/auth/token", body)).get("access_token")
        if not isinstance(token, str) or not (token.isascii() and token.isprintable()):
            raise ApiUnusableError(f"{self._url}/auth/token answered without a token")
        return f"Bearer {token}"

    def _advice(self, status: int) -> str:
        if status not in NOT_SIGNED_IN:
            major = 2 if self.is_airflow_2 else 3
            return f"Is this the address, with its path, of the database's Airflow {major}?"
        if not isinstance(self._credentials, Password):
            return f"The token in {self._credentials.path} has expired or is not accepted."
        advice = "Check the user, the password, and that the user's role has can_read on DAGs."
        return f"{advice} {NEEDS_BASIC_AUTH}" if self.is_airflow_2 else advice

    def _exchange(self, request: Request) -> Json:
        headers = {"Accept": "application/json", "User-Agent": f"ti-watchdog/{__version__}"}
        if self._authorization:
            headers["Authorization"] = self._authorization
        # Only with a body: Airflow 2 refuses an empty request that claims to be JSON.
        body = None if request.body is None else json.dumps(request.body).encode()
        if body:
            headers["Content-Type"] = "application/json"
        sent = urllib.request.Request(
            self._url + request.path, body, headers, method=request.method
        )
        what = f"{request.method} {self._url}{request.path}"
        try:
            with self._opener.open(sent, timeout=self._timeout.total_seconds()) as response:
                answer = {} if response.status == HTTPStatus.NO_CONTENT else json.load(response)
        except HTTPError as error:
            with contextlib.closing(error):
                raise _refusal(what, error, is_signing_in=not self._authorization) from None
        except (OSError, http.client.HTTPException) as error:
            raise ApiUnusableError(f"{what} {self._why_no_answer(error)}") from None
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise ApiUnusableError(f"{what} was not answered by Airflow's API: check --airflow-url")
        return answer

    def _why_no_answer(self, error: Exception) -> str:
        cause = error.reason if isinstance(error, URLError) else error
        if isinstance(cause, TimeoutError):
            return f"got no answer within {format_duration(self._timeout)} (--airflow-timeout)"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"was not sent: the certificate is not trusted ({cause.verify_message}). "
                "For a private authority, give --airflow-ca-file"
            )
        return f"failed: {getattr(cause, 'strerror', None) or type(cause).__name__}"


def _refusal(what: str, error: HTTPError, is_signing_in: bool) -> WatchdogError:
    status = error.code
    message = f"{what} was answered with {status} {http.client.responses.get(status, '')}".strip()
    if status < HTTPStatus.BAD_REQUEST:
        return ApiUnusableError(f"{message}: give the address that it redirects to, or a token")
    if status > HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
        return ApiUnusableError(message)
    if status in WITH_SAFE_REASON and not is_signing_in:
        with contextlib.suppress(OSError, ValueError, AttributeError, http.client.HTTPException):
            answer = json.load(error)
            if isinstance(reason := answer.get("detail") or answer.get("title"), str):
                message += f" ({reason[:LONGEST_REASON]})"
    return RequestRefusedError(message, status)
