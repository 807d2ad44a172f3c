"""What a `map_seq` returns for one batch, with as little work for each sequence as can be."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from toolkit.datasets._base._spec import Array, Spec
from toolkit.datasets._core._checks import labels_fit
from toolkit.datasets._core._rows import Padded, fill_padding, pad

_SHORT_BYTES = 8192


class Results:
    """Arrays of numbers, held as bytes: the quickest copy, and a function may reuse its arrays.

    Types and shapes are checked for each sequence, and labels once for all.
    """

    def __init__(self, spec: Mapping[str, Spec]) -> None:
        self._spec = spec
        # With a time axis, only the sizes after the first are compared.
        self._rules = [
            (key, one.dtype, len(one.shape), int(one.has_time), _frame_shape(one))
            for key, one in spec.items()
        ]
        self._pieces: list[bytes] = []  # Sequence by sequence, and within each key by key.

    @staticmethod
    def can_hold(spec: Mapping[str, Spec]) -> bool:
        return not any(one.dtype.hasobject or 0 in one.shape for one in spec.values())

    def add_if_plain(self, result: object) -> bool:
        """Add a dict of arrays that fit as they are. Return False if it takes a closer look."""
        rules, pieces = self._rules, self._pieces
        if type(result) is not dict or len(result) != len(rules):
            return False
        for key, dtype, rank, first, sizes in rules:
            array = result.get(key)
            if (
                type(array) is not np.ndarray
                or array.dtype != dtype
                or array.ndim != rank
                or (sizes and array.shape[first:] != sizes)
            ):
                del pieces[len(pieces) - len(pieces) % len(rules) :]
                return False
            pieces.append(array.tobytes())
        return True

    def add_checked(self, arrays: Mapping[str, Array]) -> None:
        self._pieces += [arrays[key].tobytes() for key in self._spec]

    def labels_fit(self) -> bool:
        return all(
            labels_fit(np.frombuffer(b"".join(self._pieces_of(key)), spec.dtype), spec)
            for key, spec in self._spec.items()
            if spec.num_classes
        )

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for arrays in zip(*map(self._arrays_of, self._spec), strict=True):
            yield dict(zip(self._spec, arrays, strict=True))

    def padded(self, key: str, value: Any) -> Padded:
        spec, pieces = self._spec[key], self._pieces_of(key)
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        if not 0 < (most := sizes.item(sizes.argmax())) <= _SHORT_BYTES:
            return pad(self._arrays_of(key), spec, value)
        frame_shape = _frame_shape(spec)
        frame_bytes = math.prod(frame_shape) * spec.dtype.itemsize
        shape = (most // frame_bytes, *frame_shape) if spec.has_time else frame_shape
        # As strings of one width, all rows are copied and padded with zeros in one call.
        rows = np.fromiter(pieces, f"S{most}", len(pieces))
        values, lengths = np.ndarray((len(rows), *shape), spec.dtype, rows), sizes // frame_bytes
        if spec.has_time and value != 0:
            fill_padding(values, lengths, value)
        return Padded(values, lengths)

    def _arrays_of(self, key: str) -> list[Array]:
        dtype, shape = self._spec[key].dtype, [size or -1 for size in self._spec[key].shape]
        return [np.frombuffer(piece, dtype).reshape(shape) for piece in self._pieces_of(key)]

    def _pieces_of(self, key: str) -> list[bytes]:
        return self._pieces[list(self._spec).index(key) :: len(self._spec)]


def _frame_shape(spec: Spec) -> tuple[Any, ...]:
    return spec.shape[spec.has_time :]
