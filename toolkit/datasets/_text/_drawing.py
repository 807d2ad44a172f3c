"""Randomness inside a source, such as sampled subwords or a change of speed.

A source's rows say which keys draw. Each epoch then hands every sequence its own generator, so the
draws differ between epochs and repeat exactly on a resume or a replay.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from toolkit._errors import ToolkitTypeError
from toolkit.datasets._base._errors import unless_excused
from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._core._rows import Padded, Rows, Stream, pad
from toolkit.datasets._core._views import Selected, View, source_of
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._order import Order


class DrawingRows(Rows):
    """Rows of which some keys are drawn at random. `read` gives one fixed draw.

    Attributes:
        draws: The keys that draw, each with a number. Keys with the same number draw alike.
    """

    draws: Mapping[str, int]

    @abstractmethod
    def draw(self, index: int, key: str, rng: np.random.Generator) -> Array:
        """Fetch one key of one sequence, drawing only from `rng`."""

    def fixed_rng(self, index: int, key: str) -> np.random.Generator:
        """Return the generator for what is read outside any epoch."""
        return np.random.default_rng([index, self.draws.get(key, 0)])

    def has_estimated_lengths(self, key: str) -> bool:
        """Whether `lengths` stand for every draw of a key, because drawing it is costly."""
        return False


class DrawingDataset(Dataset):
    """A source whose corpus is `DrawingRows`, or a selection or chain of them."""

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        rows = super()._rows_in_epoch(epoch, order)
        if not _origin(self._corpus)[0].draws:
            return rows
        if rows is not self._corpus:
            raise ToolkitTypeError(
                f"Dataset {self.name!r} defines __getitem__, which would get the same random draws "
                "in every epoch. Change its sequences in a PostprocessingDataset instead."
            )
        return _Drawn(rows, order, epoch)

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        rows = super()._arrange_epoch(epoch, order)
        if not (isinstance(rows, Selected) and isinstance(rows.source, _Drawn)):
            return rows
        # Seeded by its place in the epoch, a sequence that comes twice is drawn twice.
        places = rows.rng_keys(np.arange(len(rows)))
        return _Drawn(Selected(self._corpus, rows.indices, places), order, epoch)


class _Drawn(View):
    """Rows with the draws of one epoch."""

    def __init__(self, source: Rows, order: Order, epoch: int) -> None:
        super().__init__(source)
        self._order, self._epoch = order, epoch
        self._lengths: dict[str, Indices] = {}

    def read(self, index: int) -> dict[str, Array]:
        return {key: self._draw(index, key) for key in self.spec}

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        return {
            key: pad([self._draw(index, key) for index in indices.tolist()], self.spec[key], value)
            for key, value in pad_values.items()
        }

    def lengths(self, key: str) -> Indices:
        first = _origin(self.source)[0] if len(self) else None
        if first is None or key not in first.draws or first.has_estimated_lengths(key):
            return self.source.lengths(key)
        if key not in self._lengths:
            self._lengths[key] = count_each(len(self), lambda index: len(self._draw(index, key)))
        return self._lengths[key]

    def _draw(self, index: int, key: str) -> Array:
        rows, own_index = _origin(self.source, index)
        place = int(self.source.rng_keys(np.array([index]))[0])
        # A map_seq has its depth, which is 1 or more, in the place of this 0.
        rng = self._order.rng(self._epoch, place, 0, rows.draws.get(key, 0))
        return rows.draw(own_index, key, rng)


def _origin(rows: Rows, index: int = 0) -> tuple[DrawingRows, int]:
    return cast(tuple[DrawingRows, int], source_of(rows, index))


def count_each(size: int, count: Callable[[int], int]) -> Indices:
    """Count each sequence's frames. One that cannot be read, and that the run skips, has none."""
    return np.array([unless_excused(count, index) or 0 for index in range(size)], np.int64)
