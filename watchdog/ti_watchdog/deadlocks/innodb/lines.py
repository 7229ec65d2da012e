"""The grammar of one line of a deadlock report. Each pattern sits under a line that it matches."""

import re
from datetime import datetime

from ti_watchdog.deadlocks.report import Field, Lock

# Patterns see only the start of a line, with runs of white space made one space.
MAX_LINE = 1200

_TIME = r"\d{4}-\d\d-\d\d[T ] ?\d?\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_OLD_TIME = r"\d{6} \d?\d:\d\d:\d\d"
_NAME = r'(?:`(?:[^`]|``)*+`|"[^"]*+"|[^\s.`"]++)'

# 2026-06-29T08:31:41.894429Z 0 [Note] [MY-012469] [InnoDB]
# 2026-01-20 14:14:59 2227 [Note] InnoDB:
LOG_PREFIX = re.compile(
    rf"(?P<time>{_TIME}|{_OLD_TIME}) (?:\w+ )?\[(?:Note|Warning|ERROR|Error|System)\] ?"
    r"(?:\[MY-\d+\] ?)?(?:\[\w+\] ?)?(?:InnoDB: ?)?"
)
# 2022-11-25 15:58:22 139815661168384
TIMESTAMP = re.compile(rf"(?P<time>{_TIME}|{_OLD_TIME})(?: (?:0x)?[0-9a-f]+)? ?")
# LATEST DETECTED DEADLOCK
# Transactions deadlock detected, dumping detailed information.
STATUS_TITLE = "LATEST DETECTED DEADLOCK"
LOG_TITLE = re.compile(r"(?:InnoDB: )?[Tt]ransactions deadlock detected")
TOO_DEEP = "TOO DEEP OR LONG SEARCH"
# The other sections of the status text. Two of them list transactions that are not deadlocked.
OTHER_SECTION = re.compile(
    r"(?:BACKGROUND THREAD|SEMAPHORES|LATEST FOREIGN KEY ERROR|TRANSACTIONS|FILE I/O)$"
)
END_OF_STATUS = "END OF INNODB MONITOR OUTPUT"
# *** (1) WAITING FOR THIS LOCK TO BE GRANTED:
# Markdown takes the stars for emphasis, so a text from a web page may have few or none.
_STARS = r"(?:\\?\*){1,3} ?"
HEADING = re.compile(
    rf"(?:{_STARS}|(?=\(\d|[A-Z() ]+:))(?:\((?P<place>\d{{1,4}})\) )?"
    r"(?P<what>TRANSACTION|HOLDS THE LOCK|WAITING FOR THIS LOCK|CONFLICTING WITH)"
)
# *** WE ROLL BACK TRANSACTION (2)
VICTIM = re.compile(rf"(?:{_STARS})?WE ROLL BACK TRANSACTION \((?P<place>\d{{1,4}})\)")
# TRANSACTION 18706, ACTIVE 0 sec starting index read
# MariaDB prints an address, "(0x7f3a5c0e1b80)", for a transaction that has not written.
TRANSACTION = re.compile(
    r"TRANSACTION (?P<id>[0-9A-Fa-f]{1,20}(?: \d{1,20})?|\(0x[0-9a-f]{1,16}\)), "
    r"(?:ACTIVE (?:\(PREPARED\) )?(?P<seconds>\d{1,12}))?"
)
# LOCK WAIT 6 lock struct(s), heap size 1128, 2 row lock(s)
LOCK_COUNTS = re.compile(
    r"(?:[A-Z]+ ){0,2}\d+ lock struct\(s\)(?:, heap size \d+, (?P<rows>\d{1,15}) row lock)?"
)
# Lines that carry nothing we report: rules, brackets, Markdown fences, the client's footer.
IGNORED = re.compile(r"\W*$|```\w+$|mysql tables in use \d|\d+ rows? in set")
# MySQL thread id 24, OS thread handle 1403322, query id 108 localhost 127.0.0.1 root updating
THREAD = re.compile(
    r"(?:MySQL|MariaDB) thread id (?P<thread>\d{1,20})"
    r"(?:, OS thread handle \w+)?(?:, query id (?P<query>\d{1,20}) ?(?P<client>.*))?"
)
_ADDRESS = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}$|[0-9a-f]*:[0-9a-f:.]+$")
_ACCOUNT_PART = re.compile(r"[\w.:@%-]{1,255}$")
# RECORD LOCKS space id 46 page no 7 n bits 264 index ti_state of table `airflow`.`task_instance`
#     trx id 18706 lock_mode X locks rec but not gap waiting
# TABLE LOCK table `db`.`log` trx id 3BF88F886 lock mode AUTO-INC waiting
_LOCK = re.compile(
    r"(?:RECORD LOCKS space id (?P<space>\d{1,12}) page no (?P<page>\d{1,12}) n bits \d+ "
    r"index (?P<index>.{1,200}?) of|TABLE LOCK) "
    rf"table (?:(?P<schema>{_NAME})\.)?(?P<table>{_NAME})(?: /\*[^*]*+\*/)? "
    r"trx id (?P<trx>[0-9A-Fa-f]{1,20}(?: \d{1,20})?) "
    r"lock[_ ]mode (?P<mode>AUTO-INC|IS|IX|S|X)\b(?P<rest>.*)"
)
LOCK_START = ("RECORD LOCKS ", "TABLE LOCK ")
_SCOPES = (("insert intention", "insert_intention"), ("not gap", "record"), ("gap before", "gap"))
# Record lock, heap no 182 PHYSICAL RECORD: n_fields 2; compact format; info bits 0
RECORD = re.compile(
    r"Record lock, heap no (?P<heap>\d{1,6})(?: PHYSICAL RECORD: n_fields (?P<count>\d{1,4}))?"
)
# 0: len 30; hex 3031613261...; asc 01a2a...; (total 32 bytes);
# 8: SQL NULL;
FIELD = re.compile(
    r"(?P<place>\d{1,4}): ?(?:SQL (?:NULL|DEFAULT)|len (?P<length>\d{1,6}); hex (?P<hex>\w*))"
)
_CUT = re.compile(r"\(total \d+ bytes[^)]{0,20}\)|\.\.\.\(truncated\)")


