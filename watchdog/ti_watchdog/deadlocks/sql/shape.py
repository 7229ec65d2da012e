"""The shape of a statement: what stays the same between runs, and between Airflow releases."""

from dataclasses import dataclass, field

from ti_watchdog.deadlocks.sql.tokens import Token

_BEFORE_TABLE = {"update": "update", "delete": "from", "select": "from", "insert": "into"}
BOUND_LATER = "?"


@dataclass(frozen=True)
class Shape:
    verb: str = ""
    table: str = ""
    schema: str = ""
    # Columns written, each with its value: "null", a short string, or BOUND_LATER.
    writes: dict[str, str] = field(default_factory=dict, repr=False)
    # The words before the statement's own WHERE, and those from there on.
    head: frozenset[str] = frozenset()
    tail: frozenset[str] = frozenset()
    # The first column that WHERE tests, and the word or symbol after it.
    first_test: str = ""
    first_operator: str = ""
    reads_subquery: bool = False


def shape_of(tokens: list[Token]) -> Shape:
    tokens = [token for token in tokens if token.kind != "comment"]
    names = [token.name for token in tokens]
    if not names or names[0] not in _BEFORE_TABLE:
        return Shape()
    verb = names[0]
    outer = _outer_places(names)
    where = next((place for place in outer if names[place] == "where"), len(names))
    start = next((place for place in outer if names[place] == _BEFORE_TABLE[verb]), None)
    schema = ""
    reads_subquery = start is not None and names[start + 1 : start + 2] == ["("]
    if start is not None and not reads_subquery:
        table, after = _qualified_name(names, start + 1)
        if verb == "select" and after == "(":
            return Shape(verb)  # It reads from a function.
        schema = names[start + 1] if names[start + 2 : start + 3] == ["."] else ""
    else:
        # A long SELECT is cut off before FROM, but its columns name the table.
        table = names[names.index(".") - 1] if "." in names else ""
    writes = {}
    if verb == "update":
        for place in outer:
            if place < min(where, len(names) - 1) and names[place] == "=":
                value = tokens[place + 1]
                text = BOUND_LATER if value.kind == "placeholder" else value.text[1:-1][:32]
                writes[names[place - 1]] = value.name or text
    test = next((place for place in range(where + 1, len(names)) if names[place] != "("), None)
    first_test, first_operator = ("", "") if test is None else _qualified_name(names, test)
    return Shape(
        verb=verb,
        table=table,
        schema=schema,
        writes=writes,
        head=frozenset(names[:where]),
        tail=frozenset(names[where:]),
        first_test=first_test,
        first_operator=first_operator,
        reads_subquery=reads_subquery,
    )


def _outer_places(names: list[str]) -> list[int]:
    places, depth = [], 0
    for place, name in enumerate(names):
        depth += (name == "(") - (name == ")")
        if depth == 0:
            places.append(place)
    return places


def _qualified_name(names: list[str], place: int) -> tuple[str, str]:
    """The last part of `schema.table.column`, and what follows it."""
    while place + 2 < len(names) and names[place + 1] == ".":
        place += 2
    name, after, *_ = *names[place : place + 2], "", ""
    return name, after
