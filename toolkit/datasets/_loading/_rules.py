"""The options that decide which sequences share a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._errors import DataError
from toolkit.datasets._loading._options import PerKey, for_time_keys
from toolkit.datasets._spec import Array, Indices, Spec

Lengths = Callable[[str], Indices]
UNLIMITED = 2**62


@dataclass(frozen=True)
class Batching:
    """The options as given. A state is valid only for the same ones."""

    batch_size: int | None
    max_frames: PerKey | None
    min_seq_length: PerKey | None
    max_seq_length: PerKey | None
    chunking: tuple[PerKey, PerKey] | None
    min_chunk_size: PerKey | None
    drop_last: bool

    def __post_init__(self) -> None:
        if self.batch_size is None and self.max_frames is None:
            raise ToolkitValueError(
                "Loader: nothing limits a batch. Give batch_size (sequences), max_frames "
                "(sequences times the longest), or both."
            )
        if self.min_chunk_size and not self.chunking:
            raise ToolkitValueError(
                "Loader: min_chunk_size has no effect without chunking. "
                "To drop short sequences, use min_seq_length."
            )

    @property
    def needs_lengths(self) -> bool:
        return any((self.max_frames, self.min_seq_length, self.max_seq_length, self.chunking))


class Rules:
    """The options applied to a dataset's keys. Methods take many sequences' lengths at once."""

    def __init__(self, batching: Batching, spec: Mapping[str, Spec]) -> None:
        self.batch_size = batching.batch_size or UNLIMITED
        self.drop_last = batching.drop_last
        self.needs_lengths = batching.needs_lengths
        self.budgets = for_time_keys("max_frames", batching.max_frames, spec)
        self.shortest = for_time_keys("min_seq_length", batching.min_seq_length, spec)
        self.longest = for_time_keys("max_seq_length", batching.max_seq_length, spec)
        size, step = batching.chunking or (None, None)
        self.chunk_sizes = for_time_keys("chunking", size, spec)
        self.chunk_steps = for_time_keys("chunking", step, spec)
        self.least_chunks = for_time_keys("min_chunk_size", batching.min_chunk_size, spec)
        for key, chunk_size in self.chunk_sizes.items():
            if self.least_chunks.get(key, 0) > chunk_size:
                raise ToolkitValueError(
                    f"Loader: min_chunk_size={self.least_chunks[key]} would drop every chunk of "
                    f"{key!r}, whose size is {chunk_size}. Lower it."
                )
        filters: dict[str, Any] = {
            "min_seq_length": batching.min_seq_length,
            "max_seq_length": batching.max_seq_length,
            "min_chunk_size": batching.min_chunk_size,
        }
        named = [f"{name}={value}" for name, value in filters.items() if value]
        self.filters = " and ".join(named) or "chunking"

    def keeps(self, lengths: Lengths, count: int) -> Array:
        """Say which sequences pass the length filters."""
        kept = np.ones(count, bool)
        for key, shortest in self.shortest.items():
            kept &= lengths(key) >= shortest
        for key, longest in self.longest.items():
            kept &= lengths(key) <= longest
        return kept

    def count_chunks(self, lengths: Lengths, tag: Callable[[int], str], dataset: str) -> Indices:
        """Count each sequence's chunks: one starts at every step, while enough frames are left."""
        counts = {
            key: np.maximum((lengths(key) - (self.least_chunks.get(key) or 1)) // step + 1, 0)
            for key, step in self.chunk_steps.items()
            if key in self.chunk_sizes
        }
        first, *others = counts
        for key in others:
            if (differing := np.flatnonzero(counts[key] != counts[first])).size:
                at = int(differing[0])
                raise DataError(
                    f"chunking cuts its {lengths(key)[at]} frames into {counts[key][at]} chunks, "
                    f"but the {lengths(first)[at]} frames of {first!r} into {counts[first][at]}. "
                    f"Give a size for each key, as in chunking={{{first!r}: "
                    f"{self.chunk_sizes[first]}}}; a key left out stays whole in every chunk.",
                    dataset=dataset,
                    tag=tag(at),
                    key=key,
                )
        return counts[first]

    def chunk(self, key: str, number: int) -> slice:
        """Return the frames of `key` that are in a sequence's chunk of that number."""
        start = number * self.chunk_steps[key]
        return slice(start, start + self.chunk_sizes[key])

    def capacities(self, lengths: Lengths, count: int) -> Indices:
        """Return, for each sequence, the most sequences that a batch with it may have."""
        capacity = np.full(count, self.batch_size, np.int64)
        for key, budget in self.budgets.items():
            np.minimum(capacity, budget // np.maximum(lengths(key), 1), out=capacity)
        # A sequence over the budget is a batch of its own.
        return np.maximum(capacity, 1, out=capacity)
