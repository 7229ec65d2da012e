"""The text of a saved file."""

import codecs
import gzip
import zlib
from collections.abc import Callable
from io import BytesIO

from ti_watchdog.errors import WatchdogError

MAX_INPUT_BYTES = 32 * 1024 * 1024

Warn = Callable[[str], object]

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_GZIP = b"\x1f\x8b"
_NO_TEXT = {
    b"PK\x03\x04": "compressed with zip; unpack it first",
    b"BZh9": "compressed with bzip2; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    _GZIP: "compressed twice; unpack it first",
    b"%PDF-": "a PDF; copy the text out of it",
    b"\x89PNG": "a picture; the report is needed as text",
    b"\xff\xd8\xff": "a picture; the report is needed as text",
}


def decode(data: bytes, warn: Warn) -> str:
    """Whichever Unicode encoding it was saved in, and with or without gzip."""
    _check_size(data, "the input", "tail -c 30M FILE")
    if data.startswith(_GZIP):
        data = _unpack(data, warn)
        _check_size(data, "unpacked, the input", "zcat FILE | tail -c 30M")
    for start, what in _NO_TEXT.items():
        if data.startswith(start):
            raise WatchdogError(f"the input is {what}")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    head = data[:400]
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[offset::2].count(0) > len(head) * 0.4:
            return data.decode(encoding, "replace")
    return data.decode("utf-8", "replace")


def _check_size(data: bytes, what: str, part: str) -> None:
    if len(data) > MAX_INPUT_BYTES:
        raise WatchdogError(
            f"{what} is larger than {MAX_INPUT_BYTES >> 20} MiB; "
            f"pass a part of it, for example with `{part} | ti-watchdog deadlocks -`"
        )


def _unpack(data: bytes, warn: Warn) -> bytes:
    unpacked = bytearray()
    try:
        with gzip.GzipFile(fileobj=BytesIO(data)) as file:
            while len(unpacked) <= MAX_INPUT_BYTES and (piece := file.read1()):
                unpacked += piece
    except (EOFError, OSError, zlib.error) as error:
        cause = f"the gzip file is {'cut off' if isinstance(error, EOFError) else 'damaged'}"
        if not unpacked:
            raise WatchdogError(cause) from None
        warn(f"{cause}; only its first {len(unpacked):,} bytes were read.")
    return bytes(unpacked)
