"""One key of a batch whose rows lie in several files."""

import numpy as np

from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._hdf import _recycling
from toolkit.datasets._hdf._handles import Handle
from toolkit.datasets._hdf._storage import Storage, largest


class ScatteredBatch:
    """Is read file by file: `rows` lists the batch's rows in that order.

    With only a few rows in a file, NumPy's cost per call would outweigh the copying. So short
    rows are collected as bytes, and padded all at once.
    """

    def __init__(self, model: Storage, rows: Indices, starts: Indices, lengths: Indices) -> None:
        self._rows, self._starts, self._lengths = rows, starts[rows], lengths[rows]
        self._spans = list(zip(self._starts.tolist(), self._lengths.tolist(), strict=True))
        self._longest = largest(lengths)
        self._is_short = model.is_short(self._longest)
        self._values = _recycling.empty((len(rows), self._longest, *model.frame_shape), model.dtype)
        self._collected: list[bytes] = []
        self._is_collected = np.ones(len(rows), bool)

    def read(self, storage: Storage, handle: Handle, share: slice) -> None:
        """Read `rows[share]` from their file. Shares come in order."""
        spans = self._spans[share]
        if self._is_short and (found := storage.read_bytes(handle, spans)):
            self._collected += found
            return
        self._is_collected[share] = False
        if self._is_short:
            starts, lengths = self._starts[share], self._lengths[share]
            self._values[self._rows[share]] = storage.gather(handle, starts, lengths, self._longest)
            return
        storage.read_rows(handle, spans, (self._values[row] for row in self._rows[share].tolist()))

    def finish(self) -> Array:
        """Return the rows in the batch's order, padded with zeros or empty text."""
        if self._collected:
            as_bytes = np.frombuffer(self._values.data, f"S{self._values.strides[0]}")
            as_bytes[self._rows[self._is_collected]] = self._collected
        return self._values
