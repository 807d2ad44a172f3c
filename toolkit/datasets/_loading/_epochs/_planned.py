"""An epoch whose batches are known before any data is read."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._base._spec import Indices
from toolkit.datasets._core._rows import Padded, Rows, measure
from toolkit.datasets._core._views import Selected, View
from toolkit.datasets._loading._batchers._batcher import Warnings
from toolkit.datasets._loading._batches._batch import Collated
from toolkit.datasets._loading._epochs._dealing import last_change
from toolkit.datasets._loading._epochs._epoch import Epoch, Recipe, Slot, Slots
from toolkit.datasets._loading._handle import BatchAddress


class _Measured(View):
    """Rows with their true lengths. Chunks cut by a `map_seq`'s input lengths would lose frames."""

    def __init__(self, source: Rows) -> None:
        super().__init__(source)
        self.exact_lengths = True
        self._lengths = measure(source)

    def lengths(self, key: str) -> Indices:
        return self._lengths[key]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        return self.source.gather(indices, pad_values)

    def concatenated(self, indices: Indices, keys: Collection[str]) -> dict[str, Padded]:
        return self.source.concatenated(indices, keys)


class PlannedEpoch(Epoch):
    def __init__(self, recipe: Recipe, number: int, source: Rows) -> None:
        super().__init__(recipe, number, source.spec)
        if recipe.batching.needs_true_lengths and not source.exact_lengths:
            source = _Measured(source)
        self.rows, dropped = self.batcher.admit(source)
        self._dropped = self._filter_warnings(dropped, len(source))
        self._edges = np.zeros(1, np.int64)
        if len(self.rows):
            order, self._edges = self.batcher.cut(self.rows.lengths, len(self.rows), is_end=True)
            self.rows = self.rows if order is None else Selected(self.rows, order)
        estimated = () if self.rows.exact_lengths else self.batcher.budgets
        self._estimates = {key: self.rows.lengths(key) for key in estimated}
        self._deals: dict[tuple[int, int], Indices] = {}

    def count(self, address: BatchAddress) -> int:
        batches = len(self._dealt(address)) - 1
        return last_change(address)[0] + len(range(address.rank, batches, address.world_size))

    def slots(self, address: BatchAddress, stride: int = 1) -> Slots:
        dealt, rank, world_size = self._dealt(address), address.rank, address.world_size
        edge, last = dealt.item, len(dealt) - 1
        start = (address.batch - last_change(address)[0]) * world_size
        for first in range(start, last - rank, world_size * stride) if start >= 0 else ():
            done = edge(min(first + world_size, last))
            indices = np.arange(edge(first + rank), edge(first + rank + 1))
            yield Slot(self.rows, indices, done, done / edge(last))
        return {}

    def look_up(self, address: BatchAddress) -> Slot | None:
        return next(self.slots(address), None)

    def find(self, tag: str, address: BatchAddress) -> list[BatchAddress]:
        dealt, world_size = self._dealt(address), address.world_size
        indices = np.flatnonzero(self.rows.tag_array() == tag.encode())
        indices = indices[(indices >= dealt[0]) & (indices < dealt[-1])]
        first = last_change(address)[0]
        return [
            address._replace(batch=first + batch // world_size, rank=batch % world_size)
            for batch in np.unique(dealt.searchsorted(indices, "right") - 1).tolist()
        ]

    def warnings(self, address: BatchAddress) -> Warnings:
        dropped = int(self._edges[-1] - self._dealt(address)[-1])
        return {**self._dropped, **self._uneven_warnings(dropped, address.world_size)}

    def tags_without_reading(self, address: BatchAddress) -> list[str]:
        slot = self.look_up(address)
        return self.as_given(slot, address).tags() if slot else []

    def padding_share(self, address: BatchAddress, keys: Sequence[str]) -> float:
        """Return the share of padding among the frames of `keys` in all ranks' batches."""
        edges, lengths = self._dealt(address), functools.cache(self.rows.lengths)
        if len(edges) < 2:
            return 0.0
        frames = sum(int(lengths(key)[edges[0] : edges[-1]].sum(dtype=np.int64)) for key in keys)
        padded = sum(self.batcher.frames_with_padding(key, lengths, edges) for key in keys)
        return 1 - frames / padded if padded else 0.0

    def _review(self, slot: Slot, collated: Collated) -> Warnings:
        found = super()._review(slot, collated)
        if self._estimates and slot.rows is self.rows:
            estimated = {key: lengths[slot.indices] for key, lengths in self._estimates.items()}
            found |= self.batcher.misjudged(estimated, collated)
        return found

    def _dealt(self, address: BatchAddress) -> Indices:
        """Return the edges of the batches that the ranks of `address` share."""
        start, world_size = key = last_change(address)[1], address.world_size
        if key not in self._deals:
            left = np.append(start, self._edges[self._edges > start])
            self._deals[key] = self._deal(left, world_size)
        return self._deals[key]
