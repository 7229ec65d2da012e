"""Verifies a server's certificate alike on every Python."""

import ssl
from pathlib import Path


def client_context(cafile: Path | str | None = None, cadata: str | None = None) -> ssl.SSLContext:
    """With neither, it trusts the system's authorities."""
    context = ssl.create_default_context(cafile=cafile, cadata=cadata)
    # Python 3.13 turns this on, and so refuses what `openssl req -x509` and MySQL make.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
