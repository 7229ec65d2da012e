"""Keeps the identifiers and states in a statement, and masks every other value.

A statement may be cut off anywhere, or damaged by pasting. SQL libraries reject such text or guess
at it. Here a wrong guess would print a secret, so everything from the first doubtful character on
becomes one `doubtful` token.
"""

import re
from typing import NamedTuple

from ti_watchdog.deadlocks.evidence import Engine

_NUMBER = r"(?:0[xXbB][0-9a-fA-F]*+|(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?)(?![\w$])"
# Where a driver puts a value later: %s, %(dag_id_1)s
_DRIVERS_PLACEHOLDER = r"%(?:\(\w{1,128}\))?s(?!\w)"
_INNODB = rf"""
      (?P<space>\s+)
    | (?P<comment>/\*.*?\*/ | (?:--[ \t]|\#)[^\n]*)
    | (?P<string>(?:[xXbBnN]|_[a-z0-9]{{1,12}}\ ?)?
        (?:'(?:[^'\\]++|\\.|'')*+' | "(?:[^"\\]++|\\.|"")*+")(?![\w$]))
    | (?P<number>{_NUMBER})
    | (?P<placeholder>{_DRIVERS_PLACEHOLDER})
    | (?P<word>(?!\d)[\w$]++(?!['"]) | `[\w$ -]{{1,64}}`)
    | (?P<symbol><=>|<>|!=|<=|>=|:=|/(?!\*)|[-+*%=<>(),.;!~^&|@?])
"""
# Two things are left in doubt: a comment within a comment, and \' in a plain literal, whose
# meaning depends on standard_conforming_strings. That literal has an atomic group, because
# Python 3.11.2 gets a lookahead in a possessive repeat wrong.
_POSTGRESQL = rf"""
      (?P<space>\s+)
    | (?P<comment>/\*(?:(?!/\*).)*?\*/ | --[^\r\n]*)
    | (?P<string>(?:[eE]'(?:[^'\\]++|\\.|'')*+'
        | (?:[xXbBnN]|[uU]&)?'(?>(?:[^'\\]++|\\(?!')|'')*)'
        | (?P<tag>\$(?!\d)[\w\x80-\U0010ffff]*+\$).*?(?P=tag))(?![\w$]))
    | (?P<number>{_NUMBER})
    | (?P<placeholder>{_DRIVERS_PLACEHOLDER} | \$\d++(?![\w$]))
    | (?P<word>(?![\d$])[\w$]++(?!['"]) | "[\w$ -]{{1,63}}"(?!"))
    | (?P<symbol><>|!=|<=|>=|::|/(?!\*)|[-+*%=<>(),.;:!~^&|@?\#\[\]])
"""
_GRAMMARS = {
    "innodb": re.compile(_INNODB, re.VERBOSE | re.DOTALL),
    "postgresql": re.compile(_POSTGRESQL, re.VERBOSE | re.DOTALL),
}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


STATES = _words("""
    awaiting_input deferred failed queued removed restarting running scheduled shutdown skipped
    success up_for_reschedule up_for_retry upstream_failed
""")
# What Airflow accepts in a DAG id, a task id or (by default) a run id.
NAME = re.compile(r"[\w.:+~@-]{1,250}")
CUT_MARK = "…"

_UUID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_NAME_COLUMNS = frozenset({"dag_id", "task_id", "run_id"})
_ID_COLUMNS = _words("""
    id ti_id trigger_id triggerer_id map_index region_index dag_run_id dag_version_id job_id
    queued_by_job_id
""")
# An id in another application's table may be a session key.
AIRFLOW_TABLES = _words("""
    asset_trigger asset_watcher callback dag dag_run dag_version deadline hitl_detail job log
    rendered_task_instance_fields serialized_dag task_fail task_instance task_instance_history
    task_instance_note task_map task_reschedule trigger xcom xcom_v1 xcom_v2
""")
_COMPARISONS = frozenset({"=", "!=", "<>", "<=>", "<", ">", "<=", ">="})

_INNODB_WORDS = _words("""
    active and asc before bits but by conflicting deadlock delete detected fields for from gap
    granted heap hex holds id in index innodb insert intention into is latest len lock locked
    locks mariadb mode mysql no not null of or page physical primary query rec record roll back
    row sec select set share skip space struct table tables the this thread to be transaction
    trx update values waiting we where with lock_mode n_fields state
""")
_SAFE_WORDS = _INNODB_WORDS | STATES | AIRFLOW_TABLES | _NAME_COLUMNS | _ID_COLUMNS
_WORD = re.compile(r"[^\s*()`.,:;=]+")
_MASKS = re.compile(r"\?(?: \?)+")


