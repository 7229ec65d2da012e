"""Stands between `recover` and Airflow's API, and kills the command at a step of its plan."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import urlsplit

from tests.support.servers import HOST

FORWARDED = ("Authorization", "Content-Type", "Accept")


def is_step(method, path, body):
    """Airflow 2's dry run of a mark is one, as it creates rows."""
    is_dry_run = "clearTaskInstances" in path and body.get("dry_run")
    is_aside = "note" in body or any(word in path for word in ("/auth/", "permission-", "=nothing"))
    return method != "GET" and not (is_dry_run or is_aside)


class Killer(ThreadingHTTPServer):
    """Kills `victim` at its first step: before Airflow gets it, or if `lets_it_pass`, after."""

    def __init__(self, airflow):
        super().__init__((HOST, 0), _Handler)
        address = urlsplit(airflow.url)
        self.target = f"http://{address.netloc}"
        self.url = f"http://{HOST}:{self.server_port}{address.path}"
        self.victim, self.lets_it_pass, self.steps = None, False, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, data = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_due = is_step(self.command, self.path, body := json.loads(data or "{}"))
        if server.lets_it_pass or not is_due:
            status, answer = self._forward(data or None)
        if is_due:
            server.steps += [(self.command, self.path, body)] * server.lets_it_pass
            server.victim.kill()
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_PATCH = do_DELETE = do_GET  # noqa: N815

    def _forward(self, data):
        headers = {name: self.headers[name] for name in FORWARDED if name in self.headers}
        request = urllib.request.Request(self.server.target + self.path, data, headers)
        request.method = self.command
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read()

    def log_message(self, *_):
        pass
