"""Sequences given in a list."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit._errors import ToolkitTypeError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Indices, Spec, SpecsLike, as_specs
from toolkit.datasets._core._checks import empty_lists, infer_spec
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._items import ItemRows
from toolkit.datasets._memory._dims import Dims, OutputDim, declared_dims


class StaticDataset(Dataset):
    """Sequences that are already in memory.

    Args:
        data: A list with a dict of arrays per sequence.
        target_list: RETURNN's; has no effect, as all keys are alike.
        input_dim: The feature dimension of the key "data".
        output_dim: Key -> [number of classes, 1] or [feature dimension, number of axes].
        spec: The type of each key. By default the first item gives it, with axis 0 as time.
    """

    data: Sequence[Mapping[str, Any]]

    def __init__(
        self,
        data: Sequence[Mapping[str, Any]],
        target_list: Sequence[str] | None = None,
        input_dim: int | None = None,
        output_dim: OutputDim | None = None,
        *,
        spec: SpecsLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if isinstance(data, Mapping | str):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: data must be a list with a dict of arrays per sequence; "
                f"found a {type(data).__name__}."
            )
        if target_list is not None:
            self._warn_no_effect("target_list", "every key is yielded alike")
        self.data = list(data)
        if spec is not None:
            specs = as_specs(spec, who=f"The spec of dataset {self.name!r}")
        elif self.data:
            specs = self._inferred_spec()
        else:
            raise DataError("expected sequences in data, or a spec; found none.", dataset=self.name)
        for key, dims in declared_dims(input_dim, output_dim, dataset=self.name).items():
            specs[key] = self._with_dims(key, specs, dims)
        self._corpus = ItemRows(
            self.data.__getitem__,
            len(self.data),
            dataset=self.name,
            spec=specs,
            known_lengths=self._lengths_at_hand,
            ignore_labels=self._ignore_labels,
        )

    def _inferred_spec(self) -> dict[str, Spec]:
        """Take each key's type from the first sequence where it is not `[]`."""
        specs = infer_spec(self.data[0], dataset=self.name, tag="seq-0", origin="source")
        for key in empty_lists(self.data[0]):
            for index, item in enumerate(self.data):
                if isinstance(item, Mapping) and key in item and key not in empty_lists(item):
                    tag = f"seq-{index}"
                    specs |= infer_spec(
                        {key: item[key]}, dataset=self.name, tag=tag, origin="source"
                    )
                    break
        return specs

    def _with_dims(self, key: str, specs: Mapping[str, Spec], dims: Dims) -> Spec:
        spec = specs.get(key)
        shape = spec.shape if spec else ()
        if not spec or len(shape) != dims.ndim or (dims.ndim > 1 and shape[-1] != dims.size):
            found = f"the shape {shape}" if spec else f"only the keys {list(specs)}"
            raise DataError(
                f"input_dim or output_dim declares dimension {dims.size} and rank {dims.ndim}, "
                f"but the data has {found}.",
                dataset=self.name,
                tag="seq-0",
                key=key,
            )
        if dims.ndim > 1 or dims.size < 2 or spec.dtype.kind not in "iu":
            return spec
        return dataclasses.replace(spec, num_classes=dims.size)

    def _lengths_at_hand(self, key: str) -> Indices | None:
        try:
            return np.array([len(item[key]) for item in self.data], np.int64)
        except (KeyError, TypeError, IndexError):  # Reading the item will say what is wrong.
            return None
