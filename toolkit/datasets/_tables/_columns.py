"""One column of a table, in any number of chunks, read at random."""

import contextlib
import functools
import itertools
import math
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Array, Indices, Spec, as_objects
from toolkit.datasets._core._rows import Padded
from toolkit.datasets._tables._arrow import (
    JSON_FIELD,
    MOST_AXES,
    Fail,
    Kind,
    byte_sizes,
    common_kind,
    from_json,
    kind_of,
    pa,
    unnest,
)
from toolkit.datasets._text._drawing import count_each
from toolkit.datasets._text._vocabulary import Vocabulary, end_to_end, label_spec

# From this size on, a call for each row costs less than the padding that a run drags along.
_LONG_BYTES = 8192
_CLASS_NUMBER = re.compile(r"\s*(?:(-?\d{1,18})(?:\.0*)?|(true)|false)\s*", re.IGNORECASE)


class TableColumn(ABC):
    """A key's values. The outermost list, if there is one, is the time axis."""

    spec: Spec

    @abstractmethod
    def frames(self, indices: Indices) -> tuple[Array, Indices]:
        """Return some rows end to end, in a new array of the stored dtype, and their lengths."""

    @abstractmethod
    def lengths(self) -> Indices:
        """Return every row's length."""

    def padded(self, indices: Indices, value: object) -> Padded | None:
        """Return a batch in the spec's dtype, if there is a quicker way than padding `frames`."""
        return None

    def sizes(self) -> Indices | None:
        """Return what is known of each row's size without reading any, if anything."""
        return self.lengths() if self.spec.has_time else None


