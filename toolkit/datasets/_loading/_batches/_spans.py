"""Which sequence each frame of a batch belongs to."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from toolkit.datasets._base._spec import Indices


class Spans(NamedTuple):
    """One key's sequences in an array of `shape`. Row `i` has `sizes[edges[i]:edges[i + 1]]`."""

    shape: tuple[int, int]
    edges: Sequence[int]
    sizes: list[int]
    left: bool

    def stretches(self) -> tuple[list[int], list[int]]:
        """Cut the flattened array up. Return each stretch's size and its segment, 0 for padding."""
        rows, width = self.shape
        sizes: list[int] = []
        segments: list[int] = []
        edges = [*self.edges, *[self.edges[-1]] * (rows + 1 - len(self.edges))]
        for start, stop in itertools.pairwise(edges):
            own, numbers = self.sizes[start:stop], range(1, stop - start + 1)
            padding = width - sum(own)
            sizes += [padding, *own] if self.left else [*own, padding]
            segments += [0, *numbers] if self.left else [*numbers, 0]
        return sizes, segments

    def segments(self) -> Indices:
        sizes, segments = self.stretches()
        return np.array(segments, np.int64).repeat(sizes).reshape(self.shape)

    def positions(self, *, count_padding: bool = False) -> Indices:
        """Number the frames of each sequence. Padding is 0, or numbered like a sequence."""
        counting = np.arange(self.shape[1], dtype=np.int64)
        padding = counting if count_padding else np.zeros(self.shape[1], np.int64)
        parts = [
            counting[:size] if segment else padding[:size]
            for size, segment in zip(*self.stretches(), strict=True)
        ]
        return np.concatenate(parts).reshape(self.shape)
