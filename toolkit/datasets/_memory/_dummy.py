"""Counting patterns, for tests."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._options import whole_number
from toolkit.datasets._base._spec import Array
from toolkit.datasets._core._rows import Fingerprint
from toolkit.datasets._memory._dims import OutputDim, declared_dims
from toolkit.datasets._memory._generating import GeneratingDataset


class DummyDataset(GeneratingDataset):
    """A counter that starts at the sequence's index and runs through "data", then "classes".

    Args:
        input_dim: The feature dimension of "data".
        output_dim: The number of classes.
        num_seqs: Sequences per epoch; may be infinite.
        seq_len: Frames per sequence.
        input_max_value: Features are the counter modulo this, shifted and then scaled.
        input_shift: By default, minus half of `input_max_value`.
        input_scale: By default, one over `input_max_value`.
    """

    input_max_value: float
    input_shift: float
    input_scale: float

    def __init__(
        self,
        input_dim: int | None,
        output_dim: OutputDim,
        num_seqs: int | float | None,
        seq_len: int | Mapping[str, int] = 2,
        input_max_value: float = 10.0,
        input_shift: float | None = None,
        input_scale: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(input_dim, output_dim, num_seqs, **options)
        if not input_max_value > 0:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: input_max_value must be above 0; found {input_max_value}."
            )
        self.input_max_value = input_max_value
        self.input_shift = -input_max_value / 2 if input_shift is None else input_shift
        self.input_scale = 1 / input_max_value if input_scale is None else input_scale
        dims = declared_dims(input_dim, output_dim, dataset=self.name)
        self._dims = {key: dims[key] for key in sorted(dims, key=lambda key: key != "data")}
        lengths = seq_len if isinstance(seq_len, Mapping) else dict.fromkeys(dims, seq_len)
        self._require_keys("seq_len", list(lengths))
        self._lengths = {
            key: whole_number(length, "seq_len", dataset=self.name)
            for key, length in lengths.items()
        }

    def generate_seq(self, seq_idx: int) -> dict[str, Array]:  # type: ignore[override]
        arrays, start = {}, seq_idx
        for key, (size, ndim) in self._dims.items():
            shape = (self._lengths[key], size)[:ndim]
            counter = np.arange(start, start + np.prod(shape)).reshape(shape)
            start += counter.size
            values = counter % size if ndim == 1 else self._features(counter)
            arrays[key] = values.astype(self._generated_spec[key].dtype)
        return arrays

    def _features(self, counter: Array) -> Array:
        return (counter % self.input_max_value + self.input_shift) * self.input_scale

    def _known_lengths(self, key: str) -> Array:
        return np.full(self.num_seqs or 0, self._lengths[key])

    def _data_fingerprint(self) -> Fingerprint:
        return {**super()._data_fingerprint(), "seq_len": str(self._lengths)}

    def _require_keys(self, option: str, keys: Sequence[str]) -> None:
        if sorted(keys) != sorted(self._dims):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: expected {option} to have the keys {list(self._dims)} of "
                f"output_dim, found {list(keys)}."
            )


class DummyDatasetMultipleDataKeys(DummyDataset):
    """A counter like `DummyDataset`'s through any keys, in float64 and int64.

    Args:
        output_dim: Key -> [number of classes, 1] or [feature dimension, 2].
        num_seqs: Sequences per epoch; may be infinite.
        seq_len: Frames per sequence: one number (by default 20), or one per key.
        data_keys: The order in which the counter runs through the keys. By default "data", then
            the others as in `output_dim`.
    """

    def __init__(
        self,
        output_dim: Mapping[str, int | Sequence[int]],
        num_seqs: int | float | None,
        seq_len: int | Mapping[str, int] | None = None,
        *,
        data_keys: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(None, output_dim, num_seqs, 20 if seq_len is None else seq_len, **options)
        if data_keys is not None:
            self._require_keys("data_keys", data_keys)
            self._dims = {key: self._dims[key] for key in data_keys}
        self.spec = {
            key: dims.spec(dense="float64", sparse="int64") for key, dims in self._dims.items()
        }