class ArrowData:
    """A column as it is stored. Opening reads its offsets, and its values only if types differ.

    Args:
        used: If only these rows are ever read, nulls in others do not count.

    Attributes:
        firsts: The index of each chunk's first row.
        offsets: For lists: where each row starts among all frames, and where the last ends.
        frame_shape: The shape of a list's items, or None if that differs among them.
        null_rows: For each level of lists, and last for the values: the rows with a null there.
    """

    def __init__(self, arrays: Sequence[Any], fail: Fail, used: Indices | None = None) -> None:
        self.arrays = [array for array in arrays if len(array)]
        if any(array.null_count < len(array) for array in self.arrays):  # Nulls have any type.
            self.arrays = [
                array if array.null_count < len(array) else pa.nulls(len(array))
                for array in self.arrays
            ]
        self.firsts = np.array([0, *itertools.accumulate(map(len, self.arrays))], np.int64)
        self._ends = self.firsts[1:]
        self.fail, self._used = fail, used
        self.kind = self._common_kind()
        self.leaves: list[Any] = []
        self.offsets = np.zeros(self.firsts[-1] + 1 if self.kind.depth else 0, np.int64)
        widths: list[set[int]] = [set() for _ in range(self.kind.depth - 1)]
        null_rows = [[np.empty(0, np.int64)] for _ in range(self.kind.depth + 1)]
        for first, array in zip(self.firsts.tolist(), self.arrays, strict=False):
            try:
                bounds, leaf, nulls = unnest(array, self.kind.depth)
                byte_sizes(leaf)
            except (ValueError, pa.ArrowException) as error:
                raise fail(first, f"the column is damaged from this row on: {error}.") from None
            self.leaves.append(leaf)
            for known, rows in zip(null_rows, nulls, strict=True):
                known += [rows + first] if len(rows) else []
            if bounds:
                self.offsets[first : first + len(array) + 1] = bounds[0] + self.offsets[first]
            for seen, level in zip(widths, map(np.diff, bounds[1:]), strict=True):
                seen.update([int(level.min()), int(level.max())] if len(level) else [])
        self.null_rows: list[Indices] = [np.concatenate(rows) for rows in null_rows]
        if used is not None:
            self.null_rows = [rows[np.isin(rows, used)] for rows in self.null_rows]
        regular = all(len(seen) == 1 for seen in widths)
        self.frame_shape = tuple(min(seen) for seen in widths) if regular else None

    def refuse_nulls(self, levels: slice, why: str) -> None:
        rows = np.unique(np.concatenate([np.empty(0, np.int64), *self.null_rows[levels]]))
        if len(rows):
            raise self.fail(
                int(rows[0]),
                f"expected a value {why}, found a null (in {len(rows)} of {self.firsts[-1]} rows). "
                "Fill or drop those rows, or leave the column out with `columns`.",
            )

    def number_type(self) -> np.dtype[Any] | None:
        """Return the dtype that holds every value exactly, with NaN for a missing one, if any."""
        if not self.kind.is_numeric:
            return None
        dtype, has_nulls = np.dtype(self.kind.leaf), len(self.null_rows[-1]) > 0
        if has_nulls and dtype.kind == "b":
            return None
        if dtype.kind != "f" and not has_nulls:
            return dtype
        leaves = [(leaf, kind_of(leaf.type).leaf or "") for leaf in self.leaves]
        wide = [leaf for leaf, name in leaves if name in ("int64", "uint64")]
        # NumPy's common type of signed and unsigned numbers of 64 bits is a float.
        are_whole = not has_nulls and not any(name.startswith("float") for _, name in leaves)
        if are_whole:
            whole = [leaf for leaf, name in leaves if name]
            return next((np.dtype(one) for one in ("uint64", "int64") if _hold(one, whole)), None)
        if not _hold("float64", wide):
            return None
        return dtype if dtype.kind == "f" else np.dtype("float64")

    def number_classes(self, spec: Spec) -> None:
        """Replace the names of classes by their numbers. Each name is looked up once."""
        coded = [leaf.cast(pa.large_string()).dictionary_encode() for leaf in self.leaves]
        numbers = {name: spec._number_of(name) for one in coded for name in one.dictionary.tolist()}
        if set(numbers.values()) == {None}:  # A CSV file may hold the numbers, read as text too.
            numbers = {name: _as_number(name) for name in numbers}
            if shifted := _shifted_labels(spec):
                numbers = {name: shifted.get(number) for name, number in numbers.items()}
        for at, one in enumerate(coded):
            names = one.dictionary.tolist()
            codes = one.indices.fill_null(len(names)).to_numpy()
            table = [*map(numbers.get, names), 0]
            unknown = np.flatnonzero(np.array([number is None for number in table])[codes])
            for row, code in zip(self._rows_of(at, unknown).tolist(), codes[unknown], strict=True):
                if self._used is None or row in self._used:
                    raise self.fail(row, "{}, found {}.".format(*spec._unknown_class(names[code])))
            self.leaves[at] = pa.array(np.array([number or 0 for number in table], np.int64)[codes])
        self.kind = Kind(self.kind.depth, "int64")

    def _rows_of(self, chunk: int, places: Indices) -> Indices:
        """Return the rows that some places in a chunk's leaf belong to."""
        for level in reversed(unnest(self.arrays[chunk], self.kind.depth).bounds):
            places = level.searchsorted(places, "right") - 1
        rows: Indices = places + self.firsts[chunk]
        return rows

    def find(self, indices: Indices) -> Indices:
        """Return the chunk of each row."""
        return self._ends.searchsorted(indices, "right")

    def first_misfit(self, shape: Sequence[int | None]) -> int | None:
        for first, array in zip(self.firsts.tolist(), self.arrays, strict=False):
            bounds, rows = unnest(array, self.kind.depth).bounds, []
            for depth, size in enumerate(shape):
                odd = np.flatnonzero(np.diff(bounds[depth]) != size)[: int(size is not None)]
                for level in reversed(bounds[:depth]):
                    odd = level.searchsorted(odd, "right") - 1
                rows += odd.tolist()
            if rows:
                return int(first + min(rows))
        return None

    def _common_kind(self) -> Kind:
        kind, previous = Kind(0, None), None
        for first, array in zip(self.firsts.tolist(), self.arrays, strict=False):
            if previous is not None and array.type == previous:
                continue
            previous = array.type
            if (axes := getattr(previous, "permutation", None)) and axes != sorted(axes):
                problem = f"expected tensors in C's order, found the permutation {axes}."
                raise self.fail(first, f"{problem} Save them after np.ascontiguousarray.")
            kind = common_kind(kind, kind_of(previous))
        return kind


class Scalars(TableColumn):
    """One number in each row. They take no more memory than an index of them would."""

    def __init__(self, chunks: ArrowData, spec: Spec) -> None:
        self.spec = spec
        dtype = _stored_type(chunks, spec)
        self._values = np.concatenate([_to_numpy(leaf, dtype) for leaf in chunks.leaves])

    def frames(self, indices: Indices) -> tuple[Array, Indices]:
        return self._values[indices], np.ones(len(indices), np.int64)

    def lengths(self) -> Indices:
        return np.ones(len(self._values), np.int64)


