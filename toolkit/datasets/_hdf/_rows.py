"""Sequences and batches from indexed files."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.datasets._checks import check_seq
from toolkit.datasets._errors import DataError
from toolkit.datasets._hdf._handles import Handle
from toolkit.datasets._hdf._index import Index, Part
from toolkit.datasets._hdf._storage import largest
from toolkit.datasets._rows import Padded, Rows
from toolkit.datasets._spec import Array, Indices, Spec

# A gather's fixed cost is that of reading about this many sequences one by one.
_WORTH_A_GATHER = 6
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# The last two come from a file that was cut short just before it was mapped.
_READ_FAILURES = (DataError, OSError, KeyError, UnicodeDecodeError, IndexError, ValueError)


class HDFRows(Rows):
    """All sequences of some files, for the dataset called `name`.

    A file is compared with its stamp before each read, so that no missing page is touched, and
    after it, so that nothing from another version is handed out.
    """

    def __init__(self, paths: Sequence[str | os.PathLike[str]], name: str) -> None:
        self._name = name
        try:
            self._index = Index(paths)
        except DataError as error:
            error.dataset = name
            raise
        self.spec = self._index.spec

    def __len__(self) -> int:
        return len(self._index.tags)

    def tags(self, indices: Indices) -> list[str]:
        return self._index.tags.get(indices)

    def tag_array(self) -> Array:
        return self._index.tags.to_array()

    def lengths(self, key: str) -> Indices:
        return np.diff(self._index.offsets[key])

    def sort_lengths(self) -> Indices:
        return self.lengths(self._index.sort_key) if self.spec else np.empty(0, np.int64)

    def read(self, index: int) -> dict[str, Array]:
        return self._read(index, list(self.spec))

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        offsets, ends = self._index.offsets, indices + 1
        starts = {key: offsets[key][indices] for key in pad_values}
        lengths = {key: offsets[key][ends] - starts[key] for key in pad_values}
        try:
            arrays = self._gather(indices, starts, lengths)
            for key, values in arrays.items():
                self._check_labels(key, values)
        except _READ_FAILURES as error:
            failure: Exception = error
        else:
            return {
                key: Padded(self._pad(key, values, lengths[key], pad_values[key]), lengths[key])
                for key, values in arrays.items()
            }
        for index in indices.tolist():  # Reading one by one finds the sequence to blame.
            self._read(index, list(pad_values))
        raise DataError(f"a batch could not be read: {failure}", dataset=self._name) from failure

    def _read(self, index: int, keys: list[str]) -> dict[str, Array]:
        part = self._index.parts[self._index.firsts.searchsorted(index, "right") - 1]
        arrays, reading = {}, None
        try:
            handle = part.file.handle()
            for key in keys:
                reading, storage = key, part.storages[key]
                start, end = self._index.offsets[key][index : index + 2].tolist()
                array = np.empty((end - start, *storage.frame_shape), storage.dtype)
                if array.size:
                    storage.read_into(handle, start - part.bases[key], array)
                    self._check_labels(key, array)
                arrays[key] = array if self.spec[key].has_time else array[0, ...]
            reading = None
            part.file.verify()
        except _READ_FAILURES as error:
            raise self._blame(error, part, index, reading) from None
        return arrays

    def _gather(
        self, indices: Indices, starts: Mapping[str, Indices], lengths: Mapping[str, Indices]
    ) -> dict[str, Array]:
        """Return each key's sequences as rows, padded with zeros or empty text."""
        longest = {key: largest(found) for key, found in lengths.items()}
        arrays: dict[str, Array] = {}
        for part, rows in self._by_part(indices):
            handle = part.file.handle()
            for key, width in longest.items():
                storage = part.storages[key]
                if rows is None:
                    local = starts[key] - part.bases[key] if part.bases[key] else starts[key]
                    arrays[key] = storage.gather(handle, local, lengths[key], width)
                    continue
                if key not in arrays:
                    shape = (len(indices), width, *storage.frame_shape)
                    arrays[key] = storage.blank_rows(shape)
                _fill(arrays[key], rows, part, handle, key, starts[key], lengths[key])
            part.file.verify()
        return arrays

    def _by_part(self, indices: Indices) -> Iterator[tuple[Part, list[int] | None]]:
        """Yield each file with its places in the batch; None if it has them all."""
        parts = self._index.parts
        if len(parts) == 1:
            yield parts[0], None
            return
        numbers = self._index.firsts.searchsorted(indices, "right") - 1
        order = numbers.argsort(kind="stable")
        cuts = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(order)]
        rows = order.tolist()
        for begin, end in itertools.pairwise(cuts):
            yield parts[numbers[rows[begin]]], rows[begin:end] if len(cuts) > 2 else None

    def _pad(self, key: str, values: Array, lengths: Indices, pad_value: Any) -> Array:
        if not self.spec[key].has_time:
            return values[:, 0]
        if pad_value != ("" if values.dtype.hasobject else 0):
            values[np.arange(values.shape[1]) >= lengths[:, None]] = pad_value
        return values

    def _check_labels(self, key: str, values: Array) -> None:
        """The file fixes rank, dtype and dimensions, so only labels can break the spec."""
        spec = self.spec[key]
        if spec.num_classes and values.size and not _all_below(values, spec.num_classes):
            stored = Spec(spec.dtype, values.shape, spec.num_classes)
            check_seq({key: values}, {key: stored}, dataset=None, tag="", origin="source")

    def _blame(self, error: Exception, part: Part, index: int, key: str | None) -> DataError:
        try:
            part.file.verify()  # A changed file explains any other failure.
        except DataError as change:
            error, key = change, None
        if isinstance(error, DataError):
            problem = error.problem
        elif isinstance(error, UnicodeDecodeError):
            problem = f"expected text in UTF-8, found {error.object[:80]!r}."
        else:
            problem = f"the data cannot be read; the file may be damaged: {error}"
        (tag,) = self.tags(np.array([index]))
        return DataError(problem, dataset=self._name, file=part.file.name, tag=tag, key=key)


def _all_below(labels: Array, classes: int) -> bool:
    """Test both bounds in one pass: read as unsigned, a negative label is a huge one."""
    limit = min(classes, 1 << (8 * labels.itemsize - (labels.dtype.kind == "i")))
    return largest(labels.view(_UNSIGNED[labels.itemsize])) < limit


def _fill(
    values: Array,
    rows: list[int],
    part: Part,
    handle: Handle,
    key: str,
    starts: Indices,
    lengths: Indices,
) -> None:
    """Read one file's share of a batch into its rows."""
    storage, base, width = part.storages[key], part.bases[key], values.shape[1]
    if len(rows) >= _WORTH_A_GATHER and storage.is_short(width):
        at = np.array(rows)
        values[at] = storage.gather(handle, starts[at] - base, lengths[at], width)
        return
    for row in rows:
        if (length := lengths.item(row)) and storage.frame_bytes:
            storage.read_into(handle, starts.item(row) - base, values[row, :length])
