"""Datasets one after another."""

from collections.abc import Mapping, Sequence
from typing import Any

from toolkit._errors import ToolkitTypeError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Spec
from toolkit.datasets._core._rows import Rows, Stream
from toolkit.datasets._core._views import Chained
from toolkit.datasets._dataset import Dataset, DatasetLike
from toolkit.datasets._order import Order
from toolkit.datasets._wrappers._mixing import chain
from toolkit.datasets._wrappers._wrapper import Wrapper


class ConcatDataset(Wrapper):
    """Each dataset's epoch in turn, in that dataset's own order.

    Args:
        datasets: A list of datasets with the same keys and types.
    """

    datasets: Sequence[Dataset]

    def __init__(self, datasets: Sequence[DatasetLike], **options: Any) -> None:
        super().__init__(**options)
        if isinstance(datasets, Mapping | str | Dataset) or not datasets:
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: datasets must be a list of one or more datasets; "
                f"found {datasets!r}."
            )
        self._require_default_order("Order each dataset, or mix them with CombinedDataset.")
        self._warn_of_own_order("set it on each of the datasets, or use CombinedDataset")
        self._children = {
            f"datasets[{number}]": self._build_child(f"datasets[{number}]", child)
            for number, child in enumerate(datasets)
        }
        self.datasets = list(self._children.values())
        self.spec = self._shared_spec = self._agree()

    def _agree(self) -> dict[str, Spec]:
        specs = {label: child.spec for label, child in self._children.items()}
        first = self.datasets[0].spec
        for label, spec in specs.items():
            if odd := sorted(spec.keys() ^ first.keys()):
                raise DataError(
                    f"expected the keys {list(first)} of 'datasets[0]' in {label!r} too, found "
                    f"{list(spec)}. CombinedDataset can mix datasets with different keys.",
                    dataset=self.name,
                    key=odd[0],
                )
        return {
            key: self._common_spec(key, {label: spec[key] for label, spec in specs.items()})
            for key in first
        }

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        handed = order.handed_down(shard=False)
        parts = [child._stored_rows(epoch, handed) for child in self.datasets]
        return Chained(parts, self._shared_spec)

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        handed = order.handed_down(shard=True)
        return chain([child._epoch(epoch, handed) for child in self.datasets], self._shared_spec)
