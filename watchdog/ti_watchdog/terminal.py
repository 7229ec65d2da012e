"""Keeps text from the database from steering a terminal."""

import unicodedata

# Control and format characters (escape, right-to-left override), line and paragraph separators.
UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def printable(text: object) -> str:
    """Return `text` on one line, with invisible characters spelled out."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in UNSAFE_CATEGORIES
        else character
        for character in str(text)
    )
