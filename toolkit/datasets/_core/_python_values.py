"""Text, bytes and structures such as chat messages, which a user's function wants as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._base._spec import Array


class PythonValues(np.ndarray[Any, np.dtype[np.object_]]):
    """An array of objects that reaches a `map_seq` as its `tolist()`."""


class _Text(str):
    """Text from other sources is an array without axes. Code written for that works on this."""

    __slots__ = ()

    def item(self) -> str:
        return str(self)


def as_objects(values: Sequence[object]) -> Array:
    """Return one element for each value, where `np.array` would take lists apart."""
    return np.fromiter(values, object, len(values))


def for_function(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Return a sequence's keys as a `map_seq` gets them."""
    return {key: _plain(value) for key, value in arrays.items()}


def _plain(array: Array) -> object:
    if not isinstance(array, PythonValues):
        return array
    value = array.tolist()
    return _Text(value) if isinstance(value, str) else value
