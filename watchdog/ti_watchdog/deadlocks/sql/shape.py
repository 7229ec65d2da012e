"""A statement's shape: what stays the same between runs, and between releases."""

from dataclasses import dataclass, field
from itertools import takewhile

from ti_watchdog.deadlocks.sql.masking import Token

_BEFORE_TABLE = {"update": "update", "delete": "from", "select": "from", "insert": "into"}
_AFTER_CONDITION = ("group", "order", "limit", "for", "returning")
BOUND_LATER = "?"
# `airflow db clean` moves rows through tables such as _airflow_deleted__log__20260105100000.
ARCHIVE = "_airflow_deleted__"


@dataclass(frozen=True)
class Shape:
    verb: str = ""
    """`copy` for an INSERT that takes its rows from a query."""
    table: str = ""
    schema: str = ""
    writes: dict[str, str] = field(default_factory=dict, repr=False)
    """Columns written, each with its value: "null", a short string, or BOUND_LATER."""
    head: frozenset[str] = frozenset()
    """The words before its own WHERE, ARCHIVE for such a table, and hints without their spaces."""
    tail: frozenset[str] = frozenset()
    """The words from there on."""
    first_test: str = ""
    """The first column that WHERE tests."""
    first_operator: str = ""
    tested: frozenset[str] = frozenset()
    """The columns that WHERE names as `table.column`, as SQLAlchemy does and people seldom do."""
    reads_subquery: bool = False
    is_cut: bool = False


def shape_of(tokens: list[Token], may_be_cut: bool) -> Shape:
    # psycopg2 joins the statements of a batch with semicolons.
    first = [each for each in takewhile(lambda t: t.name != ";", tokens) if each.kind != "comment"]
    is_cut = may_be_cut and not any(token.name == ";" for token in tokens)
    names = [token.name for token in first]
    outer = _outer_places(names)
    verb = names[0] if names else ""
    if verb == "with":
        verb = next((names[place] for place in outer if names[place] in _BEFORE_TABLE), verb)
    where = next((place for place in outer if names[place] == "where"), len(names))
    head = frozenset(names[:where]) | {ARCHIVE for name in names if name.startswith(ARCHIVE)}
    head |= {"".join(each.text.split()) for each in tokens if each.text.startswith("/*+")}
    if verb not in _BEFORE_TABLE:
        return Shape(verb, head=head, is_cut=is_cut)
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
    test = next((place for place in range(where + 1, len(names)) if names[place] != "("), None)
    first_test, first_operator = ("", "") if test is None else _qualified_name(names, test)
    end = next((p for p in outer if p > where and names[p] in _AFTER_CONDITION), len(names) - 1)
    return Shape(
        verb="copy" if verb == "insert" and "select" in head and "values" not in head else verb,
        table=table,
        schema=schema,
        writes=_writes(first, [p for p in outer if p < where]) if verb == "update" else {},
        head=head,
        tail=frozenset(names[where:]),
        first_test=first_test,
        first_operator=first_operator,
        tested=frozenset(
            names[p] for p in range(where + 2, end) if names[p - 2 : p] == [table, "."]
        ),
        reads_subquery=reads_subquery,
        is_cut=is_cut or start is None,
    )


def _writes(tokens: list[Token], places: list[int]) -> dict[str, str]:
    writes = {}
    for place in places:
        if tokens[place].name == "=" and place + 1 < len(tokens):
            value = tokens[place + 1]
            text = BOUND_LATER if value.kind == "placeholder" else value.text[1:-1][:32]
            writes[tokens[place - 1].name] = value.name or text
    return writes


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
