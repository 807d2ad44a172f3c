"""Keeping sequences in memory."""

import math
import sys
from typing import Any

import numpy as np

from toolkit.datasets._dataset import Dataset, DatasetLike
from toolkit.datasets._errors import DataError
from toolkit.datasets._options import whole_number
from toolkit.datasets._order import Order
from toolkit.datasets._rows import Rows, Stream
from toolkit.datasets._spec import Array
from toolkit.datasets._views import View
from toolkit.datasets._wrappers._store import Store
from toolkit.datasets._wrappers._wrapper import Wrapper


class CachedDataset(Wrapper):
    """The same epochs as `dataset`, with each sequence read only once while there is room.

    Forked workers share the cache. Order options given here act on the dataset's epoch.

    Args:
        dataset: Its sequences must be the same in every epoch, so augment outside the cache.
        max_bytes: The most array data to keep. When it is reached, nothing more is added.
    """

    dataset: Dataset
    max_bytes: int

    def __init__(self, dataset: DatasetLike, max_bytes: int | float, **options: Any) -> None:
        super().__init__(**options)
        self.max_bytes = whole_number(
            sys.maxsize if max_bytes == math.inf else max_bytes, "max_bytes", dataset=self.name
        )
        self.dataset = self._build_child("dataset", dataset)
        self._children = {"dataset": self.dataset}
        self.spec = self.dataset.spec
        self._store = None if self.dataset._varies_by_epoch else Store(self.max_bytes)
        if self._store is None:
            self._warn_no_effect(
                "max_bytes",
                f"{self.dataset.name!r} may give other arrays in each epoch, or only as a stream, "
                "so nothing is cached. Cache the dataset inside it instead, or if its map_seq "
                "needs none of rng, epoch and seq_idx, remove them from the function's arguments",
            )

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        return self._cached(self.dataset._stored_rows(epoch, order.handed_down(shard=False)))

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        reorder = order.given()
        rows = self.dataset._epoch(epoch, order.handed_down(shard=not reorder))
        if isinstance(rows, Rows):
            return order.select(self._cached(rows), epoch) if reorder else self._cached(rows)
        if reorder:
            problem = f"{reorder[0]} needs a dataset that can be read in any order, found a stream."
            raise DataError(problem, dataset=self.name)
        return rows

    def _cached(self, rows: Rows) -> Rows:
        return rows if self._store is None else _CachedRows(rows, self._store)


class _CachedRows(View):
    def __init__(self, source: Rows, store: Store) -> None:
        super().__init__(source)
        self._store = store

    def read(self, index: int) -> dict[str, Array]:
        identity = int(self.source.identities(np.array([index]))[0])
        arrays = self._store.get(identity)
        if arrays is None:
            arrays = self.source.read(index)
            self._store.offer(identity, arrays)
        return arrays
