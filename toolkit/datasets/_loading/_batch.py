"""Several sequences, padded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from toolkit._errors import ToolkitKeyError, ToolkitValueError
from toolkit._extras import require
from toolkit._suggest import did_you_mean


# A dataclass, because Lightning keeps a dataclass's other fields when it converts the tensors.
@dataclass(eq=False, repr=False)
class Batch(Mapping[str, Any]):
    """A mapping from key to padded array, with one row for each sequence. It owns its arrays.

    Attributes:
        lengths: For each key, every row's length. It is 1 for a key without a time axis, and 0 in
            the rows that `pad_to_multiple` adds.
        epoch: The epoch, from 1.
        index: The step in that epoch, from 0.
        complete_frac: The share of the epoch that is done after this step, the same on every rank.
            None in a stream that does not know it.
    """

    __module__ = "toolkit.datasets"

    _arrays: dict[str, Any]
    lengths: dict[str, Any]
    epoch: int
    index: int
    complete_frac: float | None
    _tags: list[str] | Callable[[], list[str]]
    _time_keys: frozenset[str]
    _label_keys: frozenset[str]

    @property
    def tags(self) -> list[str]:
        """The sequences' tags, in the order of the rows."""
        if callable(self._tags):
            self._tags = self._tags()
        return self._tags

    def mask(self, key: str) -> Any:
        """Return a (rows, time) array that is true where `key` holds data, not padding.

        For a key without a time axis it has one value for each row.
        """
        values, lengths = self[key], self.lengths[key]
        timed = key in self._time_keys
        if isinstance(lengths, np.ndarray):
            return np.arange(values.shape[1]) < lengths[:, None] if timed else lengths > 0
        torch = require("torch", purpose="A batch of tensors")
        lengths = lengths.to(values.device) if torch.is_tensor(values) else lengths
        if not timed:
            return lengths > 0
        return torch.arange(values.shape[1], device=lengths.device) < lengths[:, None]

    def to_torch(self, device: Any = None) -> "Batch":
        """Return a batch of tensors on `device`. Labels become int64; lengths stay on the CPU.

        Labels are the integer keys that have `num_classes`, or no axis but time. Text stays as it
        is. On the CPU, a tensor shares its array's memory unless the type changes.
        """
        torch = require("torch", purpose="Batch.to_torch")
        arrays = {
            key: _to_tensor(torch, values, device, is_label=key in self._label_keys)
            for key, values in self._arrays.items()
        }
        lengths = {key: torch.as_tensor(n, device="cpu") for key, n in self.lengths.items()}
        return replace(self, _arrays=arrays, lengths=lengths)

    def to(self, device: Any) -> "Batch":
        """The same as `to_torch`, under the name by which Lightning moves a batch."""
        return self.to_torch(device)

    def as_dict(self) -> dict[str, Any]:
        """Return `{key: array, ..., "lengths": {key: array, ...}}` without text, for `jax.jit`."""
        arrays = {key: values for key, values in self._arrays.items() if not _is_text(values)}
        if "lengths" in arrays:
            raise ToolkitValueError(
                "Batch.as_dict keeps the lengths under 'lengths', and the dataset has a key of "
                "that name. Rename the key, or pass (dict(batch), batch.lengths)."
            )
        return {**arrays, "lengths": {key: self.lengths[key] for key in arrays}}

    def __getitem__(self, key: str) -> Any:
        try:
            return self._arrays[key]
        except KeyError:
            raise ToolkitKeyError(
                f"The batch has no key {key!r}, only {list(self)}.{did_you_mean(key, self)}"
            ) from None

    def __contains__(self, key: object) -> bool:
        return key in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        keys = "".join(f", {key}: {v.dtype}{list(v.shape)}" for key, v in self._arrays.items())
        return f"Batch(epoch={self.epoch}, index={self.index}{keys})"

    def __getstate__(self) -> dict[str, Any]:
        # Tags that are not made yet would take the whole dataset along.
        return {**vars(self), "_tags": self.tags}


def _is_text(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "O"


def _to_tensor(torch: Any, values: Any, device: Any, *, is_label: bool) -> Any:
    if _is_text(values):
        return values
    if isinstance(values, np.ndarray):
        # torch has next to no operations on unsigned types beyond uint8.
        widen = is_label or (values.dtype.kind == "u" and values.itemsize > 1)
        values = torch.from_numpy(values.astype(np.int64, copy=False) if widen else values)
    return values if device is None else values.to(device)
