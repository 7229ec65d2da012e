"""What terminals, collectors, log services and web pages do to a text."""

import csv
import gzip
import io
import json
import re
import textwrap


def each_line(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.splitlines())


def escaped(text):
    return text.replace("\\", "\\\\").replace("\n", "\\n")


PASTES = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "tab-indented": lambda text: textwrap.indent(text, "\t"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "indented": lambda text: textwrap.indent(text, "    "),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "backslash G": lambda text: (
        f"{'*' * 27} 1. row {'*' * 27}\n  Type: InnoDB\n  Name: \nStatus: \n{text}\n1 row in set"
    ),
    "batch mode": lambda text: f"Type\tName\tStatus\nInnoDB\t\t{escaped(text)}\n",
    "python repr": lambda text: repr([("InnoDB", "", text)]),
    "json": lambda text: json.dumps({"Type": "InnoDB", "Status": text}),
    "indented json": lambda text: json.dumps([{"Type": "InnoDB", "Status": text}], indent=2),
    "docker's json log": lambda text: "".join(
        json.dumps({"log": f"{line}\n", "stream": "stderr"}) + "\n" for line in text.splitlines()
    ),
    "markdown": lambda text: f"We see this twice a day:\n\n```\n{text}\n```\n",
    "quoted": each_line("> "),
    "syslog": each_line("Mar  2 09:15:07 db-1 mysqld[812]: "),
    "compose": each_line("\x1b[36mmysql-1  |\x1b[0m "),
    "journald": each_line("Mon 2026-01-05 10:00:00 UTC node-3 airflow.service[4471]: "),
    "kubectl": each_line("2026-01-05T10:00:00.123456789Z "),
}


def hard_wrapped(text, width=80):
    lines = text.expandtabs().splitlines()
    return "\n".join(
        line[at : at + width] for line in lines for at in range(0, len(line) + 1, width)
    )


def soft_wrapped(text, width=80):
    options = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(line, width, **options) for line in text.splitlines())


def messages(text):
    """As a log service takes them: a line with no time belongs to the one before."""
    return [each.rstrip("\n") for each in re.split(r"(?m)^(?=\d{4}-\d\d-\d\d)", text) if each]


def as_csv(entries):
    out = io.StringIO()
    csv.writer(out).writerows([("@timestamp", "@message"), *((17, each) for each in entries)])
    return out.getvalue()


OF_INNODB = {
    "no stars": lambda text: text.replace("*** ", ""),
    "no stars, rules or backticks": lambda text: re.sub(r"(?m)\*\*\* |^[-=]{4,}\n|`", "", text),
    "escaped stars": lambda text: text.replace("*** ", "\\*\\*\\* "),
    "one line with no stars": lambda text: " ".join(text.replace("*** ", "").split()),
}
LAYOUTS = {
    "one line": lambda text: " ".join(text.split()),
    "a line for each paragraph": lambda text: "\n\n".join(
        " ".join(part.split()) for part in text.split("\n\n")
    ),
    "wrapped by a terminal": hard_wrapped,
    "wrapped at spaces": soft_wrapped,
    "wrapped at 72": lambda text: soft_wrapped(text, 72),
    "no indent": lambda text: re.sub(r"(?m)^\s+", "", text),
    "last line first": lambda text: "\n".join(text.splitlines()[::-1]),
}
EXPORTS = {
    "text": "\n".join,
    "CloudWatch": lambda entries: json.dumps(
        {"events": [{"timestamp": 17, "message": each} for each in entries]}, indent=4
    ),
    "Logs Insights": lambda entries: json.dumps(
        {"results": [[{"field": "@message", "value": each}] for each in entries]}
    ),
    "gcloud": lambda entries: json.dumps([{"textPayload": each} for each in entries], indent=2),
    "jq": lambda entries: "\n".join(json.dumps({"message": each}, indent=2) for each in entries),
    "JSON lines": lambda entries: "\n".join(json.dumps({"message": each}) for each in entries),
    "CSV": as_csv,
}