def tidy(line: str) -> str:
    return " ".join(line.lstrip()[:MAX_LINE].split())


def parse_time(text: str) -> datetime | None:
    """A time in any form that InnoDB has printed; None if it is no real time."""
    day, _, clock = text.replace("T", " ").partition(" ")
    clock = clock.strip()
    if clock.index(":") == 1:
        clock = "0" + clock
    if "-" not in day:
        day = f"20{day[:2]}-{day[2:4]}-{day[4:]}"
    try:
        moment = datetime.fromisoformat(f"{day}T{clock}")
    except ValueError:
        return None
    return moment if 1970 < moment.year < 9999 else None


def parse_lock(line: str) -> Lock | None:
    match = _LOCK.match(line)
    if match is None:
        return None
    schema, table = _unquote(match["schema"] or ""), _unquote(match["table"])
    if not schema and "/" in table:
        schema, _, table = table.partition("/")
    on_records = match["index"] is not None
    scope = next((name for words, name in _SCOPES if words in match["rest"]), "next_key")
    return Lock(
        schema=schema or None,
        table=table,
        index=_unquote(match["index"]) if on_records else None,
        mode=match["mode"],
        scope=scope if on_records else "table",
        trx_id=match["trx"],
        waiting="waiting" in match["rest"],
        page=(int(match["space"]), int(match["page"])) if on_records else None,
    )


def parse_field(match: re.Match[str]) -> Field | None:
    """The bytes of a FIELD line, from its hex: people edit the `asc` part."""
    if match["hex"] is None:
        return None
    try:
        data = bytes.fromhex(match["hex"])
    except ValueError:
        return Field(b"", cut=True)
    return Field(data, cut=len(data) < int(match["length"]) or bool(_CUT.search(match.string)))


def parse_client(text: str) -> tuple[str | None, str | None]:
    """Host and user from "[host name] [address] user state..."."""
    words = text.split(" ", 3)[:3]
    if len(words) > 1 and _ADDRESS.match(words[1]):
        del words[1]
    if len(words) < 2 or not all(_ACCOUNT_PART.match(word) for word in words[:2]):
        return None, None
    return words[0], words[1]


def _unquote(name: str) -> str:
    if name[:1] in ("`", '"'):
        name = name[1:-1].replace("``", "`")
    return "".join(each if each.isprintable() else "\ufffd" for each in name)