class Numbers(TableColumn):
    """Lists of numbers, copied straight from Arrow's buffers."""

    def __init__(self, chunks: ArrowData, spec: Spec) -> None:
        self.spec = spec
        self._chunks = chunks
        self._frame_shape = tuple(size or 0 for size in spec.shape[1:])
        self._bases = chunks.offsets[chunks.firsts]
        self._dtype = _stored_type(chunks, spec)
        buffers = [_buffer(leaf, self._dtype) for leaf in chunks.leaves]
        self._buffers: list[Any] = [] if any(one is None for one in buffers) else buffers
        self._frame_size: int = math.prod(self._frame_shape)
        self._frame_bytes = self._frame_size * self._dtype.itemsize
        self._mapping: memoryview | None = None
        is_harmless = np.can_cast(self._dtype, spec.dtype) and spec.num_classes is None
        if self._buffers and is_harmless and (shared := _shared_buffer(chunks.leaves)):
            self._mapping, places = shared
            # What to add to a frame's number times its size, for its place in the mapping.
            self._shifts = places - self._bases[:-1] * self._frame_bytes

    def padded(self, indices: Indices, value: object) -> Padded | None:
        """Take all rows in one NumPy call, each as a run of bytes as long as the longest."""
        if self._mapping is None or not self.spec.has_time:
            return None
        offsets = self._chunks.offsets
        starts = offsets[indices]
        lengths = offsets[indices + 1] - starts
        shortest, longest = lengths.item(lengths.argmin()), lengths.item(lengths.argmax())
        if not 0 < (size := longest * self._frame_bytes) <= _LONG_BYTES:
            return None
        starts *= self._frame_bytes
        starts += self._shifts[self._chunks.find(indices)]
        count = len(self._mapping) - size + 1
        if starts.item(starts.argmax()) >= count:  # Its run would reach past the end of the file.
            return None
        runs = np.ndarray(count, _run_of(size), self._mapping, 0, (1,))[starts]
        shape = (len(indices), longest, *self._frame_shape)
        values = np.ndarray(shape, self._dtype, runs).astype(self.spec.dtype, copy=False)
        if shortest < longest:
            values[:, shortest:][np.arange(shortest, longest) >= lengths[:, None]] = value
        return Padded(values, lengths)

    def frames(self, indices: Indices) -> tuple[Array, Indices]:
        offsets, numbers = self._chunks.offsets, self._chunks.find(indices)
        starts = offsets[indices]
        lengths = offsets[indices + 1] - starts
        starts -= self._bases[numbers]
        unit = self._frame_bytes if self._buffers else self._frame_size
        ends = ((starts + lengths) * unit).tolist()
        spans = zip(numbers.tolist(), (starts * unit).tolist(), ends, strict=True)
        if buffers := self._buffers:
            content = bytearray().join([buffers[at][start:end] for at, start, end in spans])
            values = np.frombuffer(content, self._dtype)
        else:
            leaves, dtype = self._chunks.leaves, self._dtype
            pieces = [_to_numpy(leaves[at][start:end], dtype) for at, start, end in spans]
            values = np.concatenate(pieces or [np.empty(0, self._dtype)])
        if self._frame_shape:
            values = values.reshape(int(lengths.sum()), *self._frame_shape)
        return values, lengths

    def lengths(self) -> Indices:
        return np.diff(self._chunks.offsets)


class Values(TableColumn):
    """Text, bytes, structures, uneven lists and mixed values, as Python's objects."""

    def __init__(self, chunks: ArrowData, spec: Spec) -> None:
        self.spec = spec
        self._chunks = chunks
        self._holds_json = [JSON_FIELD in str(leaf.type) for leaf in chunks.leaves]
        # Arrow trusts a file's offsets, and would crash on damaged ones. Those of plain text are
        # checked already. Checking others reads the whole chunk, so it waits for the first use.
        self._unchecked = {at for at, leaf in enumerate(chunks.leaves) if byte_sizes(leaf) is None}

    def values(self, indices: Indices) -> list[Any]:
        numbers = self._chunks.find(indices)
        rows = zip(numbers.tolist(), (indices - self._chunks.firsts[numbers]).tolist(), strict=True)
        try:
            return [self._value(number, row) for number, row in rows]
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise DataError(f"the value is damaged ({error!s:.200}).") from None

    def frames(self, indices: Indices) -> tuple[Array, Indices]:
        values = self.values(indices)
        if not self.spec.has_time:
            return as_objects(values), np.ones(len(values), np.int64)
        lengths = np.array(list(map(len, values)), np.int64)
        return as_objects(list(itertools.chain.from_iterable(values))), lengths

    def lengths(self) -> Indices:
        return np.diff(self._chunks.offsets)

    def sizes(self) -> Indices | None:
        return self.lengths() if self.spec.has_time else self._byte_sizes

    @functools.cached_property
    def _byte_sizes(self) -> Indices | None:
        sizes = [found for leaf in self._chunks.leaves if (found := byte_sizes(leaf)) is not None]
        return np.concatenate(sizes) if len(sizes) == len(self._chunks.leaves) else None

    def _value(self, number: int, row: int) -> Any:
        if number in self._unchecked:
            self._chunks.leaves[number].validate(full=True)
            self._unchecked.discard(number)
        value = self._chunks.arrays[number][row].as_py()
        return from_json(value) if self._holds_json[number] else value


