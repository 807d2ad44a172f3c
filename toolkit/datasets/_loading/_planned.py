"""An epoch whose batches are known before any data is read."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._loading._chunks import Chunks
from toolkit.datasets._loading._cutting import cut, cut_evenly, deal
from toolkit.datasets._loading._epoch import Epoch, Losses, Recipe, Step, Steps, last_change
from toolkit.datasets._loading._padding import round_up
from toolkit.datasets._loading._supervision import Place
from toolkit.datasets._rows import Padded, Rows, measure
from toolkit.datasets._spec import Indices
from toolkit.datasets._views import Selected, View


class _Measured(View):
    """Rows with their true lengths. Chunks cut by a `map_seq`'s input lengths would lose frames."""

    def __init__(self, source: Rows) -> None:
        super().__init__(source)
        self._lengths = measure(source)

    def lengths(self, key: str) -> Indices:
        return self._lengths[key]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        return self.source.gather(indices, pad_values)


class PlannedEpoch(Epoch):
    def __init__(self, recipe: Recipe, number: int, rows: Rows) -> None:
        super().__init__(recipe, number, rows.spec)
        self._rows, dropped = self._filter_and_chunk(rows)
        self._dropped = self._filter_losses(dropped, len(rows))
        self._edges = self._cut()
        self._planned_budgets = {} if self._rows.exact_lengths else self._rules.budgets
        self._deals: dict[tuple[int, int], Indices] = {}

    def count(self, place: Place) -> int:
        batches = len(self._dealt(place)) - 1
        return last_change(place)[0] + len(range(place.rank, batches, place.world_size))

    def losses(self, place: Place) -> Losses:
        dropped = int(self._edges[-1] - self._dealt(place)[-1])
        return {**self._dropped, **self._uneven_losses(dropped, place.world_size)}

    def tags(self, place: Place) -> list[str]:
        batch = next(self._schedule(place, 1), None)
        return self._rows.tags(batch[0]) if batch else []

    def fetch(self, place: Place, rows: Sequence[int] | None = None) -> Step | None:
        for indices, done, complete_frac in self._schedule(place, 1):
            chosen = indices if rows is None else indices[list(rows)]
            return Step(self._gather(chosen), done, complete_frac, self._rows.tags(chosen))
        return None

    def steps(self, place: Place, stride: int = 1) -> Steps:
        for indices, done, complete_frac in self._schedule(place, stride):
            yield Step(self._gather(indices), done, complete_frac)
        return {}

    def padding_share(self, place: Place, keys: Sequence[str]) -> float:
        """Return the share of padding among the frames of `keys` in all ranks' batches."""
        edges = self._dealt(place)
        if len(edges) < 2:
            return 0.0
        rows = round_up(np.diff(edges), self._padding.rows)
        frames = padded = 0
        for key in keys:
            lengths = self._rows.lengths(key)[: edges[-1]].astype(np.int64, copy=False)
            longest = np.maximum.reduceat(lengths, edges[:-1])
            frames += int(lengths[edges[0] :].sum())
            padded += int(rows @ round_up(longest, self._padding.time.get(key, 1)))
        return 1 - frames / padded if padded else 0.0

    def _schedule(self, place: Place, stride: int) -> Iterator[tuple[Indices, int, float]]:
        """Yield the rows of the rank's batches from `place` on, and how much is done after each."""
        dealt, rank, world_size = self._dealt(place), place.rank, place.world_size
        edge, last = dealt.item, len(dealt) - 1
        for first in range(_first_of_step(place), last - rank, world_size * stride):
            done = edge(min(first + world_size, last))
            yield np.arange(edge(first + rank), edge(first + rank + 1)), done, done / edge(last)

    def _gather(self, indices: Indices) -> dict[str, Padded]:
        return self._padding.enlarge(self._rows.gather(indices, self._padding.values))

    def _filter_and_chunk(self, rows: Rows) -> tuple[Rows, int]:
        """Return what is batched, and how many sequences have no part in it."""
        total, rules = len(rows), self._rules
        if not rows.exact_lengths and (rules.shortest or rules.longest or rules.chunk_sizes):
            rows = _Measured(rows)
        if rules.shortest or rules.longest:
            rows = Selected(rows, np.flatnonzero(rules.keeps(functools.cache(rows.lengths), total)))
        if not rules.chunk_sizes:
            return rows, total - len(rows)
        counts = rules.count_chunks(
            rows.lengths, lambda at: rows.tags(np.array([at]))[0], self._name
        )
        return Chunks(rows, counts, rules), total - int(np.count_nonzero(counts))

    def _cut(self) -> Indices:
        count, rules = len(self._rows), self._rules
        if not count:
            return np.zeros(1, np.int64)
        if rules.budgets:
            capacities = rules.capacities(self._rows.lengths, count)
            edges = cut(capacities)
            room = capacities[edges[-2] :].min()
        else:
            edges, room = cut_evenly(count, rules.batch_size), rules.batch_size
        return edges[:-1] if rules.drop_last and count - edges[-2] < room else edges

    def _dealt(self, place: Place) -> Indices:
        """Return the edges of the batches that the ranks of `place` share."""
        start, world_size = key = last_change(place)[1], place.world_size
        if key not in self._deals:
            left = np.append(start, self._edges[self._edges > start])
            edges = deal(left, world_size, self._uneven)
            if edges is None:
                raise self._cannot_split(world_size, cannot_divide(left, world_size))
            self._deals[key] = edges
        return self._deals[key]


def cannot_divide(edges: Indices, world_size: int) -> str:
    batches = len(edges) - 1
    return (
        f"{batches} batches with {edges[-1] - edges[0]} sequences in all cannot be split into "
        f"{round_up(batches, world_size)}"
    )


def _first_of_step(place: Place) -> int:
    return (place.batch - last_change(place)[0]) * place.world_size
