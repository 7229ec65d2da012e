"""Splits a statement into tokens. It may be cut off anywhere, or damaged by pasting.

SQL libraries reject such text or guess at it. Here a wrong guess would print a secret, so
everything from the first doubtful character on becomes one `doubtful` token.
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
# meaning depends on standard_conforming_strings.
_POSTGRESQL = rf"""
      (?P<space>\s+)
    | (?P<comment>/\*(?:(?!/\*).)*?\*/ | --[^\r\n]*)
    | (?P<string>(?:[eE]'(?:[^'\\]++|\\.|'')*+'
        | (?:[xXbBnN]|[uU]&)?'(?:[^'\\]++|\\(?!')|'')*+'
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
