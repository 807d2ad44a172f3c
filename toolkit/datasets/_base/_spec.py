"""A sequence, the type of each of its keys, and values that are no numbers."""

import functools
import reprlib
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Never

import numpy as np
import numpy.typing as npt

from toolkit._errors import ToolkitKeyError, ToolkitTypeError, ToolkitValueError
from toolkit._suggest import close_names, did_you_mean

Array = npt.NDArray[Any]
Indices = npt.NDArray[np.int64]

TEXT_KINDS = "OSUT"
_FIELDS = {"dtype", "shape", "num_classes", "labels", "ignore_labels"}


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """One key's type.

    Args:
        dtype: A NumPy dtype or its name. Text (`str`, `"string"`) has the dtype `object`.
        shape: One sequence's shape. `None` is the time axis, which comes first.
        num_classes: For integer labels: each lies in `range(num_classes)`.
        labels: The name of each class. Where a source gives these names as text, such as a table's
            column, they become their numbers; any other text is an error.
        ignore_labels: Values such as -100 that may occur beside the classes. Two specs that
            differ only in these are equal.
    """

    __module__ = "toolkit.datasets"

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    num_classes: int | None
    labels: tuple[str, ...] | None
    ignore_labels: tuple[int, ...] = field(default=(), compare=False)

    def __init__(
        self,
        dtype: npt.DTypeLike,
        shape: Sequence[int | None],
        num_classes: int | None = None,
        labels: Sequence[str] | None = None,
        ignore_labels: int | Iterable[int] | None = (),
    ) -> None:
        object.__setattr__(self, "dtype", _dtype(dtype))
        object.__setattr__(self, "shape", _shape(shape))
        object.__setattr__(self, "labels", None if labels is None else tuple(labels))
        object.__setattr__(self, "num_classes", self._count_classes(num_classes))
        object.__setattr__(
            self, "ignore_labels", as_labels(ignore_labels, "A Spec's ignore_labels")
        )

    @property
    def has_time(self) -> bool:
        """Whether axis 0 is time. A key without it is stacked in a batch, not padded."""
        return self.shape[:1] == (None,)

    def __repr__(self) -> str:
        dtype = "string" if self.dtype == object else self.dtype.name
        classes = "" if self.num_classes is None else f", num_classes={self.num_classes}"
        labels = "" if self.labels is None else f", labels=<{len(self.labels)} names>"
        return f"Spec({dtype!r}, {self.shape}{classes}{labels})"

    def _number_of(self, name: object) -> int | None:
        return self._numbers.get(name, self._numbers.get(str(name).strip()))

    def _unknown_class(self, name: object) -> tuple[str, str]:
        """Return what was expected and what was found, for a message."""
        close = close_names(name, map(str, self.labels or ()))
        expected = f"expected one of the labels {reprlib.repr(list(self.labels or ()))}"
        return expected, f"{name!r} (is it {close[0]!r}?)" if close else repr(name)

    @functools.cached_property
    def _numbers(self) -> dict[object, int]:
        return {str(name): at for at, name in reversed(list(enumerate(self.labels or ())))}

    def _count_classes(self, given: int | None) -> int | None:
        holds_labels = self.dtype.kind in "iub"
        if given is None:
            return len(self.labels) if self.labels and holds_labels else None
        if not isinstance(given, Integral) or given < 1:
            raise ToolkitValueError(f"A Spec's num_classes must be 1 or more; found {given!r}.")
        if not holds_labels:
            raise ToolkitValueError(
                f"A Spec with num_classes needs an integer dtype; found {self.dtype}. "
                "The size of a dense feature belongs in the shape."
            )
        if self.labels is not None and len(self.labels) != given:
            raise ToolkitValueError(
                f"A Spec with num_classes={given} needs as many labels; found {len(self.labels)}."
            )
        return int(given)


def _dtype(given: npt.DTypeLike) -> np.dtype[Any]:
    try:
        dtype = np.dtype(object if isinstance(given, str) and given == "string" else given)
    except TypeError:
        raise ToolkitTypeError(
            f"A Spec needs a NumPy dtype, such as 'float32' or 'string'; found {given!r}."
        ) from None
    dtype = np.dtype(object) if dtype.kind in TEXT_KINDS else dtype.newbyteorder("=")
    # NumPy compares and computes faster with its own instance of a dtype than with an equal one.
    return np.dtype(dtype.type) if dtype.kind in "biuf" and not dtype.metadata else dtype


def _shape(given: Sequence[int | None]) -> tuple[int | None, ...]:
    if not isinstance(given, Sequence) or not all(
        size is None or (isinstance(size, Integral) and size >= 0) for size in given
    ):
        raise ToolkitValueError(
            f"A Spec's shape is a tuple of sizes, with None for time, as in (None, 80); "
            f"found {given!r}."
        )
    if None in given[1:]:
        raise ToolkitValueError(
            f"Only axis 0 of a Spec's shape can be None (time); found {tuple(given)}. "
            "Move time to the front, and pad or flatten other axes that vary."
        )
    return tuple(None if size is None else int(size) for size in given)


