"""Whether `recover --apply` could work with an account of Airflow's API."""

from collections.abc import Callable

from ti_watchdog.doctor.finding import Finding
from ti_watchdog.errors import WatchdogError
from ti_watchdog.metadb.database import MetadataDatabase
from ti_watchdog.recovery.api import AirflowApi
from ti_watchdog.recovery.permissions import lacking
from ti_watchdog.vanished.plan.requests import Request, api_root

NAME = "api_account"
GRANT = "Add that to the account's role."


def api_account_finding(
    database: MetadataDatabase, connect: Callable[[bool], AirflowApi]
) -> Finding:
    try:
        with database.reading() as source:
            api = connect(not source.schema.has_versions)
        api.sign_in()
        dags = api.call(Request("GET", f"{api_root(api.is_airflow_2)}/dags?limit=1")).get("dags")
        if not dags:
            return Finding(NAME, "problem", "It sees no DAG: it needs can_read on DAGs.", GRANT)
        dag_id = dags[0]["dag_id"]
        if missing := lacking(api, dag_id):
            return Finding(NAME, "problem", missing, GRANT)
    except WatchdogError as error:
        return Finding(NAME, "problem", f"The account could not be checked: {error}")
    detail = f"It may do what `recover --apply` does. That was tried on {dag_id}, changing nothing."
    return Finding(NAME, "ok", detail)
