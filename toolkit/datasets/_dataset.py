"""The base class of all datasets."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Never

import numpy as np

from toolkit._errors import ToolkitIndexError, ToolkitValueError
from toolkit.datasets._items import ItemRows
from toolkit.datasets._rows import Rows, Stream
from toolkit.datasets._spec import Array, Indices, Seq, Spec
from toolkit.datasets._views import Selected
from toolkit.registry import DATASETS


class Dataset:
    """Sequences, and their order in each epoch. A dataset never changes.

    To write one, define `__len__` and `__getitem__` (a dict of arrays) and pass `**options` up.

    Args:
        name: Names the dataset in errors and reports.
        seq_ordering: The order of an epoch.
    """

    # RETURNN options that this class does not take, each with the reason or the way out.
    _refused_options: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self, *, name: str | None = None, seq_ordering: str = "default", **unknown: Never
    ) -> None:
        if unknown or seq_ordering not in ("default", "random"):
            raise ToolkitValueError(f"Unknown option: {unknown or seq_ordering}")
        self.name = name or type(self).__name__
        self.seq_ordering = seq_ordering

    @property
    def spec(self) -> Mapping[str, Spec]:
        """The type of each key."""
        return self._corpus.spec

    @property
    def tags(self) -> list[str]:
        """Every sequence's tag, in storage order."""
        return self._corpus.tags(np.arange(len(self)))

    def lengths(self, key: str) -> Indices:
        """Return every sequence's length in `key`, in storage order."""
        return self._corpus.lengths(key)

    def epoch(self, n: int) -> Iterator[Seq]:
        """Yield the sequences of epoch `n`, counted from 1."""
        rows = self._epoch(n)
        if isinstance(rows, Stream):
            return (seq for seq, _ in rows.open())
        tags = rows.tags(np.arange(len(rows)))
        return (Seq(tag, rows.read(index)) for index, tag in enumerate(tags))

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, index: int) -> Mapping[str, Array]:
        if not 0 <= index < len(self):
            raise ToolkitIndexError(f"Dataset {self.name!r} has no sequence {index}.")
        return Seq(self._corpus.tags(np.array([index]))[0], self._corpus.read(index))

    @functools.cached_property
    def _corpus(self) -> Rows:
        """All sequences in storage order. The toolkit's sources assign theirs in `__init__`."""
        return ItemRows(self)

    @property
    def _num_shards(self) -> int:
        """Into how many shards this dataset, or one that it wraps, cuts each epoch."""
        return 1

    def _epoch(self, n: int) -> Rows | Stream:
        """Return epoch `n`: a pure function of the options and `n`."""
        count = len(self._corpus)
        shuffle = self.seq_ordering == "random"
        order = np.random.RandomState(n).permutation(count) if shuffle else np.arange(count)
        return Selected(self._corpus, order)


def as_dataset(dataset: Dataset | Mapping[str, Any]) -> Dataset:
    """Accept a dataset, or a `{"class": ...}` dict that describes one."""
    return dataset if isinstance(dataset, Dataset) else as_dataset(DATASETS.build(dataset))
