"""The installations on which recovery is tried. Between them they sign in in every way."""

import contextlib
from typing import NamedTuple

from tests.e2e.stack import FAB, PASSWORD, USER, Stack
from tests.support.servers import start_server

# A release ignores those that it does not know.
BRISK = {
    "core__parallelism": 6,
    "dag_processor__min_file_process_interval": 600,
    "scheduler__min_file_process_interval": 600,
    "scheduler__schedule_after_task_execution": False,
    "scheduler__scheduler_idle_sleep_time": 0.3,
    "workers__min_heartbeat_interval": 1,
}


class Site(NamedTuple):
    release: str
    flavor: str
    secret: str
    """A `password` is sent as Basic to Airflow 2, and exchanged for a `token` by Airflow 3."""
    base_path: str = ""
    auth_manager: str | None = None

    @contextlib.contextmanager
    def start(self, home, dag_files, **settings):
        with start_server(self.flavor) as server:
            database = server.create_database(release=None)
            options = {"base_path": self.base_path, **BRISK, **settings}
            options["core__auth_manager"] = self.auth_manager
            with Stack(self.release, home, database, dag_files, **options) as airflow:
                airflow.sign_in_options = self._sign_in_options(airflow)
                yield airflow

    def _sign_in_options(self, airflow):
        path = airflow.home / self.secret
        if self.secret == "token":
            path.write_text(f"{airflow.token}\n")
            return ["--airflow-token-file", path]
        path.write_text(f"{PASSWORD}\n")
        return ["--airflow-user", USER, "--airflow-password-file", path]


SITES = {
    site.release: site
    for site in (
        Site("2.11.2", "postgresql", "password", "/team/airflow"),
        Site("3.0.6", "mysql-8.0", "password"),
        Site("3.1.7", "postgresql", "token", "/team/airflow"),
        Site("3.3.1", "mysql-8.0", "password", "/team/airflow"),
        Site("3.3.2", "mysql-8.0", "password", auth_manager=FAB),
        Site("3.4.0", "mysql-8.0", "token"),
        Site("3.4.1", "mysql-8.0", "token", "/team/airflow"),
    )
}