class Token(NamedTuple):
    kind: str
    text: str
    spaced: bool = False

    @property
    def name(self) -> str:
        """A word or symbol as it is compared: lower case, unquoted. Empty for anything else."""
        return self.text.strip('`"').lower() if self.kind in ("word", "symbol") else ""

    @property
    def is_literal(self) -> bool:
        return self.kind in ("string", "number")


def tokenize(statement: str, engine: Engine) -> list[Token]:
    tokens: list[Token] = []
    position, spaced = 0, False
    while position < len(statement):
        match = _GRAMMARS[engine].match(statement, position)
        if match is None or match.lastgroup is None:
            return _end_in_doubt(tokens, spaced)
        position = match.end()
        if match.lastgroup == "space":
            spaced = True
        else:
            tokens.append(Token(match.lastgroup, match[0], spaced))
            spaced = False
    return tokens


def _end_in_doubt(tokens: list[Token], spaced: bool) -> list[Token]:
    # Under NO_BACKSLASH_ESCAPES, \' ends a literal: what followed it was read inside out.
    for place, token in enumerate(tokens):
        if token.kind == "string" and "\\" + token.text[-1] in token.text[:-1]:
            return [*tokens[:place], Token("doubtful", "", token.spaced)]
    # Words that follow a literal with no operator between them may be the rest of that literal.
    end = len(tokens)
    while end and tokens[end - 1].kind == "word":
        end -= 1
    if 0 < end < len(tokens) and tokens[end - 1].kind == "string":
        return [*tokens[:end], Token("doubtful", "", True)]
    return [*tokens, Token("doubtful", "", spaced)]


def mask_statement(tokens: list[Token]) -> str:
    """The statement on one line. It ends in … where the rest was cut off or could not be read."""
    on_airflow = any(token.name in AIRFLOW_TABLES for token in tokens)
    columns = columns_of_literals(tokens) if on_airflow else {}
    parts = []
    for place, token in enumerate(tokens):
        text = token.text
        if token.kind == "doubtful":
            text = CUT_MARK
        elif token.kind == "comment":
            text = "/* ? */"
        elif token.is_literal and not may_show(token, columns.get(place)):
            text = "?"
        parts.append(" " + text if token.spaced else text)
    return "".join(parts).strip()


def mask_unknown_text(line: str) -> str:
    """Text of unknown structure may be the inside of a literal: only known words are kept."""
    masked = _WORD.sub(lambda word: word[0] if word[0].lower() in _SAFE_WORDS else "?", line)
    return _MASKS.sub("?", masked)[:300]


def may_show(literal: Token, column: str | None) -> bool:
    if literal.kind == "number":
        return column in _ID_COLUMNS and literal.text.isdecimal()
    value = literal.text[1:-1]
    if column in _NAME_COLUMNS:
        return NAME.fullmatch(value) is not None
    if column in _ID_COLUMNS:
        return _UUID.fullmatch(value) is not None
    return (column == "state" and value in STATES) or (column, value) == ("next_method", "__fail__")


def columns_of_literals(tokens: list[Token]) -> dict[int, str]:
    """The column that a literal is compared with or written to, by the literal's place."""
    columns: dict[int, str] = {}
    # The names in the last bracket, for "(a, b) IN ((1, 2))" and "(a, b) VALUES (1, 2)".
    bracket: list[str] = []
    place = 0
    while place < len(tokens):
        name = tokens[place].name
        before = place - 1 - (place > 1 and tokens[place - 1].name == "not")
        previous = tokens[before].name if place else ""
        place += 1
        if name == "(":
            bracket = []
        elif name in _COMPARISONS:
            signed = place < len(tokens) and tokens[place].name == "-"
            columns[place + signed] = previous
        elif name in ("in", "values") and previous == ")":
            place = _read_rows(tokens, place, bracket, columns, depth_of_row=1 + (name == "in"))
            bracket = []
        elif name == "in":
            place = _read_rows(tokens, place, [previous], columns, depth_of_row=0)
        elif tokens[place - 1].kind == "word" and name != "not":
            if previous == "." and bracket:
                bracket.pop()
            bracket.append(name)
    return columns


def _read_rows(
    tokens: list[Token], start: int, names: list[str], columns: dict[int, str], depth_of_row: int
) -> int:
    """Walk bracketed literals from `start`, and return the place at which they end."""
    depth = position = 0
    for place in range(start, len(tokens)):
        token = tokens[place]
        if token.name == "(":
            depth += 1
            position = 0 if depth == depth_of_row else position
        elif token.name == ")":
            depth -= 1
            if depth < 0 or (depth == 0 and depth_of_row != 1):
                return place + 1
        elif token.name == ",":
            position += depth == depth_of_row
        elif token.name == "select" or depth == 0:
            return place
        elif token.is_literal and depth == max(depth_of_row, 1) and position < len(names):
            columns[place] = names[position]
    return len(tokens)
