"""What a webhook is sent about a digest: generic JSON, or text for Slack."""

from collections.abc import Callable, Sequence
from itertools import islice
from urllib.parse import urlencode

from ti_watchdog.delivery.digests import Digest
from ti_watchdog.incident import SCHEMA_VERSION, Incident, Json
from ti_watchdog.render.kinds import view_of
from ti_watchdog.render.terminal import printable

Compose = Callable[[Digest, Sequence[Incident], str | None], Json]

INCIDENTS_IN_FULL = 20
IDS_LISTED = 10_000
LONGEST_SLACK_LINE = 600
# Slack has no escape for its emphasis marks, but shows them as they are between backticks.
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"})


def generic_message(digest: Digest, incidents: Sequence[Incident], base_url: str | None) -> Json:
    return {
        "schema_version": SCHEMA_VERSION,
        "idempotency_key": digest.idempotency_key,
        "change": digest.change,
        "kind": digest.topic.kind,
        "group": digest.topic.group,
        "status": digest.topic.status,
        "confidence": digest.topic.confidence,
        "summary": _summary(digest, incidents[0]),
        "url": _link(digest, incidents[0], base_url),
        "count": len(digest.seqs),
        "incident_ids": list(islice(digest.seqs, IDS_LISTED)),
        "incidents": [incident.to_json() for incident in incidents],
    }


def slack_message(digest: Digest, incidents: Sequence[Incident], base_url: str | None) -> Json:
    first = incidents[0]
    view = view_of(first)
    news = "" if first.kind.is_event or digest.change == "opened" else f" ({digest.change})"
    lines = [f"*{view.headline()}{news}*"]
    lines += map(_slack, filter(None, (view.note(), _summary(digest, first))))
    facts = view.group_facts(incidents, len(digest.seqs))
    lines += [f"{label}: `{_slack(value)}`" for label, value in facts]
    link = _link(digest, first, base_url)
    lines.append(f"<{link}|Details>" if link else f"`ti-watchdog incidents show {first.id}`")
    return {"text": "\n".join(lines), "unfurl_links": False}


def _summary(digest: Digest, first: Incident) -> str:
    count = len(digest.seqs)
    return first.summary if count == 1 else view_of(first).group_summary(count)


def _link(digest: Digest, first: Incident, base_url: str | None) -> str | None:
    if len(digest.seqs) == 1:
        return base_url and f"{base_url}/incidents/{first.id}"
    return base_url and f"{base_url}/?{urlencode({'group': first.group})}"


def _slack(text: str) -> str:
    """Slack reads `<!channel>` as a call to everyone."""
    return printable(text)[:LONGEST_SLACK_LINE].translate(_SLACK_ESCAPES)
