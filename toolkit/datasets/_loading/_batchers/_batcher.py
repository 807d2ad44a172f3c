"""What every way of batching has to do. Planned epochs and streams use the same batcher."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from toolkit.datasets._base._spec import Indices, Spec
from toolkit.datasets._core._rows import Rows
from toolkit.datasets._loading._batchers._filling import Filling
from toolkit.datasets._loading._batchers._options import Batching, PadOptions, for_time_keys
from toolkit.datasets._loading._batchers._selection import Lengths, Selection
from toolkit.datasets._loading._batches._batch import Collated

UNLIMITED = 2**62

# What the user should hear of, by its kind. Each kind is said once.
Warnings = dict[str, str]


class Cut(NamedTuple):
    """Batch `i` is `order[edges[i]:edges[i + 1]]`. Sequences after the last edge are left over.

    An `order` of None is the one that the sequences came in.
    """

    order: Indices | None
    edges: Indices


class Batcher(ABC):
    """Decides from lengths alone which sequences share a batch, and then lays them out."""

    def __init__(
        self, batching: Batching, padding: PadOptions, spec: Mapping[str, Spec], dataset: str
    ) -> None:
        self.batch_size = batching.batch_size or UNLIMITED
        self.drop_last = batching.drop_last
        self.budgets = for_time_keys("max_frames", batching.max_frames, spec)
        self.selection = Selection(batching, spec, dataset)
        self.filling = Filling(padding, spec)

    def admit(self, rows: Rows) -> tuple[Rows, int]:
        """Filter, truncate and chunk. Return what is left, and how many sequences gave nothing."""
        return self.selection.apply(rows)

    @abstractmethod
    def cut(self, lengths: Lengths, count: int, *, is_end: bool) -> Cut:
        """Cut one or more sequences into batches.

        If more may follow, leave over those whose batch could still change. A stream must get the
        batches of a planned epoch by calling this whenever its `gauge` says so.
        """

    @abstractmethod
    def gauge(self) -> Callable[[Lengths], bool]:
        """Return a function that is told of one sequence after another, and says when to `cut`."""

    @abstractmethod
    def collate(self, rows: Rows, indices: Indices, least_rows: int = 0) -> Collated:
        """Read any sequences and lay them out, in this order. `refit` gives `least_rows`."""

    @abstractmethod
    def frames_with_padding(self, key: str, lengths: Lengths, edges: Indices) -> int:
        """Count the frames of `key`, padding included, in the batches with these edges."""

    def refit(self, chosen: Rows, planned: Rows) -> tuple[Indices, int]:
        """Return the order and least rows of sequences that take a planned batch's place."""
        return np.arange(len(chosen)), 0

    def misjudged(self, estimated: Mapping[str, Indices], collated: Collated) -> Warnings:
        """Say so if a batch that was planned by estimated lengths is far from its budget."""
        return {}
