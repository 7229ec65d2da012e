"""A poll's last step: one run's report, cut into transactions between which a crash is harmless."""

from collections.abc import Iterator
from dataclasses import replace

from ti_watchdog.checks import Findings, StoredState, batched
from ti_watchdog.timestamps import iso
from ti_watchdog.vanished.model import pack_rows
from ti_watchdog.vanished.report.findings import RunReport
from ti_watchdog.vanished.report.incidents import loss_id
from ti_watchdog.vanished.watch import saved
from ti_watchdog.vanished.watch.saved import WatchedRun


def transactions(
    store: StoredState, report: RunReport, run: WatchedRun, before: WatchedRun | None
) -> Iterator[Findings]:
    """`before` is the run as the last poll saved it. Most reports fit in one transaction."""
    # If a crash comes between two, this much makes the next poll finish the work.
    findings = Findings()
    saved.save_run(findings, (before or run)._replace(fingerprint="", is_followed=True))
    saved.save_missing(findings, run.ref, replace(report.before, digest="unfinished"))
    for batch in _incidents(store, report):
        if findings.incidents:
            yield findings
            findings = Findings()
        findings.absorb(batch)
    findings.absorb(report.closing())
    _save_conclusions(findings, report, run)
    yield findings


def _incidents(store: StoredState, report: RunReport) -> Iterator[Findings]:
    ref = report.case.run.ref
    if report.outdates_stored:
        yield from map(report.updates, batched(store.followed_in_group(ref.group)))
    for losses in batched(report.changes.new):
        yield report.openings((loss, store.get(loss_id(ref, loss.key))) for loss in losses)


def _save_conclusions(findings: Findings, report: RunReport, run: WatchedRun) -> None:
    case, after = report.case, report.after
    saved.save_missing(findings, run.ref, after)
    if after.excused != report.before.excused:
        saved.save_excused(findings, run.ref, after.excused)
    run = run._replace(
        state=case.run.state,
        fingerprint=case.fingerprint,
        seen_at=iso(case.now),
        is_followed=bool(after.missing or after.back),
        has_suspicion=any(each.suspected_since for each in after.missing.values()),
    )
    saved.save_run_with_rows(findings, run, pack_rows(case.rows.items()), case.newest_update)
