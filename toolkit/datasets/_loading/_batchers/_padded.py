"""Batches with one sequence in each row."""

from collections.abc import Callable, Mapping

import numpy as np

from toolkit.datasets._base._spec import Indices
from toolkit.datasets._core._rows import Rows
from toolkit.datasets._loading._batchers._batcher import UNLIMITED, Batcher, Cut, Warnings
from toolkit.datasets._loading._batchers._filling import round_up
from toolkit.datasets._loading._batchers._selection import Lengths
from toolkit.datasets._loading._batches._batch import Collated, Layout

# Below this size, measuring a batch for every possible start beats a NumPy call for each batch.
_SMALL = 32


class PaddingBatcher(Batcher):
    """Keeps the order, and pads each key to the batch's longest sequence."""

    def cut(self, lengths: Lengths, count: int, *, is_end: bool) -> Cut:
        if self.budgets:
            capacities = self._capacities(lengths, count)
            edges = _fill_in_turn(capacities)
            room = capacities[edges[-2] :].min()
        else:
            edges, room = np.append(np.arange(0, count, self.batch_size), count), self.batch_size
        is_kept = count - edges[-2] >= room or (is_end and not self.drop_last)
        return Cut(None, edges if is_kept else edges[:-1])

    def gauge(self) -> Callable[[Lengths], bool]:
        held, room = 0, UNLIMITED

        def has_enough(lengths: Lengths) -> bool:
            nonlocal held, room
            held, room = held + 1, min(room, int(self._capacities(lengths, 1)[0]))
            return held >= room

        return has_enough

    def collate(self, rows: Rows, indices: Indices, least_rows: int = 0) -> Collated:
        filling = self.filling
        keys = filling.finish(rows.gather(indices, filling.storable_values))
        return Collated(keys, Layout(filling.left))

    def frames_with_padding(self, key: str, lengths: Lengths, edges: Indices) -> int:
        longest = np.maximum.reduceat(lengths(key)[: edges[-1]].astype(np.int64), edges[:-1])
        rows = round_up(np.diff(edges), self.filling.rows)
        return int(rows @ round_up(longest, self.filling.time.get(key, 1)))

    def misjudged(self, estimated: Mapping[str, Indices], collated: Collated) -> Warnings:
        real = {key: collated.keys[key].lengths for key in self.budgets}
        for key, budget in self.budgets.items():
            rows = int(np.count_nonzero(real[key]))
            if rows > 1 and (frames := rows * int(real[key].max())) > budget:
                return {
                    "over budget": f"a batch has {frames} frames of {key!r}, though max_frames is "
                    f"{budget}. Batches are planned by the lengths before map_seq or pre_process, "
                    "which makes sequences longer. Lower max_frames to leave room for that."
                }
        planned, possible = self._room(estimated), self._room(real)
        for key in self.budgets if possible >= 2 * planned else ():
            before, after = int(estimated[key].max()), int(real[key].max())
            if before >= 2 * after:
                return {
                    "under budget": f"max_frames has room for {possible} sequences in a batch that "
                    f"was limited to {planned}. Batches are planned by the lengths before map_seq, "
                    f"which shortens {key!r} from {before} frames to {after}. Give max_frames in "
                    "the frames before map_seq, or let map_seq put its result under a new key."
                }
        return {}

    def _room(self, lengths: Mapping[str, Indices]) -> int:
        rooms = (budget // max(int(lengths[key].max()), 1) for key, budget in self.budgets.items())
        return max(min(self.batch_size, *rooms), 1)

    def _capacities(self, lengths: Lengths, count: int) -> Indices:
        """Return, for each sequence, the most sequences that a batch with it may have."""
        capacity = np.full(count, self.batch_size, np.int64)
        for key, budget in self.budgets.items():
            np.minimum(capacity, budget // np.maximum(lengths(key), 1), out=capacity)
        # A sequence over the budget is a batch of its own.
        return np.maximum(capacity, 1, out=capacity)


def _fill_in_turn(capacities: Indices) -> Indices:
    """Fill each batch in turn, until its size would exceed the capacity of a member."""
    count = len(capacities)
    small_sizes = _small_sizes(capacities)
    sizes = np.arange(1, min(int(capacities.max(initial=1)), count) + 1)
    edges, start = [0], 0
    while start < count:
        size = small_sizes[start]
        if size == _SMALL:
            limits = np.minimum.accumulate(capacities[start : start + capacities[start]])
            size = int(np.count_nonzero(limits >= sizes[: len(limits)]))
        start += size
        edges.append(start)
    return np.array(edges, np.int64)


def _small_sizes(capacities: Indices) -> bytes:
    """Return the size of the batch that would start at each sequence, up to `_SMALL`."""
    capped = np.minimum(capacities, _SMALL).astype(np.uint8)
    limits, sizes = capped.copy(), np.ones_like(capped)
    for ahead in range(1, min(int(capped.max(initial=1)), len(capped))):
        np.minimum(limits[:-ahead], capped[ahead:], out=limits[:-ahead])
        sizes[:-ahead] += (limits[:-ahead] > ahead).view(np.uint8)
    return sizes.tobytes()
