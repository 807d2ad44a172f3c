"""One key of a batch whose rows lie in several files."""

import numpy as np

from toolkit.datasets._hdf._handles import Handle
from toolkit.datasets._hdf._storage import Storage, largest
from toolkit.datasets._spec import Array, Indices


class ScatteredBatch:
    """Is read file by file: `rows` lists the batch's rows in that order.

    With only a few rows in each file, NumPy's cost per call would outweigh the copying. So short
    rows are collected as bytes, and padded all at once.
    """

    def __init__(self, model: Storage, rows: Indices, starts: Indices, lengths: Indices) -> None:
        longest = largest(lengths)
        self._rows = rows
        self._starts: list[int] = starts[rows].tolist()
        self._lengths: list[int] = lengths[rows].tolist()
        self._short_rows: list[bytes] = []
        self._is_short = model.is_short(longest) and not model.dtype.hasobject
        self._blank = model.blank
        self._values = np.empty((len(rows), longest, *model.frame_shape), model.dtype)

    def read(self, storage: Storage, handle: Handle, share: slice) -> None:
        """Read `rows[share]`, which follow those of the last call."""
        starts, lengths = self._starts[share], self._lengths[share]
        if self._is_short:
            self._short_rows += storage.read_bytes(handle, starts, lengths)
            return
        for row, start, length in zip(self._rows[share].tolist(), starts, lengths, strict=True):
            if length and storage.frame_bytes:
                storage.read_into(handle, start, self._values[row, :length])
            self._values[row, length:] = self._blank

    def finish(self) -> Array:
        """Return the rows in the batch's order, padded with zeros or empty text."""
        if self._is_short:
            as_bytes = np.frombuffer(self._values.data, f"S{self._values.strides[0]}")
            as_bytes[self._rows] = self._short_rows
        return self._values
