"""docs/sql.md lists every statement that the watchdog sends. `make sql-doc` writes it."""

import ast
import re

import pytest

from scripts import sql_doc
from scripts.sql_statements import named_statements, source_files

SQL = re.compile(r"\s*(SELECT|SHOW|INSERT INTO|UPDATE|DELETE FROM)\s")


@pytest.mark.system
def test_the_page_is_what_real_servers_are_sent():
    assert sql_doc.FILE.read_text("utf-8") == sql_doc.render_page()


def test_every_named_statement_is_on_the_page():
    page = sql_doc.FILE.read_text("utf-8")
    statements = list(named_statements())

    assert [each.name for each in statements if f"**{each.purpose}**" not in page] == []
    assert len(statements) == page.count("**\n\n```sql\n-- ")


def test_no_statement_hides_in_a_function():
    """The page could lack one that is seldom sent, and the store's own belong in store/."""
    hidden = {
        f"{path.name}:{node.lineno}"
        for path in source_files()
        for function in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and SQL.match(node.value)
        and not node.value.startswith(("SELECT ON ", "SELECT ("))  # What a GRANT gives.
    }

    assert hidden == set()


def test_no_statement_on_the_page_writes_or_locks():
    blocks = re.findall(r"```sql\n(.*?)```", sql_doc.FILE.read_text("utf-8"), re.DOTALL)
    unquoted = re.sub(r"'[^']*'", "", "\n".join(blocks))

    assert "task_instance" in unquoted
    assert not re.search(r"\b(INSERT|UPDATE|DELETE|CREATE|ALTER|DROP|LOCK|SHARE|INTO)\b", unquoted)
