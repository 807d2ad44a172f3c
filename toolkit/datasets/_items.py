"""Rows over anything with `__len__` and `__getitem__`, such as a user's own dataset."""

from typing import Any

import numpy as np

from toolkit.datasets._rows import Rows
from toolkit.datasets._spec import Array, Indices, Spec


class ItemRows(Rows):
    """The first item gives the dtypes and shapes, with axis 0 as time; tags are `seq-I`."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.spec = {
            key: Spec(array.dtype, (None, *array.shape[1:]) if array.ndim else ())
            for key, array in self.read(0).items()
        }

    def __len__(self) -> int:
        return len(self._source)

    def read(self, index: int) -> dict[str, Array]:
        return {key: np.array(value) for key, value in self._source[index].items()}

    def tags(self, indices: Indices) -> list[str]:
        return [f"seq-{index}" for index in indices.tolist()]

    def lengths(self, key: str) -> Indices:
        return np.array([len(self.read(index)[key]) for index in range(len(self))], np.int64)