class TokenIds(TableColumn):
    """Encodes each row as it is read. Exact lengths take one pass over all rows.

    Args:
        blame: Adds a row's place to an error.
    """

    def __init__(
        self,
        texts: Values,
        count: int,
        vocabulary: Vocabulary,
        blame: Callable[[Exception, int], None],
    ) -> None:
        self.spec = label_spec(vocabulary, np.int32)
        self._texts, self._count, self._vocabulary, self._blame = texts, count, vocabulary, blame

    def frames(self, indices: Indices) -> tuple[Array, Indices]:
        return end_to_end(list(map(self._vocabulary.encode, self._texts.values(indices))))

    def draw(self, index: int, rng: np.random.Generator | None) -> Array:
        """Return one row's ids. Without `rng`, they are those of `frames`."""
        try:
            (text,) = self._texts.values(np.array([index]))
            ids = self._vocabulary._sample(text, rng)
        except Exception as error:
            self._blame(error, index)
            raise
        return np.array(ids, np.int32)

    def lengths(self) -> Indices:
        return self._lengths

    def sizes(self) -> Indices | None:
        return self._texts.sizes()

    @functools.cached_property
    def _lengths(self) -> Indices:
        return count_each(self._count, lambda index: len(self.draw(index, None)))


def _as_number(text: object) -> int | None:
    found = _CLASS_NUMBER.fullmatch(str(text))
    return int(found[1] or bool(found[2])) if found else None


def _shifted_labels(spec: Spec) -> dict[int | None, int]:
    """If classes are named by other numbers than their own, as 1 to 5 stars are, map those."""
    names = [_as_number(label) for label in spec.labels or ()]
    if None in names or names == list(range(len(names))) or spec.shape or run_version() < 3:
        return {}
    return {name: number for number, name in enumerate(names)}


def open_column(chunks: ArrowData, declared: Spec | None) -> TableColumn:
    """Return the reader for what `chunks` hold, or for the spec that the user declared."""
    kind, spec = chunks.kind, declared or _natural_spec(chunks)
    why = f"for {spec}"
    if spec.dtype.hasobject:
        if spec.shape:
            if spec.shape != (None,) or not kind.depth:
                raise chunks.fail(0, f"expected {spec}, found {kind}.")
            chunks.refuse_nulls(slice(1), why)
        return Values(chunks, spec)
    is_named = kind.leaf == "text" or (kind.is_numeric and bool(_shifted_labels(spec)))
    if spec.labels and spec.num_classes and kind.depth == len(spec.shape) and is_named:
        chunks.refuse_nulls(slice(None), why)
        chunks.number_classes(spec)
        kind = chunks.kind
    has_no_values = kind.leaf is None and kind.depth <= len(spec.shape)
    if not has_no_values and not (kind.is_numeric and kind.depth == len(spec.shape)):
        raise misfit(chunks, str(spec), lambda one: one.is_numeric and one.depth == len(spec.shape))
    holds_nan = spec.dtype.kind == "f" and kind.depth == len(spec.shape)
    chunks.refuse_nulls(slice(-1 if holds_nan else None), why)
    if not kind.depth:
        return Scalars(chunks, spec)
    fits = spec.has_time and spec.shape[1:] == chunks.frame_shape
    if not fits and (row := chunks.first_misfit(spec.shape[: kind.depth])) is not None:
        raise chunks.fail(row, f"expected the shape {spec.shape}, found lists of other sizes.")
    return Numbers(chunks, spec)


