"""The saved deadlock texts."""

from pathlib import Path

TEXTS = {path.stem: path.read_text() for path in Path(__file__).with_name("texts").glob("*.txt")}
STATUS = TEXTS["mysql-8.0-status"]
