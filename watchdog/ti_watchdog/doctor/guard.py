"""What `doctor` says of the guard: whether it is at work, can be seen, and can be installed."""

import re
from datetime import timedelta

from ti_watchdog.deadlocks.visibility import Visibility as Finding
from ti_watchdog.doctor.site import Site
from ti_watchdog.metadb.cleanups import DIGEST_COLUMNS, DIGEST_TABLE, Form, Obstacle
from ti_watchdog.metadb.release import named_release

RUN_ON = (
    *("2.7.3", "2.11.2", "3.0.6", "3.1.7", "3.2.0", "3.2.2"),
    *("3.3.0", "3.3.1", "3.4.0", "3.4.1"),
)
INSTALL = "Install the guard in the scheduler and the triggerer: see docs/guard.md."


def advice_to_install(site: Site) -> str:
    if site.is_newer_than_known:
        return (
            "This version of the guard does not know this release, and would change nothing. "
            "Look for a newer one: see docs/guard.md."
        )
    server = tuple(map(int, re.findall(r"\d+", site.server_version)[:2]))
    if server < ((10, 6) if site.is_mariadb else (8, 0)):
        return "The guard mends it, but needs MySQL 8.0 or MariaDB 10.6: see docs/guard.md."
    trial = "It recognises this release's code, but has not been run on it."
    if run_on := [each for each in RUN_ON if named_release(each).is_within(site.release)]:
        trial = f"It has been run on Airflow {' and '.join(run_on)}."
    unseen = " If it is there already, statement_digests says why it is not seen."
    return f"{INSTALL} {trial}{unseen if site.unseen else ''}"


def guard_finding(site: Site) -> Finding:
    states, is_amiss = [], False
    for process, running in site.running.items():
        last_ran = site.sightings.ages.get(process, {}).get(Form.GUARD)
        if site.is_guarded(process):
            states.append(f"at work in the {process}")
        elif not running:
            states.append(f"not known for the {process}")
        elif last_ran is None:
            states.append(f"not in the {process}")
        else:
            is_amiss = True
            states.append(
                f"missing from a {process} that ran just now, though another has it"
                if Form.GUARD in running
                else f"gone from the {process}, where it last ran "
                f"{timedelta(seconds=round(last_ran))} ago"
            )
    detail = f"The guard is {', and '.join(states)}."
    if is_amiss:
        fix = (
            "Unless a roll-out is under way, find the process's log line with 'ti-guard', which "
            "gives the reason. With no such line, a redeploy has dropped the plugin."
        )
        return Finding("guard", "warning", detail, fix)
    return Finding("guard", "ok" if all(map(site.is_guarded, site.running)) else "info", detail)


def digests_finding(site: Site, account: str) -> Finding:
    name, obstacle = "statement_digests", site.sightings.obstacle
    fixes = {
        Obstacle.SWITCHED_OFF: "Set performance_schema = ON in the server's option file.",
        Obstacle.UNPERMITTED: f"GRANT SELECT ({DIGEST_COLUMNS}) ON {DIGEST_TABLE} TO {account};",
        Obstacle.FULL: f"TRUNCATE TABLE {DIGEST_TABLE};",
    }
    fix = fixes.get(obstacle) if obstacle else None
    if obstacle is Obstacle.FULL:
        effect = "A clean-up that is new to it runs unseen. Emptying it resets the server's "
        effect += "statement statistics for every tool that reads them."
        return Finding(name, "info", f"{obstacle.capitalize()}. {effect}", fix)
    if obstacle:
        detail = f"Exposure is judged by the release, and no guard can be seen: {obstacle}."
        return Finding(name, "info", detail, fix)
    if site.unseen:
        detail = (
            f"Exposure is judged by the release for the {' and the '.join(site.unseen)}: no "
            "clean-up was seen lately. The process is down or has just started, this server is a "
            "replica, or it records no digests."
        )
        return Finding(name, "info", detail)
    return Finding(name, "ok", "Exposure is judged by the statements that Airflow sends.")
