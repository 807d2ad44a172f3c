"""Cutting a file's tokens into sequences."""

from pathlib import Path

import numpy as np

from toolkit.datasets._base._options import warn
from toolkit.datasets._base._spec import Indices
from toolkit.datasets._bytes import CacheEntry, shown
from toolkit.datasets._tokens._formats import Spans, TokenFile

# An entry holds ends.i64: the number of tokens up to and including each separator.
_FORMAT = 1
_SCANNED_AT_ONCE = 1 << 20
_LONGEST_UNCUT = 1 << 24


def as_stored(tokens: TokenFile) -> Spans:
    """Return the documents that the file marks, or else all of it as one sequence."""
    if tokens.documents is not None:
        return tokens.documents
    if tokens.count > _LONGEST_UNCUT:
        raise tokens.file.error(
            f"nothing marks documents among its {tokens.count:,} tokens. Pass the token that ends "
            "each as `separator`, or `length` for windows."
        )
    return _between(tokens, np.array([0, tokens.count] if tokens.count else [0]))


def windows(tokens: TokenFile, length: int, stride: int) -> Spans:
    """Return windows that pay no heed to documents. What is too short for one is left out."""
    if tokens.documents is not None and tokens.documents.lengths.sum() != tokens.count:
        raise tokens.file.error("its index leaves gaps between documents, so it has no windows.")
    firsts = np.arange(0, tokens.count - length + 1, stride)
    return Spans(tokens.start + firsts * tokens.dtype.itemsize, np.full(len(firsts), length))


def documents(tokens: TokenFile, separator: int) -> Spans:
    """Return what ends in `separator`, and any rest. The file is searched only once."""
    file = tokens.file
    if tokens.dtype.kind in "iu" and separator > np.iinfo(tokens.dtype).max:
        raise file.error(f"the separator {separator} does not fit its {tokens.dtype.name} tokens.")
    key = [file.identity, tokens.dtype.str, tokens.start, separator]
    entry = CacheEntry("documents", _FORMAT, key, about=shown(file.location))
    folder = entry.get(lambda draft: _search(tokens, separator, draft / "ends.i64"))
    bounds = np.concatenate([[0], np.fromfile(folder / "ends.i64", "<i8")])
    if (np.diff(bounds) <= 0).any() or bounds[-1] > tokens.count:
        raise file.error(f"its index in the cache is damaged. Remove {folder}.")
    if len(bounds) == 1 and tokens.count:
        warn(
            f"Dataset {file.dataset!r}: the separator {separator} is nowhere in {file.name!r}, so "
            f"its {tokens.count:,} tokens are one document. Check separator and dtype."
        )
    return _between(
        tokens, bounds if bounds[-1] == tokens.count else np.append(bounds, tokens.count)
    )


def _between(tokens: TokenFile, bounds: Indices) -> Spans:
    return Spans(tokens.start + bounds[:-1] * tokens.dtype.itemsize, np.diff(bounds))


def _search(tokens: TokenFile, separator: int, target: Path) -> None:
    width = tokens.dtype.itemsize
    with tokens.file.opened() as descriptor, target.open("wb") as ends:
        for first in range(0, tokens.count, _SCANNED_AT_ONCE):
            size = min(_SCANNED_AT_ONCE, tokens.count - first) * width
            block = tokens.file.read(descriptor, tokens.start + first * width, size)
            found = np.flatnonzero(np.frombuffer(block, tokens.dtype) == separator)
            ends.write((found + (first + 1)).astype("<i8").data)
    tokens.file.check()
