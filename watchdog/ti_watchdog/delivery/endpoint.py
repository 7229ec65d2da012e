"""POSTs JSON to a configured address. No error names it: a Slack address is its own password."""

import base64
import http.client
import json
import urllib.request
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from pydantic import SecretStr

from ti_watchdog import __version__
from ti_watchdog.config.outputs import EndpointSettings, is_web_address
from ti_watchdog.delivery.courier import DeliveryError
from ti_watchdog.incident import Json


class _RefuseRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST becomes a GET, whose success would lose the message."""

    def redirect_request(self, *_arguments: object, **_keywords: object) -> None:
        return None


class Endpoint:
    def __init__(self, settings: EndpointSettings, token: SecretStr | None = None) -> None:
        self._settings = settings
        self._token = token
        self._opener = urllib.request.build_opener(_RefuseRedirects)

    def post(self, message: Json, idempotency_key: str) -> None:
        parts = urlsplit(self._url())
        credentials, _, host = parts.netloc.rpartition("@")
        headers = {
            "Content-Type": "application/json",
            "User-Agent": f"ti-watchdog/{__version__}",
            "Idempotency-Key": idempotency_key,
        }
        if self._token:
            headers["Authorization"] = f"Bearer {self._token.get_secret_value()}"
        elif credentials:
            encoded = base64.b64encode(unquote(credentials).encode()).decode()
            headers["Authorization"] = f"Basic {encoded}"
        url = parts._replace(netloc=host).geturl()
        request = urllib.request.Request(url, json.dumps(message).encode(), headers)
        try:
            self._opener.open(request, timeout=self._settings.timeout.total_seconds()).close()
        except HTTPError as error:
            error.close()
            wait = error.headers.get("Retry-After", "")
            retry_after = float(wait) if wait.isascii() and wait.isdigit() else None
            raise DeliveryError(f"the endpoint answered {error.code}", retry_after) from None
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            reason = getattr(cause, "strerror", None) or type(cause).__name__
            raise DeliveryError(f"the endpoint cannot be reached: {reason}") from None

    def _url(self) -> str:
        if self._settings.url:
            return self._settings.url.get_secret_value()
        path = self._settings.url_file
        assert path
        try:
            url = path.expanduser().read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            raise DeliveryError(f"cannot read {path}: {error.strerror}") from None
        if not is_web_address(url):
            raise DeliveryError(f"{path} does not hold an http:// or https:// address")
        return url
