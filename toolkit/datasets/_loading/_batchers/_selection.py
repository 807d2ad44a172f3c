"""What is batched of each sequence: nothing, all of it, its start, or its chunks."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Indices, Spec
from toolkit.datasets._core._rows import Rows
from toolkit.datasets._core._views import Selected
from toolkit.datasets._loading._batchers._options import Batching, for_time_keys
from toolkit.datasets._loading._batchers._parts import Chunks, Truncated

# Gives the lengths of some sequences in a key.
Lengths = Callable[[str], Indices]


class Selection:
    """The filters, `truncate` and `chunking`, applied to a dataset's keys in that order."""

    def __init__(self, batching: Batching, spec: Mapping[str, Spec], dataset: str) -> None:
        self._dataset = dataset
        self._shortest = for_time_keys("min_seq_length", batching.min_seq_length, spec)
        self._longest = for_time_keys("max_seq_length", batching.max_seq_length, spec)
        self._limits = for_time_keys("truncate", batching.truncate, spec)
        size, step = batching.chunking or (None, None)
        self._sizes = for_time_keys("chunking", size, spec)
        self._steps = for_time_keys("chunking", step, spec)
        self._least = for_time_keys("min_chunk_size", batching.min_chunk_size, spec)
        for key, chunk_size in self._sizes.items():
            if self._least.get(key, 0) > chunk_size:
                raise ToolkitValueError(
                    f"Loader: min_chunk_size={self._least[key]} would drop every chunk of "
                    f"{key!r}, whose size is {chunk_size}. Lower it."
                )
        filters = ("min_seq_length", "max_seq_length", "min_chunk_size")
        named = [f"{name}={value}" for name in filters if (value := getattr(batching, name))]
        # The options to blame when sequences are dropped.
        self.filters = " and ".join(named) or "chunking"

    def apply(self, rows: Rows) -> tuple[Rows, int]:
        """Return what is batched, and how many sequences have no part in it."""
        total = len(rows)
        if self._shortest or self._longest:
            rows = Selected(rows, self._passing(functools.cache(rows.lengths), total))
        if self._limits:
            rows = Truncated(rows, self._limits)
        if not self._sizes:
            return rows, total - len(rows)
        counts = self._count_chunks(rows)
        return Chunks(rows, counts, self._sizes, self._steps), total - int(np.count_nonzero(counts))

    def _passing(self, lengths: Lengths, count: int) -> Indices:
        kept = np.ones(count, bool)
        for key, shortest in self._shortest.items():
            kept &= lengths(key) >= shortest
        for key, longest in self._longest.items():
            kept &= lengths(key) <= longest
        return np.flatnonzero(kept)

    def _count_chunks(self, rows: Rows) -> Indices:
        """Count each sequence's chunks: one starts at every step, while enough frames are left."""
        lengths = {key: rows.lengths(key).astype(np.int64, copy=False) for key in self._sizes}
        counts = {
            key: np.maximum((lengths[key] - (self._least.get(key) or 1)) // self._steps[key] + 1, 0)
            for key in self._sizes
        }
        first, *others = counts
        for key in others:
            if (differing := np.flatnonzero(counts[key] != counts[first])).size:
                at = int(differing[0])
                raise DataError(
                    f"chunking cuts its {lengths[key][at]} frames into {counts[key][at]} chunks, "
                    f"but the {lengths[first][at]} frames of {first!r} into {counts[first][at]}. "
                    f"Give a size for each key, as in chunking={{{first!r}: "
                    f"{self._sizes[first]}}}; a key left out stays whole in every chunk.",
                    dataset=self._dataset,
                    tag=rows.tags(differing[:1])[0],
                    key=key,
                )
        return counts[first]
