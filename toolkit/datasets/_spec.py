"""A sequence, and the type of each of its keys."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Indices = npt.NDArray[np.int64]


@dataclass(frozen=True, init=False)
class Spec:
    """One key's type. `None` in `shape` is the time axis; text has the dtype `object`."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    num_classes: int | None
    labels: tuple[str, ...] | None

    def __init__(
        self,
        dtype: npt.DTypeLike,
        shape: Sequence[int | None],
        num_classes: int | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "num_classes", num_classes)
        object.__setattr__(self, "labels", None if labels is None else tuple(labels))

    @property
    def has_time(self) -> bool:
        """Whether axis 0 is time. A key without it is stacked in a batch, not padded."""
        return self.shape[:1] == (None,)


class Seq(Mapping[str, Array]):
    """One sequence: a mapping from key to array, with a `tag` that names it."""

    __slots__ = ("_arrays", "tag")

    def __init__(self, tag: str, arrays: Mapping[str, Array]) -> None:
        self.tag = tag
        self._arrays = arrays

    def __getitem__(self, key: str) -> Array:
        return self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
