"""What an Arrow array holds, and where."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit._extras import lazily
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Indices

pa = lazily("pyarrow", purpose="TableDataset")

# JSON's objects and mixed values are stored as text, in a struct with this one field. Arrow's own
# structs would give every object the keys of all the others.
JSON_FIELD = "toolkit.json"
# In a table that was made from a text file: where each row starts.
LINE_COLUMN = "toolkit.line"
MOST_AXES = 30  # NumPy before version 2 has 32, and a batch takes one.
_NOTES = b"toolkit.notes"

# Makes the error for a row of one column.
Fail = Callable[[int, str], DataError]


def with_notes(batch: Any, **notes: object) -> Any:
    """Attach what a reader has found out about its file."""
    return batch.replace_schema_metadata({_NOTES: json.dumps(notes)})


def notes_of(table: Any) -> dict[str, Any]:
    return dict(json.loads((table.schema.metadata or {}).get(_NOTES, "{}")))


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(from_json, value))
    return value and json.loads(value[JSON_FIELD])


def no_such_column(wanted: str, names: Sequence[str]) -> str:
    names = [name for name in names if name != LINE_COLUMN]
    return f"there is no such column; there are {names!s:.500}.{did_you_mean(wanted, names)}"


class Kind(NamedTuple):
    """A type, without the differences that no reader sees, such as the width of list offsets.

    Attributes:
        depth: How many lists are nested.
        leaf: What the innermost holds: a NumPy dtype's name, "text", "bytes", "structures",
            "mixed values", or Arrow's name for anything else. None without values to tell.
    """

    depth: int
    leaf: str | None

    @property
    def is_numeric(self) -> bool:
        return self.leaf is not None and self.leaf.rstrip("0123456789") in _NUMBERS

    def __str__(self) -> str:
        return "lists of " * self.depth + (self.leaf or "nothing")


_NUMBERS = ("int", "uint", "float", "bool")
_LEAVES = {
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
    "null": None,
    **dict.fromkeys(["string", "large_string", "string_view"], "text"),
    **dict.fromkeys(["binary", "large_binary", "binary_view", "fixed_size_binary"], "bytes"),
    **dict.fromkeys(["struct", "map"], "structures"),
}


def kind_of(type_: Any) -> Kind:
    depth = 0
    while True:
        if isinstance(type_, pa.FixedShapeTensorType):
            type_, depth = type_.value_type, depth + len(type_.shape)
        elif isinstance(type_, pa.BaseExtensionType):
            type_ = type_.storage_type
        elif pa.types.is_dictionary(type_):
            type_ = type_.value_type
        elif type(type_) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType):
            type_, depth = type_.value_type, depth + 1
        else:
            name = str(type_).partition("<")[0].partition("[")[0]
            return Kind(depth, _LEAVES.get(name, name))


def common_kind(first: Kind, other: Kind) -> Kind:
    """Return the kind that holds both. Whether floats hold their integers is left to the caller."""
    for vague, exact in (first, other), (other, first):
        if vague == exact or (vague.leaf is None and vague.depth <= exact.depth):
            return exact
    leaves = first.leaf, other.leaf
    are_numbers = first.is_numeric and other.is_numeric and "bool" not in leaves
    if are_numbers and first.depth == other.depth:
        return Kind(first.depth, np.result_type(*leaves).name)
    return Kind(min(first.depth, other.depth, 1), "mixed values")


class Unnested(NamedTuple):
    """An array taken apart.

    Attributes:
        bounds: For each level of lists, from 0: where each list starts in the next level.
        leaf: The values, end to end. This is no copy.
        null_rows: For each level, and last for the leaf: the rows that have a null there.
    """

    bounds: list[Indices]
    leaf: Any
    null_rows: list[Indices]


def unnest(array: Any, depth: int) -> Unnested:
    """Take `depth` levels of lists apart. Raises a `ValueError` if their offsets are damaged."""
    bounds: list[Indices] = []
    null_rows = [np.empty(0, np.int64)] * (depth + 1)
    while True:
        type_ = array.type
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        # A dictionary may hold a null as one of its values, which `null_count` does not see.
        if pa.types.is_dictionary(array.type) and array.dictionary.null_count:
            array = array.dictionary_decode()
        if array.null_count:
            nulls = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
            for level in reversed(bounds):
                nulls = level.searchsorted(nulls, "right") - 1
            null_rows[len(bounds)] = nulls
        if len(bounds) == depth:
            return Unnested(bounds, array, null_rows)
        if not len(array) or pa.types.is_null(array.type):
            bounds.append(np.zeros(len(array) + 1, np.int64))
            array = pa.nulls(0)
            continue
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_fixed_size_list(array.type):
            offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
        else:
            offsets = _offsets(array, len(array.values))
        if isinstance(type_, pa.FixedShapeTensorType):  # Each is stored as one flat list.
            counts = len(array) * np.cumprod([1, *type_.shape])
            bounds += [np.arange(counts[at] + 1) * size for at, size in enumerate(type_.shape)]
        else:
            bounds.append(offsets - offsets[0])
        array = array.values.slice(int(offsets[0]), int(bounds[-1][-1]))


def byte_sizes(array: Any) -> Indices | None:
    """Return the size of each value, if they are plain text or bytes. This checks their offsets."""
    if not len(array) or str(array.type).removeprefix("large_") not in ("string", "binary"):
        return None
    content = array.buffers()[2]
    return np.diff(_offsets(array, content.size if content else 0))


def _offsets(array: Any, limit: int) -> Indices:
    dtype = np.dtype("i8" if str(array.type).startswith("large_") else "i4")
    stored = np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)
    if stored[0] < 0 or stored[-1] > limit or (stored[1:] < stored[:-1]).any():
        raise ValueError("its offsets are out of order")
    return stored.astype(np.int64)
