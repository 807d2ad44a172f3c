"""Compressed files, known by how they start: a server may have unpacked a NAME.gz on the way."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

from toolkit._extras import require

# What reading a truncated or damaged one raises.
UNPACKING_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def unpacker_of(start: bytes) -> Callable[[str], Any] | None:
    """Return what opens a file that starts so, to read it unpacked; None for a plain file."""
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)


def _open_zstd(path: str) -> Any:
    return require("pyarrow", purpose="Reading zstd").input_stream(path, compression="zstd")


_OPENERS: dict[bytes, Callable[[str], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}
