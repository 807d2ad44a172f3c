"""What a batch is padded with, and up to which sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._loading._options import (
    PerKey,
    check_keys,
    for_time_keys,
    optional_number,
    per_key,
)
from toolkit.datasets._rows import Padded
from toolkit.datasets._spec import Indices, Spec

Multiples = int | Sequence[PerKey] | Mapping[str, PerKey]
Size = TypeVar("Size", int, Indices)


@dataclass(frozen=True)
class PadOptions:
    values: Any
    rows: int
    time: PerKey | None

    @classmethod
    def read(cls, values: Any, multiples: Multiples | None) -> "PadOptions":
        rows: Any
        time: Any
        if isinstance(multiples, Mapping) and set(multiples) <= {"rows", "time"}:
            rows, time = multiples.get("rows"), multiples.get("time")
        elif isinstance(multiples, list | tuple) and len(multiples) == 2:
            rows, time = multiples
        elif isinstance(multiples, Mapping | Sequence):
            raise ToolkitValueError(
                'Loader: expected a number, (rows, time) or {"rows": ..., "time": ...} as '
                f"pad_to_multiple, found {multiples!r}. The time may be given for each key."
            )
        else:
            rows = time = multiples
        rows = optional_number("pad_to_multiple", rows) or 1
        return cls(values, rows, per_key("pad_to_multiple", time))


class Padding:
    """The options applied to a dataset's keys."""

    def __init__(self, options: PadOptions, spec: Mapping[str, Spec]) -> None:
        given = options.values
        if not isinstance(given, Mapping):
            given = {key: given for key in spec if given is not None and not _is_text(spec[key])}
        check_keys("pad_values", given, spec)
        self.values = {key: _pad_value(key, spec[key], given.get(key)) for key in spec}
        self.rows = options.rows
        has_time = any(key.has_time for key in spec.values())
        self.time = for_time_keys("pad_to_multiple", options.time if has_time else None, spec)

    def enlarge(self, keys: dict[str, Padded]) -> dict[str, Padded]:
        """Pad up to the multiples. Rows that are added have a length of 0."""
        if self.rows == 1 and not self.time:
            return keys
        return {key: self._enlarge(key, padded) for key, padded in keys.items()}

    def _enlarge(self, key: str, padded: Padded) -> Padded:
        values, lengths = padded
        shape = [round_up(len(values), self.rows), *values.shape[1:]]
        if key in self.time:
            shape[1] = round_up(shape[1], self.time[key])
        if tuple(shape) == values.shape:
            return padded
        larger = np.full(shape, self.values[key], values.dtype)
        larger[tuple(slice(size) for size in values.shape)] = values
        return Padded(larger, np.pad(lengths, (0, shape[0] - len(lengths))))


def round_up(size: Size, multiple: int) -> Size:
    return -(-size // multiple) * multiple


def _is_text(spec: Spec) -> bool:
    return spec.dtype.kind == "O"


def _pad_value(key: str, spec: Spec, value: Any) -> Any:
    if value is None:
        return "" if _is_text(spec) else 0
    if not _is_text(spec) and not _fits(value, spec.dtype):
        raise ToolkitValueError(
            f"Loader: the pad value {value!r} does not fit the key {key!r}, which is {spec.dtype}. "
            "Give pad_values a value for each key that fits it, or store the key in a wider type."
        )
    return value


def _fits(value: Any, dtype: np.dtype[Any]) -> bool:
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        stored = number.astype(dtype)
    if dtype.kind in "biu":
        return bool(stored.item() == number.item())
    return bool(np.isfinite(stored) == np.isfinite(number))
