"""Which sequence each frame of a batch belongs to."""

from typing import NamedTuple

import numpy as np

from toolkit.datasets._spec import Indices


class Spans(NamedTuple):
    """One key's sequences, row by row: the row and size of each, in an array of `shape`."""

    shape: tuple[int, int]
    rows: Indices
    sizes: Indices
    left: bool

    def is_like(self, other: "Spans") -> bool:
        return self.shape == other.shape and np.array_equal(self.sizes, other.sizes)

    def starts(self) -> Indices:
        """Return where each sequence starts in the flattened array."""
        width = self.shape[1]
        if self.left:
            return (self.rows + 1) * width - self.sizes
        before: Indices = np.cumsum(self.sizes) - self.sizes
        return self.rows * width + before - before[self._first_in_row()]

    def edges(self) -> Indices:
        """Return the edges that cut the flattened array into sequences and stretches of padding."""
        starts = self.starts()
        row_edges = np.arange(self.shape[0] + 1) * self.shape[1]
        return np.unique(np.concatenate([starts, starts + self.sizes, row_edges]))

    def segments(self) -> Indices:
        return self._spread(np.arange(1, len(self.rows) + 1) - self._first_in_row(), 0)

    def positions(self) -> Indices:
        size = self.shape[0] * self.shape[1]
        # Padding gets a start beyond the end, so that its positions are clipped to 0.
        positions = self._spread(self.starts(), size)
        np.subtract(np.arange(size).reshape(self.shape), positions, out=positions)
        return np.maximum(positions, 0, out=positions)

    def _first_in_row(self) -> Indices:
        return np.searchsorted(self.rows, self.rows)

    def _spread(self, values: Indices, padding: int) -> Indices:
        """Give each frame its sequence's value."""
        starts = self.starts()
        edges = np.empty(2 * len(starts) + 2, np.int64)
        edges[0], edges[-1] = 0, self.shape[0] * self.shape[1]
        edges[1:-1:2], edges[2:-1:2] = starts, starts + self.sizes
        stretches = np.full(len(edges) - 1, padding, np.int64)
        stretches[1::2] = values
        return np.repeat(stretches, edges[1:] - edges[:-1]).reshape(self.shape)
