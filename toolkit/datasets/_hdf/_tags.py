"""Many tags in little memory."""

import array
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from toolkit.datasets._errors import DataError
from toolkit.datasets._spec import Array, Indices

_TAGS_PER_STEP = 1 << 16


class Tags:
    """Tags as UTF-8, end to end with a NUL after each, so that one long tag widens no other."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._starts = array.array("q", [0])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def extend(self, tags: Sequence[bytes]) -> None:
        """Add some tags, each cut at its first NUL."""
        text = b"\0".join([*tags, b""])
        if text.count(0) != len(tags):
            text = b"".join(tag.partition(b"\0")[0] + b"\0" for tag in tags)
        try:
            text.decode()
        except UnicodeDecodeError as error:
            tag = tags[text.count(0, 0, error.start)]
            raise DataError(f"expected tags in UTF-8, found {tag!r}.") from None
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == 0)
        self._starts.frombytes((ends.astype(np.int64) + len(self._text) + 1).tobytes())
        self._text += text

    def get(self, indices: Indices) -> list[str]:
        starts, text = np.frombuffer(self._starts, np.int64), np.frombuffer(self._text, np.uint8)
        tags: list[str] = []
        for at in range(0, len(indices), _TAGS_PER_STEP):
            some = indices[at : at + _TAGS_PER_STEP]
            ends = starts[1:][some]
            sizes = ends - starts[some]
            places = (ends - sizes.cumsum()).repeat(sizes)
            places += np.arange(len(places))
            tags += text.take(places).tobytes().decode().split("\0")[:-1]
        return tags

    def to_array(self) -> Array:
        """Return all tags in one fixed-width array."""
        starts = np.frombuffer(self._starts, np.int64)
        width = max(int(np.diff(starts).max(initial=0)) - 1, 1)
        table = np.empty((len(self), width), np.uint8)
        for at in range(0, len(self), _TAGS_PER_STEP):
            part = starts[at : at + _TAGS_PER_STEP + 1]
            text = np.frombuffer(self._text[part[0] : part[-1]] + bytes(width), np.uint8)
            rows = sliding_window_view(text, width)[part[:-1] - part[0]]
            table[at : at + len(rows)] = rows * (np.arange(width) < np.diff(part)[:, None])
        return table.view(f"S{width}").ravel()
