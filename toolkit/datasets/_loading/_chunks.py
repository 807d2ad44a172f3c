"""An epoch's sequences cut into chunks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.datasets._loading._rules import Rules
from toolkit.datasets._rows import Padded, Rows, pad
from toolkit.datasets._spec import Array, Indices


class Chunks(Rows):
    """The first `counts[i]` chunks of each of `source`'s rows. A chunk has its sequence's tag."""

    def __init__(self, source: Rows, counts: Indices, rules: Rules) -> None:
        self.spec = source.spec
        self._source = source
        self._rules = rules
        self._owners = np.repeat(np.arange(len(counts)), counts)
        self._numbers = np.arange(len(self._owners)) - (np.cumsum(counts) - counts)[self._owners]

    def __len__(self) -> int:
        return len(self._owners)

    def read(self, index: int) -> dict[str, Array]:
        whole = self._source.read(int(self._owners[index]))
        return chunk_of(whole, int(self._numbers[index]), self._rules)

    def tags(self, indices: Indices) -> list[str]:
        return self._source.tags(self._owners[indices])

    def lengths(self, key: str) -> Indices:
        whole = self._source.lengths(key)[self._owners]
        if key not in self._rules.chunk_sizes:
            return whole
        left: Indices = whole - self._numbers * self._rules.chunk_steps[key]
        return np.minimum(left, self._rules.chunk_sizes[key])

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        # A sequence is fetched once, however many of its chunks are in the batch.
        owners, rows = np.unique(self._owners[indices], return_inverse=True)
        chunks = list(zip(rows.tolist(), self._numbers[indices].tolist(), strict=True))
        keys = {}
        for key, (values, lengths) in self._source.gather(owners, pad_values).items():
            if key in self._rules.chunk_sizes:
                parts = [
                    values[row, : lengths[row]][self._rules.chunk(key, n)] for row, n in chunks
                ]
                keys[key] = pad(parts, self.spec[key], pad_values[key])
            else:
                keys[key] = Padded(values[rows], lengths[rows])
        return keys


def chunk_of(seq: Mapping[str, Array], number: int, rules: Rules) -> dict[str, Array]:
    return {
        key: array[rules.chunk(key, number)] if key in rules.chunk_sizes else array
        for key, array in seq.items()
    }
