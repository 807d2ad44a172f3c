"""One key of a batch whose rows lie in several files."""

import numpy as np

from toolkit.datasets._hdf._handles import Handle
from toolkit.datasets._hdf._storage import Storage, largest
from toolkit.datasets._spec import Array, Indices


class ScatteredBatch:
    """Is read file by file: `rows` lists the batch's rows in that order.

    With only a few rows in a file, NumPy's cost per call would outweigh the copying. So short
    rows are collected as bytes, and padded all at once.
    """

    def __init__(self, model: Storage, rows: Indices, starts: Indices, lengths: Indices) -> None:
        self._rows, self._starts, self._lengths = rows, starts[rows], lengths[rows]
        self._longest = largest(lengths)
        self._is_short = model.is_short(self._longest)
        self._values = np.empty((len(rows), self._longest, *model.frame_shape), model.dtype)
        self._collected: list[bytes] = []
        self._collected_rows: list[Indices] = []

    def read(self, storage: Storage, handle: Handle, share: slice) -> None:
        """Read `rows[share]` from their file."""
        rows, starts, lengths = self._rows[share], self._starts[share], self._lengths[share]
        if not self._is_short:
            for row, start, length in zip(rows, starts.tolist(), lengths.tolist(), strict=True):
                storage.read_row(handle, start, length, self._values[row])
        elif found := storage.read_bytes(handle, starts, lengths):
            self._collected += found
            self._collected_rows.append(rows)
        else:
            self._values[rows] = storage.gather(handle, starts, lengths, self._longest)

    def finish(self) -> Array:
        """Return the rows in the batch's order, padded with zeros or empty text."""
        if self._collected:
            as_bytes = np.frombuffer(self._values.data, f"S{self._values.strides[0]}")
            as_bytes[np.concatenate(self._collected_rows)] = self._collected
        return self._values
