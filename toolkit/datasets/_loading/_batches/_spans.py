"""Which sequence each frame of a batch belongs to."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from toolkit.datasets._spec import Indices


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
        sizes, segments = self.stretches()
        # A running sum of ones, which drops back to 0 where a stretch starts.
        steps = np.ones(self.shape[0] * self.shape[1], np.int64)
        filled = np.array(list(filter(None, sizes))[:-1], np.int64)
        steps[:1], steps[filled.cumsum()] = 0, 1 - filled
        steps.cumsum(out=steps)
        for stop, size, segment in zip(itertools.accumulate(sizes), sizes, segments, strict=True):
            if not segment and size > 1 and not count_padding:
                steps[stop - size : stop] = 0
        return steps.reshape(self.shape)
