"""Rows made of other rows."""

from collections.abc import Mapping
from typing import Any

from toolkit.datasets._rows import Padded, Rows
from toolkit.datasets._spec import Array, Indices


class Selected(Rows):
    """Some of `source`'s rows, in any order; they may repeat."""

    def __init__(self, source: Rows, indices: Indices) -> None:
        self.spec = source.spec
        self.source = source
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int) -> dict[str, Array]:
        return self.source.read(int(self.indices[index]))

    def tags(self, indices: Indices) -> list[str]:
        return self.source.tags(self.indices[indices])

    def lengths(self, key: str) -> Indices:
        return self.source.lengths(key)[self.indices]

    def sort_lengths(self) -> Indices:
        return self.source.sort_lengths()[self.indices]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        return self.source.gather(self.indices[indices], pad_values)
