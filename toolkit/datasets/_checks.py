"""Descriptive assertions: does a sequence fit its spec, and do two specs agree?"""

import functools
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from toolkit.datasets._bytes import FilePath
from toolkit.datasets._errors import DataError
from toolkit.datasets._spec import TEXT_KINDS, Array, Spec

Origin = Literal["source", "map_seq", "map_seq_stream", "writer"]
_Fail = Callable[..., DataError]


class _Wording(NamedTuple):
    found: str
    advice: str


_DECLARE_OUTPUTS = "Fix the function, or declare what it returns in map_outputs."
_WORDINGS: dict[Origin, _Wording] = {
    "source": _Wording("the source gave", "Fix the data, or the spec that describes it."),
    "map_seq": _Wording("map_seq returned", _DECLARE_OUTPUTS),
    "map_seq_stream": _Wording("map_seq_stream yielded", _DECLARE_OUTPUTS),
    "writer": _Wording("the writer was given", "Every sequence of a file must fit its spec."),
}


def check_seq(
    arrays: object,
    spec: Mapping[str, Spec],
    *,
    dataset: str | None,
    tag: str,
    origin: Origin,
    file: FilePath | None = None,
) -> dict[str, Array]:
    """Return `arrays` as NumPy arrays that fit `spec`, or raise a `DataError` that says why not.

    An array's dtype is never changed; Python's numbers and lists, which have none, take the
    spec's. The result may share memory with `arrays`.
    """
    fail = functools.partial(_mismatch, origin, dataset=dataset, file=file, tag=tag)
    given = _as_mapping(arrays, fail)
    if given.keys() != spec.keys():
        odd = next(key for key in (*spec, *given) if key not in spec or key not in given)
        fault = "missing" if odd in spec else "unexpected"
        raise fail(f"{fault} key: expected the keys {list(spec)}", list(given), key=odd)
    checked = {}
    for key, wanted in spec.items():
        array = checked[key] = _as_array(given[key], wanted.dtype, key, fail)
        if fault_and_found := _misfit(array, wanted):
            raise fail(*fault_and_found, key=key)
    return checked


def infer_spec(
    arrays: object, *, dataset: str | None, tag: str, origin: Origin, file: FilePath | None = None
) -> dict[str, Spec]:
    """Take dtypes and shapes from one sequence, with axis 0 as time."""
    fail = functools.partial(_mismatch, origin, dataset=dataset, file=file, tag=tag)
    given = _as_mapping(arrays, fail)
    if not given or not all(isinstance(key, str) for key in given):
        raise fail("expected one or more keys, each a string", f"the keys {list(given)}")
    found = {key: _as_array(value, None, key, fail) for key, value in given.items()}
    return {
        key: Spec(array.dtype, (None, *array.shape[1:]) if array.ndim else ())
        for key, array in found.items()
    }


def spec_difference(first: Spec, other: Spec) -> str | None:
    """Say how two specs of one key disagree, if they do. Unknown classes agree with any."""
    if first.dtype != other.dtype:
        return f"dtype {first.dtype} against {other.dtype}"
    if first.shape != other.shape:
        return f"shape {first.shape} against {other.shape}"
    if first.num_classes and other.num_classes and first.num_classes != other.num_classes:
        return f"{first.num_classes} classes against {other.num_classes}"
    return None


def _mismatch(origin: Origin, expected: str, found: object, **where: Any) -> DataError:
    wording = _WORDINGS[origin]
    return DataError(f"{expected}, but {wording.found} {found}. {wording.advice}", **where)


def _as_mapping(arrays: object, fail: _Fail) -> Mapping[str, Any]:
    if not isinstance(arrays, Mapping):
        found = "None" if arrays is None else f"a {type(arrays).__name__}"
        raise fail("expected a mapping from key to array", found)
    return arrays


def _as_array(value: Any, dtype: np.dtype[Any] | None, key: str, fail: _Fail) -> Array:
    if isinstance(value, str | bytes):
        return np.array(value, object)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # Ragged lists; tensors with gradients.
        found = f"a {type(value).__name__} that NumPy cannot convert ({error})"
        raise fail("expected an array", found, key=key) from error
    if array.dtype.kind in TEXT_KINDS:
        array = array.astype(object, copy=False)
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise fail("expected numbers or text", reprlib.repr(item), key=key)
        return array
    if dtype is not None and not hasattr(value, "dtype"):
        return _adopt_dtype(array, dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _adopt_dtype(array: Array, dtype: np.dtype[Any]) -> Array:
    """Give Python's numbers `dtype`, unless that would change them by more than rounding."""
    if not array.size or (dtype.kind in "fc" and array.dtype.kind in "iuf"):
        return array.astype(dtype)
    if dtype.kind in "iu" and array.dtype.kind in "iu":
        converted = array.astype(dtype)
        if np.array_equal(converted, array):
            return converted
    return array


def _misfit(array: Array, spec: Spec) -> tuple[str, str] | None:
    """Return what was expected and what was found, if they differ."""
    if array.ndim != len(spec.shape):
        expected = f"wrong rank: expected rank {len(spec.shape)} with shape {spec.shape}"
        return expected, f"rank {array.ndim} with shape {array.shape}"
    if array.dtype != spec.dtype:
        return f"wrong dtype: expected {_dtype_name(spec.dtype)}", _dtype_name(array.dtype)
    for axis, (size, found) in enumerate(zip(spec.shape, array.shape, strict=True)):
        if size is not None and size != found:
            expected = f"wrong dimension: expected {size} on axis {axis} of shape {spec.shape}"
            return expected, f"{found} in shape {array.shape}"
    classes = spec.num_classes
    if classes is not None and array.size and (array.min() < 0 or int(array.max()) >= classes):
        flat = array.ravel().astype(np.int64)
        at = int(np.argmax((flat < 0) | (flat >= classes)))
        expected = f"label out of range: expected 0 to {classes - 1} (num_classes={classes})"
        return expected, f"{array.flat[at]} at position {at}"
    return None


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "text" if dtype.kind == "O" else dtype.name
