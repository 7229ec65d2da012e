"""The manual and the daemon agree on the metrics."""

import re

from tests.support.programs import CHECKOUT
from ti_watchdog.daemon.metrics import CATALOG


def test_the_reference_lists_every_metric_and_no_other():
    section = (CHECKOUT / "docs" / "reference.md").read_text().split("## Metrics")[1]
    listed = re.findall(r"^\| `(\w+)` \|", section.split("\n## ")[0], re.MULTILINE)

    assert listed == [metric.name for metric in CATALOG]
