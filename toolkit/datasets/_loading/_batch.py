"""Several sequences, padded."""

from collections.abc import Iterator, Mapping

import numpy as np

from toolkit.datasets._rows import Padded
from toolkit.datasets._spec import Array


class Batch(Mapping[str, Array]):
    """A mapping from key to padded array, with the `lengths` and `tags` of its sequences."""

    def __init__(self, keys: Mapping[str, Padded], tags: list[str], epoch: int, index: int) -> None:
        self._arrays = {key: padded.values for key, padded in keys.items()}
        self.lengths = {key: padded.lengths for key, padded in keys.items()}
        self.tags = tags
        self.epoch = epoch
        self.index = index

    def mask(self, key: str) -> Array:
        """Return a (sequences, time) array that is true where `key` holds data, not padding."""
        return np.arange(self[key].shape[1]) < self.lengths[key][:, None]

    def __getitem__(self, key: str) -> Array:
        return self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