def as_labels(given: int | Iterable[int] | None, who: str) -> tuple[int, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    labels: list[Any] = [] if given is None else list(given) if several else [given]  # type: ignore[arg-type]
    if any(isinstance(label, bool) or not isinstance(label, Integral) for label in labels):
        raise ToolkitTypeError(f"{who} must be whole numbers, as in [-100]; found {given!r}.")
    return tuple(sorted(set(map(int, labels))))


def ignoring(labels: Sequence[int], specs: Mapping[str, Spec]) -> Mapping[str, Spec]:
    """Return `specs`, with `labels` allowed in every key that has classes."""
    return {
        key: replace(spec, ignore_labels=(*spec.ignore_labels, *labels))
        if labels and spec.num_classes
        else spec
        for key, spec in specs.items()
    }


# A YAML file gives a dict of a `Spec`'s arguments in its place.
SpecsLike = Mapping[str, Spec | Mapping[str, Any]]


def as_specs(given: SpecsLike, *, who: str) -> dict[str, Spec]:
    if not isinstance(given, Mapping) or not given:
        raise ToolkitTypeError(f"{who} must map each key to a Spec; found {given!r}.")
    specs = {}
    for key, value in given.items():
        if isinstance(value, Mapping) and {"dtype", "shape"} <= set(value) <= _FIELDS:
            value = Spec(**value)
        if not isinstance(value, Spec):
            raise ToolkitTypeError(
                f"{who} must map each key to a Spec, such as Spec('float32', (None, 80)); "
                f"found {value!r} for {key!r}."
            )
        specs[key] = value
    return specs


class Seq(Mapping[str, Array]):
    """One sequence: a mapping from key to array, with a `tag` that names it."""

    __module__ = "toolkit.datasets"
    __slots__ = ("_arrays", "tag")

    def __init__(self, tag: str, arrays: Mapping[str, Array]) -> None:
        self.tag = tag
        self._arrays = arrays

    def __getitem__(self, key: str) -> Array:
        try:
            return self._arrays[key]
        except KeyError:
            raise ToolkitKeyError(
                f"Sequence {self.tag!r} has no key {key!r}; it has {list(self)}."
                f"{did_you_mean(key, self)}"
            ) from None

    def __setitem__(self, key: str, value: Never) -> Never:
        raise ToolkitTypeError(f"A Seq cannot be assigned to. Return {{**seq, {key!r}: ...}}.")

    def keys(self) -> KeysView[str]:
        return self._arrays.keys()  # `{**seq}` asks for these, and the inherited view is slow.

    def __contains__(self, key: object) -> bool:
        return key in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Seq):
            return NotImplemented
        same_names = self.tag == other.tag and self.keys() == other.keys()
        return same_names and all(np.array_equal(self[key], other[key]) for key in self)

    def __repr__(self) -> str:
        arrays = "".join(f", {key}={describe(value)}" for key, value in self.items())
        return f"Seq({self.tag!r}{arrays})"


def describe(value: object) -> str:
    """Return an array's dtype and shape, as in `float32[12, 80]`."""
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return f"{'string' if value.dtype.kind in TEXT_KINDS else value.dtype}{list(value.shape)}"


class PythonValues(np.ndarray[Any, np.dtype[np.object_]]):
    """Text, bytes or structures such as chat messages, which a `map_seq` gets as `tolist()`."""


class Uneven(PythonValues):
    """One array that no `Spec` describes, such as a picture among others of other widths."""


def unwrapped(seq: Seq) -> Seq:
    """Return a sequence as a user gets it, with the array itself in the place of an `Uneven`."""
    if Uneven not in map(type, seq._arrays.values()):
        return seq
    return Seq(
        seq.tag, {key: one.item() if type(one) is Uneven else one for key, one in seq.items()}
    )


class _Text(str):
    """Text from other sources is an array without axes. Code written for that works on this."""

    __slots__ = ()

    def item(self) -> str:
        return str(self)


def as_objects(values: Sequence[object]) -> Array:
    """Return one element for each value, where `np.array` would take lists apart."""
    return np.fromiter(values, object, len(values))


def as_python_value(value: object) -> Array:
    """Hold any one value in an array without axes."""
    return as_objects([value]).reshape(()).view(PythonValues)


def for_function(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Return a sequence's keys as a `map_seq` gets them."""
    return {key: _plain(value) for key, value in arrays.items()}


def _plain(array: Array) -> object:
    if not isinstance(array, PythonValues):
        return array
    value = array.tolist()
    return _Text(value) if isinstance(value, str) else value
