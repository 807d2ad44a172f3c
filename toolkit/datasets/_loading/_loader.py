"""Cutting an epoch into batches."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._loading._batch import Batch
from toolkit.datasets._dataset import Dataset, as_dataset
from toolkit.datasets._rows import Rows, Stream
from toolkit.diagnostics._context import loop_context


class Loader:
    """Batches of a dataset; each iteration is one epoch."""

    def __init__(
        self,
        dataset: Dataset | Mapping[str, Any],
        *,
        batch_size: int,
        fixed_epoch: int | None = None,
        name: str | None = None,
    ) -> None:
        self.dataset = as_dataset(dataset)
        self.batch_size = batch_size
        self.fixed_epoch = fixed_epoch
        self.name = name
        self.epoch = fixed_epoch or 1

    def __len__(self) -> int:
        return -(-len(self._rows()) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        rows = self._rows()
        facts: dict[str, object] = {}
        with loop_context(lambda: facts):
            for index, start in enumerate(range(0, len(rows), self.batch_size)):
                indices = np.arange(start, min(start + self.batch_size, len(rows)))
                tags = rows.tags(indices)
                facts.update(epoch=self.epoch, batch=index, tags=tags)
                padded = rows.gather(indices, dict.fromkeys(rows.spec, 0))
                yield Batch(padded, tags, self.epoch, index)
        self.epoch = self.fixed_epoch or self.epoch + 1

    def _rows(self) -> Rows:
        rows = self.dataset._epoch(self.epoch)
        if isinstance(rows, Stream):
            raise ToolkitValueError(f"Dataset {self.dataset.name!r} is a stream.")
        return rows
