"""Writes `ti_watchdog.__version__` to the files that cannot import it: `make version`."""

import re
from pathlib import Path

from ti_watchdog import __version__

CHECKOUT = Path(__file__).resolve().parent.parent
# image: ti-watchdog:1.2.3
IMAGE_TAG = r"(?<=ti-watchdog:)\d[\w.]*"
COPIES = (
    # __version__ = "1.2.3"
    ("guard/airflow_ti_guard.py", r'(?<=^__version__ = ")[^"]+'),
    # version: 1.2.3
    ("deploy/helm/Chart.yaml", r"(?<=^version: )\S+"),
    # appVersion: "1.2.3"
    ("deploy/helm/Chart.yaml", r'(?<=^appVersion: ")[^"]+'),
    ("deploy/sidecar/values.yaml", IMAGE_TAG),
    ("deploy/compose/compose.yaml", IMAGE_TAG),
    ("docs/deploy.md", IMAGE_TAG),
)


def write(version: str, checkout: Path) -> None:
    for name, pattern in COPIES:
        path = checkout / name
        text, count = re.subn(pattern, version, path.read_text("utf-8"), flags=re.MULTILINE)
        if not count:
            raise SystemExit(f"{name} has no version that matches {pattern}")
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    write(__version__, CHECKOUT)
