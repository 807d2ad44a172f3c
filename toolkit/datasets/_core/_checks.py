"""Descriptive assertions: does a sequence fit its spec, and can two sources share one?"""

import copy
import dataclasses
import functools
import itertools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import (
    TEXT_KINDS,
    Array,
    PythonValues,
    Spec,
    as_objects,
    as_python_value,
)
from toolkit.datasets._bytes._paths import FilePath

Origin = Literal["source", "map_seq", "map_seq_stream", "writer"]
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_Fail = Callable[..., DataError]


_DECLARE_OUTPUTS = "Fix the function, or declare what it returns in map_outputs."
# What a message says before the thing that was found, and its advice.
_WORDINGS: dict[Origin, tuple[str, str]] = {
    "source": ("the source gave", "Fix the data, or the spec that describes it."),
    "map_seq": ("map_seq returned", _DECLARE_OUTPUTS),
    "map_seq_stream": ("map_seq_stream yielded", _DECLARE_OUTPUTS),
    "writer": ("the writer was given", "Every sequence of a file must fit its spec."),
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
        array = checked[key] = _as_array(given[key], wanted, key, fail)
        if fault_and_found := _misfit(array, wanted):
            raise fail(*fault_and_found, key=key)
    return checked


def shape_rules(spec: Mapping[str, Spec]) -> list[tuple[str, Spec, int, int, tuple[Any, ...]]]:
    """Return each key with its spec, its rank, its first axis of fixed size, and those sizes."""
    return [
        (key, one, len(one.shape), int(one.has_time), one.shape[one.has_time :])
        for key, one in spec.items()
    ]


class PlainCopier:
    """`check_seq` and `owned` for the common case, quickly: a dict of arrays of numbers."""

    def __init__(self, spec: Mapping[str, Spec]) -> None:
        self._has_objects = any(one.dtype.hasobject for one in spec.values())
        self._rules = shape_rules(spec)

    def copy(self, arrays: object) -> dict[str, Array] | None:
        """Return copies if `arrays` fit as they are, and None if that takes a closer look."""
        if type(arrays) is not dict or len(arrays) != len(self._rules) or self._has_objects:
            return None
        copies = {}
        for key, spec, rank, first, sizes in self._rules:
            array = arrays.get(key)
            if type(array) is not np.ndarray or array.dtype != spec.dtype or array.ndim != rank:
                return None
            copies[key] = array = array.copy()
            if (sizes and array.shape[first:] != sizes) or (
                spec.num_classes and not labels_fit(array, spec)
            ):
                return None
        return copies


def owned(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return copies, since a user's code may keep what it returned, or return one array twice."""
    return {
        key: copy.deepcopy(array) if type(array) is PythonValues else array.copy()
        for key, array in arrays.items()
    }


def labels_fit(labels: Array, spec: Spec) -> bool:
    """Whether each value, in an array of any shape, is one of the classes or is to be ignored."""
    if spec.num_classes is None or not labels.size:
        return True
    # One pass tests both bounds: read as unsigned, a negative label is a huge one.
    unsigned = labels.view(_UNSIGNED[labels.itemsize])
    limit = min(spec.num_classes, 1 << (8 * labels.itemsize - (labels.dtype.kind == "i")))
    if unsigned.item(unsigned.argmax()) < limit:
        return True
    return bool(spec.ignore_labels) and not _bad_labels(labels, spec).any()


def check_labels(labels: Array, spec: Spec, key: str) -> None:
    """Raise unless `labels_fit`. The caller adds the dataset and the tag, with `blame`."""
    if not labels_fit(labels, spec):
        raise _mismatch("source", *_label_fault(labels, spec), key=key)


def empty_lists(arrays: object) -> set[str]:
    """Return the keys whose value is `[]` or None, which says nothing of a dtype or a shape."""
    items = arrays.items() if isinstance(arrays, Mapping) else ()
    return {
        key for key, value in items if isinstance(value, list | tuple | range | None) and not value
    }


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
    """Say how two specs of one key disagree, if they do.

    Unknown classes agree with any, and named ones are left to `merge_classes`.
    """
    if first.dtype != other.dtype:
        return f"dtype {first.dtype} against {other.dtype}"
    if first.shape != other.shape:
        return f"shape {first.shape} against {other.shape}"
    counts = first.num_classes, other.num_classes
    if all(counts) and counts[0] != counts[1] and not (first.labels and other.labels):
        return f"{first.num_classes} classes against {other.num_classes}"
    return None


def _mismatch(origin: Origin, expected: str, found: object, **where: Any) -> DataError:
    gave, advice = _WORDINGS[origin]
    return DataError(f"{expected}, but {gave} {found}. {advice}", **where)


def _as_mapping(arrays: object, fail: _Fail) -> Mapping[str, Any]:
    if not isinstance(arrays, Mapping):
        found = "None" if arrays is None else f"a {type(arrays).__name__}"
        raise fail("expected a mapping from key to array", found)
    return arrays


def _as_array(value: Any, wanted: Spec | None, key: str, fail: _Fail) -> Array:
    if wanted is not None and wanted.labels and wanted.num_classes and _is_text(value):
        names = np.asarray(value, object)
        if None in (numbers := list(map(wanted._number_of, names.flat))):
            raise fail(*wanted._unknown_class(names.flat[numbers.index(None)]), key=key)
        return np.array(numbers, wanted.dtype).reshape(names.shape)
    if isinstance(value, str | bytes):
        return np.array(value, object)
    if value is None and (wanted is None or wanted.dtype.hasobject):  # A missing value.
        return np.array(None).view(PythonValues)
    if (structure := _as_structure(value, wanted)) is not None:
        return structure
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # Ragged lists; tensors with gradients.
        found = f"a {type(value).__name__} that NumPy cannot convert ({error})"
        raise fail("expected an array", found, key=key) from error
    wants_floats = array.dtype.hasobject and wanted is not None and wanted.dtype.kind == "f"
    if wanted and wants_floats and all(isinstance(item, Real | None) for item in array.flat):
        return array.astype(wanted.dtype)  # None becomes NaN.
    if array.dtype.kind in TEXT_KINDS:
        array = array.astype(object, copy=False)
        if isinstance(value, list | tuple):  # NumPy's own text drops zero bytes at the end.
            exact = np.array(value, object)
            array = exact if all(isinstance(item, str | bytes) for item in exact.flat) else array
        for item in array.flat:
            if item is None and wanted is not None and not wanted.dtype.hasobject:
                found = "None (a Spec with a float dtype reads that as NaN)"
                raise fail(f"expected {wanted.dtype}", found, key=key)
            if not isinstance(item, str | bytes | None):
                raise fail("expected numbers or text", reprlib.repr(item), key=key)
        return array
    if wanted is not None and not hasattr(value, "dtype"):
        if array.shape == (0,) and wanted.has_time:
            return np.empty([size or 0 for size in wanted.shape], wanted.dtype)
        return _adopt_dtype(array, wanted.dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_text(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0 and isinstance(value.flat[0], str)
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, str)


def _as_structure(value: object, wanted: Spec | None) -> Array | None:
    """Hold a dict, or a list of dicts such as chat messages, without taking it apart."""
    if isinstance(value, PythonValues):
        return value
    if isinstance(value, dict):
        return as_python_value(value)
    if not isinstance(value, list):
        return None
    holds_objects = wanted is not None and wanted.dtype.hasobject and wanted.shape == (None,)
    if (value and isinstance(value[0], dict)) or (
        holds_objects and any(isinstance(item, dict | list) for item in value)
    ):
        return as_objects(value).view(PythonValues)
    return None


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
    if array.ndim != len(spec.shape):
        expected = f"wrong rank: expected rank {len(spec.shape)} with shape {spec.shape}"
        return expected, f"rank {array.ndim} with shape {array.shape}"
    if array.dtype != spec.dtype:
        return f"wrong dtype: expected {_dtype_name(spec.dtype)}", _dtype_name(array.dtype)
    for axis, (size, found) in enumerate(zip(spec.shape, array.shape, strict=True)):
        if size is not None and size != found:
            expected = f"wrong dimension: expected {size} on axis {axis} of shape {spec.shape}"
            return expected, f"{found} in shape {array.shape}"
    return None if labels_fit(array, spec) else _label_fault(array, spec)


def _label_fault(labels: Array, spec: Spec) -> tuple[str, str]:
    at, classes = int(_bad_labels(labels, spec).argmax()), spec.num_classes or 0
    label = int(labels.flat[at])
    expected = f"label out of range: expected 0 to {classes - 1} (num_classes={classes})"
    allow = f"ignore_labels={[*spec.ignore_labels, label]}"
    return expected, f"{label} at position {at} (if that marks frames to skip, set {allow})"


def _bad_labels(labels: Array, spec: Spec) -> Array:
    flat = labels.ravel().astype(np.int64)
    bad: Array = (flat < 0) | (flat >= (spec.num_classes or 0))
    for label in spec.ignore_labels:
        bad &= flat != label
    return bad


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "text" if dtype.kind == "O" else dtype.name


def merge_classes(
    specs: Sequence[Spec], *, sources: Sequence[str], key: str
) -> tuple[Spec, list[Array | None]]:
    """Return a spec with the classes of all `specs`, in the order in which they first appear.

    With it comes each source's table for `renumber`, or None where its numbers stay.
    """
    spec = max(specs, key=lambda each: (bool(each.num_classes), bool(each.labels)))
    namings = dict.fromkeys(each.labels for each in specs if each.labels and each.num_classes)
    if len(namings) < 2:
        return spec, [None] * len(specs)
    names = list(dict.fromkeys(itertools.chain(*namings)))
    for source, own in zip(sources, specs, strict=True):
        if not own.labels or len(set(own.labels)) < len(own.labels):
            found = "gives two classes one name" if own.labels else "does not name them"
            raise DataError(
                f"the sources name their classes differently, so these are matched by name, but "
                f"{source!r} {found}. Give it a Spec with labels that differ.",
                key=key,
            )
    if len(names) - 1 > (1 if spec.dtype.kind == "b" else np.iinfo(spec.dtype).max):
        raise DataError(
            f"the sources have {len(names)} classes together, which {spec.dtype} cannot number. "
            "Give them a wider dtype.",
            key=key,
        )
    numbers = {name: number for number, name in enumerate(names)}
    tables = [np.array([numbers[name] for name in own.labels or ()]) for own in specs]
    return dataclasses.replace(spec, num_classes=len(names), labels=tuple(names)), [
        None if np.array_equal(table, np.arange(len(table))) else table for table in tables
    ]


def renumber(labels: Array, table: Array) -> Array:
    """Return each class's new number. Other values, such as -100, stay."""
    numbers = labels.astype(np.int64)
    is_class = (numbers >= 0) & (numbers < len(table))
    return np.where(is_class, table.take(numbers, mode="clip"), numbers).astype(labels.dtype)
