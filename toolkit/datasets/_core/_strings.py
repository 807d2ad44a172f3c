"""Many strings in little memory."""

import array
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from toolkit.datasets._base._spec import Array, Indices

_STEP = 1 << 16


class Strings:
    """Strings as UTF-8, end to end, so that one long one widens no other."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._bounds = array.array("q", [0])
        self.extend([string.encode(errors="replace") for string in strings])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._bounds[index] : self._bounds[index + 1]].decode()

    def extend(self, encoded: Sequence[bytes]) -> None:
        ends = np.fromiter(map(len, encoded), np.int64, len(encoded)).cumsum() + len(self._text)
        self._bounds.frombytes(ends.tobytes())
        self._text += b"".join(encoded)

    def append_all(self, other: "Strings") -> None:
        ends = np.frombuffer(other._bounds, np.int64)[1:] + len(self._text)
        self._bounds.frombytes(ends.tobytes())
        self._text += other._text

    def take(self, indices: Indices) -> list[str]:
        text, bounds = self._text, self._bounds
        return [text[bounds[index] : bounds[index + 1]].decode() for index in indices.tolist()]

    @property
    def sizes(self) -> Indices:
        """Each string's size in bytes."""
        bounds: Indices = np.frombuffer(self._bounds, np.int64)
        return bounds[1:] - bounds[:-1]

    def to_array(self) -> Array:
        """Return all strings in one fixed-width array."""
        bounds = np.frombuffer(self._bounds, np.int64)
        width = int(self.sizes.max(initial=1))
        table = np.empty((len(self), width), np.uint8)
        for at in range(0, len(self), _STEP):
            part = bounds[at : at + _STEP + 1]
            text = np.frombuffer(self._text[part[0] : part[-1]] + bytes(width), np.uint8)
            rows = sliding_window_view(text, width)[part[:-1] - part[0]]
            table[at : at + len(rows)] = rows * (np.arange(width) < np.diff(part)[:, None])
        return table.view(f"S{width}").ravel()
