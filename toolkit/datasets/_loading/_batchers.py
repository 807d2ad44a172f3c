"""Which sequences share a batch, and how they lie in it: padded or packed.

Planned epochs and streams use the same batchers.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._core._rows import Padded, Rows
from toolkit.datasets._loading._batches import Collated, Layout
from toolkit.datasets._loading._options import (
    Batching,
    Filling,
    PadOptions,
    for_time_keys,
    round_up,
)
from toolkit.datasets._loading._selection import Lengths, Selector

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
        self.selection = Selector(batching, spec, dataset)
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


_ROWS_IN_WINDOW = 256


class PackingBatcher(Batcher):
    """Fills each row with the longest sequences that fit, from a window of the epoch's order.

    Planning only reorders the sequences, so that rows come out full when they are filled in turn.
    Any run of sequences is thus a batch: a part of one for another rank, or one that a replay has
    changed. States count sequences in that order, so the window and the ties in `_best_fit` are
    part of their format.
    """

    def __init__(
        self, batching: Batching, padding: PadOptions, spec: Mapping[str, Spec], dataset: str
    ) -> None:
        super().__init__(batching, padding, spec, dataset)
        self._dataset, self._keys = dataset, list(spec)
        self._widths = for_time_keys("pack", batching.pack, spec)
        if missing := [key for key in spec if spec[key].has_time and key not in self._widths]:
            raise ToolkitValueError(
                f"Loader: pack needs the length of a row for each key with a time axis, and has "
                f"none for {missing}. Add them, or give one number for all."
            )
        within_budgets = (budget // self._widths[key] for key, budget in self.budgets.items())
        self._rows = max(min([self.batch_size, *within_budgets]), 1)
        self._width = max(self._widths.values())
        self._window = self._width * max(_ROWS_IN_WINDOW, 4 * self._rows)

    def admit(self, rows: Rows) -> tuple[Rows, int]:
        rows, dropped = super().admit(rows)
        self._refuse_overlong(rows.lengths, lambda at: rows.tags(np.array([at]))[0])
        return rows, dropped

    def cut(self, lengths: Lengths, count: int, *, is_end: bool) -> Cut:
        sizes = self._sizes(lengths)
        totals = np.cumsum(sizes)
        order, edges = np.arange(count), [0]
        placed = 0  # The frames in the batches so far.
        while (start := edges[-1]) < count:
            stop = int(totals.searchsorted(placed + self._window)) + 1
            is_last = stop > count
            if is_last and not is_end:
                break
            window = order[start:stop]
            window[:] = window[_best_fit(sizes[window], self._width)]
            rows = _row_edges(sizes[window], self._width)
            # The last row has room, so it is packed again with the next window.
            batches = (rows if is_last else rows[:-1])[self._rows :: self._rows]
            edges += [start + edge for edge in batches]
            if is_last:
                edges += [count] * (edges[-1] < count and not self.drop_last)
                break
            placed += int(sizes[order[start : edges[-1]]].sum())
        return Cut(order, np.array(edges, np.int64))

    def gauge(self) -> Callable[[Lengths], bool]:
        held = 0

        def has_enough(lengths: Lengths) -> bool:
            nonlocal held
            held += int(self._sizes(lengths)[0])
            return held >= self._window

        return has_enough

    def collate(self, rows: Rows, indices: Indices, least_rows: int = 0) -> Collated:
        keys = rows.concatenated(indices, self._keys)
        lengths = {key: keys[key].lengths for key in self._widths}
        self._refuse_overlong(lengths.__getitem__, lambda at: rows.tags(indices)[at])
        edges = _row_edges(self._sizes(lengths.__getitem__), self._width)
        for key in self._widths:
            keys[key] = self._lay_out(key, *keys[key], edges, least_rows)
        return Collated(self.filling.finish(keys), Layout(row_edges=tuple(edges), sizes=lengths))

    def frames_with_padding(self, key: str, lengths: Lengths, edges: Indices) -> int:
        sizes = self._sizes(lengths)
        rows = [self._count_rows(sizes[a:b]) for a, b in itertools.pairwise(edges)]
        width = round_up(self._widths[key], self.filling.time.get(key, 1))
        return int(round_up(np.array(rows), self.filling.rows).sum()) * width

    def refit(self, chosen: Rows, planned: Rows) -> tuple[Indices, int]:
        rows, sizes = self._count_rows(self._sizes(planned.lengths)), self._sizes(chosen.lengths)
        fits_as_it_is = self._count_rows(sizes) <= rows
        return np.arange(len(sizes)) if fits_as_it_is else _best_fit(sizes, self._width), rows

    def _count_rows(self, sizes: Indices) -> int:
        return len(_row_edges(sizes, self._width)) - 1

    def _sizes(self, lengths: Lengths) -> Indices:
        """Return how much of a row each sequence takes, in the key where it takes the most."""
        sizes: Any = 1  # An empty sequence counts, or a stream of them would never fill a window.
        for key, width in self._widths.items():
            share = lengths(key).astype(np.int64, copy=False)
            if width < self._width:
                share = -(-share * self._width // width)
            sizes = np.maximum(sizes, share)
        return cast(Indices, sizes)

    def _lay_out(
        self, key: str, frames: Array, lengths: Indices, edges: list[int], least_rows: int
    ) -> Padded:
        totals = [0, *itertools.accumulate(lengths.tolist())]
        bounds = [totals[edge] for edge in edges] + totals[-1:] * (least_rows + 1 - len(edges))
        width, padding = self._widths[key], self.filling.values[key]
        values = np.empty((len(bounds) - 1, width, *frames.shape[1:]), self.filling.dtypes[key])
        filled = []
        for row, (start, stop) in enumerate(itertools.pairwise(bounds)):
            filled.append(size := stop - start)
            if size == width:
                values[row] = frames[start:stop]
            else:
                values[row, :size], values[row, size:] = frames[start:stop], padding
        return Padded(values, np.array(filled, np.int64))

    def _refuse_overlong(self, lengths: Lengths, tag: Callable[[int], str]) -> None:
        for key, width in self._widths.items():
            if len(found := lengths(key)) and found.item(found.argmax()) > width:
                at = int(np.argmax(found > width))
                raise DataError(
                    f"expected at most {width} frames, the length of a packed row, found "
                    f"{found[at]}. Pass truncate={width} to keep the start of such sequences, "
                    f"chunking={width} to cut them into parts, or max_seq_length={width} to drop "
                    "them.",
                    dataset=self._dataset,
                    tag=tag(at),
                    key=key,
                )


def _best_fit(sizes: Indices, width: int) -> Indices:
    """Fill one row after another with the longest sequences that still fit. List them by row."""
    # One that is too long gets a row of its own, and is refused when it is read.
    sizes = np.minimum(sizes, width)
    longest_first = _stable_order(width - sizes)
    # This loop is most of a plan, so it moves only sizes, and as many at once as are sure to fit.
    left, find = sizes[longest_first[::-1]].tolist(), bisect.bisect_right
    taken: list[int] = []
    edges = [0]
    while left:
        room, stop = width, len(left)
        while stop:
            start = stop - room // left[stop - 1]
            if start < 0:
                start = 0
            taken += (run := left[start:stop])
            del left[start:stop]
            room -= sum(run)
            stop = find(left, room, 0, start) if room else 0
        edges.append(len(taken))
    # Of equally long sequences, the earlier one gets the earlier row.
    rows = np.empty(len(sizes), np.int64)
    in_rows = np.arange(len(edges) - 1).repeat(np.diff(edges))
    rows[longest_first] = in_rows[_stable_order(width - np.fromiter(taken, np.int64))]
    # Rows follow the epoch's order by their longest sequences. The last has room, and stays last.
    places = longest_first[np.unique(rows[longest_first], return_index=True)[1]]
    places[-1] = len(sizes)
    return _stable_order(places[rows])


def _stable_order(numbers: Indices) -> Indices:
    """NumPy sorts numbers of up to 16 bits by radix, which is several times as fast."""
    return numbers.astype(np.min_scalar_type(numbers.max())).argsort(kind="stable")


def _row_edges(sizes: Indices, width: int) -> list[int]:
    """Fill rows in turn: a new one starts with each sequence that does not fit."""
    totals = [0, *itertools.accumulate(sizes.tolist())]
    edges = [0]
    while (start := edges[-1]) < len(sizes):
        edges.append(bisect.bisect_right(totals, totals[start] + width, start + 2) - 1)
    return edges


# By the option that selects each. Without any, sequences are padded.
_BATCHERS: dict[str, type[Batcher]] = {
    "pack": PackingBatcher,
}


def make_batcher(
    batching: Batching, padding: PadOptions, spec: Mapping[str, Spec], dataset: str
) -> Batcher:
    chosen = [kind for option, kind in _BATCHERS.items() if getattr(batching, option)]
    return (chosen[0] if chosen else PaddingBatcher)(batching, padding, spec, dataset)
