"""Which sequences a command reads."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from toolkit._errors import ToolkitError
from toolkit.datasets._base._spec import Seq
from toolkit.datasets._core._rows import Rows, Stream, count_of, iterate
from toolkit.datasets._core._views import Selected
from toolkit.datasets._dataset import Dataset

Tick = Callable[[], object]  # Called after each sequence, to show progress.


@dataclass(frozen=True)
class Selection:
    """The first `limit` sequences of some epochs, or of the stored corpus."""

    dataset: Dataset
    parts: list[Rows | Stream]
    limit: int | None = None

    @classmethod
    def one_pass(cls, dataset: Dataset, limit: int | None = None) -> "Selection":
        """The first epoch or, where `partition_epoch` spreads the data over several, all those."""
        epochs = range(1, dataset._epochs_per_pass + 1)
        return cls(dataset, [dataset._epoch(number) for number in epochs], limit)

    @classmethod
    def one_epoch(cls, dataset: Dataset, number: int, limit: int | None = None) -> "Selection":
        return cls(dataset, [dataset._epoch(number)], limit)

    @classmethod
    def stored(cls, dataset: Dataset, limit: int | None = None) -> "Selection":
        """All that any epoch can hold, in storage order; without a fixed corpus, one pass."""
        rows = stored_rows(dataset)
        return cls.one_pass(dataset, limit) if rows is None else cls(dataset, [rows], limit)

    @property
    def count(self) -> int | None:
        """None where a stream makes it unknown."""
        counts = [count_of(part) for part in self.parts]
        if None in counts:
            return None
        total = sum(filter(None, counts))
        return total if self.limit is None else min(total, self.limit)

    def read(self, tick: Tick) -> Iterator[Seq]:
        seqs = (seq for part in self.parts for seq, _ in iterate(part))
        for seq in itertools.islice(seqs, self.limit):
            yield seq
            tick()


def stored_rows(dataset: Dataset) -> Rows | None:
    """Return the corpus, without what the dataset's tag filter bars; None if it has none."""
    try:
        rows = dataset._stored_rows()
    except ToolkitError as error:
        if isinstance(error, TypeError):
            return None
        raise
    listed = dataset._order_options.tag_filter
    if listed is None:
        return rows
    kept = np.flatnonzero(listed.has(rows.tag_array()))
    if not len(kept):
        dataset._epoch(1)  # Raises, with sample tags from both sides.
    return Selected(rows, kept)