def misfit(chunks: ArrowData, expected: str, fits: Callable[[Kind], bool]) -> DataError:
    """Return the error for the first row whose own kind does not fit."""
    values = Values(chunks, Spec(object, ()))
    for first, array in zip(chunks.firsts.tolist(), chunks.arrays, strict=False):
        if (kind := kind_of(array.type)).leaf is None or fits(kind):
            continue
        for row in range(first, first + len(array)):
            (value,) = values.values(np.array([row]))
            with contextlib.suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
                if (kind := kind_of(pa.array([value]).type)).leaf is None or fits(kind):
                    continue
            return chunks.fail(row, f"expected {expected}, found {reprlib.repr(value)}.")
    return chunks.fail(0, f"expected {expected}, found {chunks.kind}.")


def _natural_spec(chunks: ArrowData) -> Spec:
    depth = chunks.kind.depth
    if depth and len(chunks.null_rows[0]):  # A missing list is None, which has no length.
        return Spec(object, ())
    is_even = chunks.frame_shape is not None and not any(map(len, chunks.null_rows[:-1]))
    if is_even and depth <= MOST_AXES and (dtype := chunks.number_type()) is not None:
        return Spec(dtype, (None, *(chunks.frame_shape or ())) if depth else ())
    return Spec(object, (None,) if depth else ())


def _stored_type(chunks: ArrowData, spec: Spec) -> np.dtype[Any]:
    """Return the dtype in which all chunks meet, before they are converted to the spec's."""
    if (dtype := chunks.number_type()) is not None:
        return dtype
    if chunks.kind.leaf is not None and spec.dtype.kind != "f":
        raise chunks.fail(0, f"expected {spec}, found numbers that no one type holds exactly.")
    return np.dtype(np.float64 if chunks.kind.leaf else spec.dtype)


def _hold(name: str, leaves: Sequence[Any]) -> bool:
    """Whether a dtype holds all of some whole numbers."""
    for leaf in leaves:
        values = _to_numpy(leaf, np.dtype(kind_of(leaf.type).leaf))
        with np.errstate(invalid="ignore"):
            converted = values.astype(name)
            # The largest integers round up to a float that their own type cannot hold.
            is_changed = (converted.astype(values.dtype) != values) | (converted != values)
            if name == "float64":
                is_changed |= converted >= float(np.iinfo(values.dtype).max)
        if is_changed.any():
            return False
    return True


def _buffer(leaf: Any, dtype: np.dtype[Any]) -> memoryview | None:
    """Return the bytes of an array, if they are NumPy's for `dtype`. Arrow keeps bools as bits."""
    if not len(leaf):
        return memoryview(b"")
    if dtype.kind == "b" or leaf.type != pa.from_numpy_dtype(dtype):
        return None
    if dtype.kind == "f" and leaf.null_count:  # What lies in a null's place is no NaN.
        return None
    start = leaf.offset * dtype.itemsize
    return memoryview(leaf.buffers()[1]).cast("B")[start : start + len(leaf) * dtype.itemsize]


def _shared_buffer(leaves: Sequence[Any]) -> tuple[memoryview, Indices] | None:
    """Return the one buffer, such as a mapped file, that holds all arrays, and each one's place."""
    whole, places = None, []
    for leaf in leaves:
        if not len(leaf):
            places.append(0)
            continue
        own = root = leaf.buffers()[1]
        while root.parent is not None:
            root = root.parent
        whole = root if whole is None else whole
        if (root.address, root.size) != (whole.address, whole.size):
            return None
        places.append(own.address - whole.address + leaf.offset * leaf.type.bit_width // 8)
    return None if whole is None else (memoryview(whole).cast("B"), np.array(places, np.int64))


@functools.cache
def _run_of(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


def _to_numpy(leaf: Any, dtype: np.dtype[Any]) -> Array:
    """A null becomes NaN or, where `dtype` has none since its row is never read, 0."""
    if pa.types.is_dictionary(leaf.type):
        leaf = leaf.dictionary_decode()
    if not leaf.null_count and len(leaf):
        return np.asarray(leaf.to_numpy(zero_copy_only=False), dtype)
    values = np.full(len(leaf), np.nan if dtype.kind == "f" else 0, dtype)
    if leaf.null_count < len(leaf):
        is_valid = leaf.is_valid().to_numpy(zero_copy_only=False)
        values[is_valid] = leaf.drop_null().to_numpy(zero_copy_only=False)
    return values
