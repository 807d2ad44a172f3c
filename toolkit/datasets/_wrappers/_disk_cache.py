"""A cache on disk: finding its entry, filling it on several processes, and reading from it.

An entry is a folder. For key number N of the spec, `N.values` has all frames end to end, and
`N.ends` has, as little-endian int64, 0 and then where each sequence ends. Text and structures are
one JSON document a sequence, so their `N.ends` counts bytes and `N.lengths` has their lengths.
"""

import base64
import collections
import contextlib
import functools
import itertools
import json
import mmap
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit._errors import ToolkitRuntimeError, ToolkitTypeError
from toolkit._supervisor import exit_with_parent
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._progress import progress
from toolkit.datasets._base._spec import Array, Indices, PythonValues, Spec, as_objects
from toolkit.datasets._bytes._cache import CacheEntry
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._rows import (
    Padded,
    Rows,
    digest,
    fill_padding,
    pad,
    read_by_gathering,
    read_noting_tag,
    sort_key,
)
from toolkit.datasets._core._views import View
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._wrappers._provenance import FileTracer, Provenance, Stamps, stamps_of
from toolkit.datasets._wrappers._sample import Sample, VariesError, global_states, keeps_drawing
from toolkit.datasets._wrappers._wrapper import Wrapper, descendants

_VERSION = 1

_KINDS = ("values", "ends", "lengths")
_INDEX = np.dtype("<i8")
_LONG_BYTES = 2048  # From here on, a copy for each sequence beats an index for each frame.
_INPUTS = "inputs.json"
_OPAQUE = (TypeError, ValueError, RuntimeError, pickle.PicklingError)
_MAX_PIECE = 256
_PIECES_PER_WORKER = 8
_WORTH_PROCESSES = 256
_MAX_DEFAULT_WORKERS = 16

_inherited: "Callable[[range], _Piece]"  # In a worker.


class _EncodedKey(NamedTuple):
    """One key of some sequences. `sizes` counts frames, or the bytes of documents."""

    content: bytes
    sizes: list[int]
    lengths: list[int]


def _encode(arrays: Sequence[Array], spec: Spec, key: str, tags: Sequence[str]) -> _EncodedKey:
    lengths = [len(array) if spec.has_time else 1 for array in arrays]
    if not spec.dtype.hasobject:
        stored = spec.dtype.newbyteorder("<")
        content = b"".join(array.astype(stored, copy=False).tobytes() for array in arrays)
        return _EncodedKey(content, lengths, lengths)
    documents = [_to_json(array, key, tag) for array, tag in zip(arrays, tags, strict=True)]
    return _EncodedKey(b"".join(documents), list(map(len, documents)), lengths)


def _write(folder: Path, spec: Mapping[str, Spec], pieces: Iterable[list[_EncodedKey]]) -> None:
    """Write pieces that each hold some sequences, with their keys in the order of `spec`."""
    with contextlib.ExitStack() as stack:
        files = [
            [stack.enter_context((folder / f"{number}.{kind}").open("wb")) for kind in _KINDS]
            for number in range(len(spec))
        ]
        totals = [0] * len(spec)
        for _, ends, _ in files:
            ends.write(bytes(_INDEX.itemsize))
        for piece in pieces:
            for number, (one, encoded) in enumerate(zip(spec.values(), piece, strict=True)):
                values, ends, lengths = files[number]
                values.write(encoded.content)
                ends.write((np.cumsum(encoded.sizes) + totals[number]).astype(_INDEX).tobytes())
                totals[number] += sum(encoded.sizes)
                if one.dtype.hasobject:
                    lengths.write(np.array(encoded.lengths, _INDEX).tobytes())


class _StoredKey:
    """One key of all sequences. Its files are mapped at first use."""

    def __init__(self, folder: Path, number: int, spec: Spec) -> None:
        self._stem = folder / str(number)
        self._spec = spec

    def __reduce__(self) -> tuple[type, tuple[Path, int, Spec]]:
        return _StoredKey, (self._stem.parent, int(self._stem.name), self._spec)

    def lengths(self, indices: Indices) -> Indices:
        if self._spec.dtype.hasobject:
            return self._mapped("lengths", _INDEX)[indices]
        return self._ends[indices + 1] - self._ends[indices]

    def read(self, index: int) -> Array:
        stored = self._values[self._ends[index] : self._ends[index + 1]]
        if self._spec.dtype.hasobject:
            return _from_json(stored.tobytes())
        return (stored if self._spec.has_time else stored[0, ...]).astype(self._spec.dtype)

    def gather(self, indices: Indices, pad_value: Any) -> Padded:
        spec, values = self._spec, self._values
        if not spec.dtype.hasobject:
            lengths = self.lengths(indices)
            if not spec.has_time:
                return Padded(values[indices].astype(spec.dtype, copy=False), lengths)
            if 0 < (longest := int(lengths.max())) * values.strides[0] < _LONG_BYTES:
                rows = values.take(self._ends[indices, None] + np.arange(longest), 0, mode="clip")
                fill_padding(rows, lengths, pad_value)
                return Padded(rows.astype(spec.dtype, copy=False), lengths)
            spans = zip(self._ends[indices].tolist(), lengths.tolist(), strict=True)
            return pad([values[start : start + size] for start, size in spans], spec, pad_value)
        return pad([self.read(index) for index in indices.tolist()], spec, pad_value)

    @functools.cached_property
    def _ends(self) -> Indices:
        return self._mapped("ends", _INDEX)

    @functools.cached_property
    def _values(self) -> Array:
        spec = self._spec
        if spec.dtype.hasobject:
            return self._mapped("values", np.dtype(np.uint8))
        frame = [size for size in spec.shape if size is not None]
        return self._mapped("values", spec.dtype.newbyteorder("<")).reshape(self._ends[-1], *frame)

    def _mapped(self, kind: str, dtype: np.dtype[Any]) -> Array:
        with self._stem.with_suffix(f".{kind}").open("rb") as file:
            try:
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
            except (OSError, ValueError):  # The file is empty, or the file system cannot map.
                return np.fromfile(file, dtype)


def _to_json(array: Array, key: str, tag: str) -> bytes:
    try:
        items = [_tagged(item) for item in array.flat]
    except TypeError as error:
        raise DataError(
            f"a cache on disk holds numbers, text, bytes, and lists and dicts of them; found "
            f"{error}. Convert it in a map_seq, or drop the key.",
            tag=tag,
            key=key,
        ) from None
    return json.dumps([isinstance(array, PythonValues), array.shape, items]).encode()


def _from_json(document: bytes) -> Array:
    is_python, shape, items = json.loads(document, object_hook=_untagged)
    array = as_objects(items).reshape(shape)
    return array.view(PythonValues) if is_python else array


def _tagged(value: object) -> object:
    """Spell all that JSON lacks as an object with one member, and so dicts too."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _tagged(list(value))}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    raise TypeError(f"a {type(value).__name__}")


def _untagged(spelt: dict[str, Any]) -> object:
    ((kind, content),) = spelt.items()
    readers: dict[str, Any] = {"bytes": base64.b64decode, "tuple": tuple, "dict": dict}
    return readers[kind](content)


class DiskStore:
    """Finds the entry that holds `dataset`, or fills one while other processes wait."""

    def __init__(
        self, dataset: Dataset, root: FilePath | None, key: str | None, workers: int | None
    ) -> None:
        self._name = dataset.name
        rows = dataset._stored_rows()  # First, so that the recipe has whatever this loads.
        recipe = _recipe_of(dataset) if key is None else None
        self.sample = Sample(rows)
        if workers is None:  # Forks would share an open file, which a key may hide.
            workers = _default_workers(len(rows)) if recipe and not recipe.holds_files else 0
        keys = [[name, one.dtype.str, one.shape] for name, one in rows.spec.items()]
        facts = [recipe.digest if recipe else key, keys, len(rows), digest(rows.tag_array())]
        facts += [] if recipe else _data_versions(dataset)
        build = functools.partial(self._build, rows, workers, recipe)
        self._has_built = False
        # What the code reads and gives is known only once it has run, so it cannot be in the name.
        for attempt in itertools.count():
            where: dict[str, Any] = {"about": self._name, "root": root, "keep": True}
            self._entry = CacheEntry("sequences", _VERSION, [*facts, attempt], **where)
            folder = self._entry.get(build)
            inputs = json.loads((folder / _INPUTS).read_bytes())
            if stamps_of(inputs) == inputs and self._open(folder, rows):
                break
            if self._has_built:
                problem = "a file that it reads changed while it was being cached. Try again."
                raise DataError(problem, dataset=self._name)
        identities = rows.identities(np.arange(len(rows)))
        self._order = np.argsort(identities, kind="stable")
        self._identities = identities[self._order]

    def _open(self, folder: Path, rows: Rows) -> bool:
        """Return whether the folder holds what the dataset gives today."""
        specs = enumerate(rows.spec.items())
        self.keys = {key: _StoredKey(folder, number, spec) for number, (key, spec) in specs}
        return self.sample.is_in(self.read)

    def read(self, index: int) -> dict[str, Array]:
        return {key: stored.read(index) for key, stored in self.keys.items()}

    def _build(self, rows: Rows, workers: int, recipe: Provenance | None, folder: Path) -> None:
        self._has_built = True
        named, read = stamps_of(recipe.files() if recipe else ()), Stamps()

        def noting_files(tick: Callable[[int], None]) -> Iterator[list[_EncodedKey]]:
            for piece in _read_all(rows, workers):
                for every, own in ((read, piece.files_read), (named, piece.files_named)):
                    every.update({path: own[path] for path in own if path not in every})
                yield piece.keys
                tick(piece.seqs)

        with progress(f"Caching {self._name}", len(rows)) as tick:
            _write(folder, rows.spec, noting_files(tick))
        if not self._open(folder, rows):
            raise VariesError("gives arrays that depend on what was read before, or where")
        # A file that is named and changed meanwhile is the function's output, such as a log.
        steady = {path: now for path, now in stamps_of(named).items() if now == named[path]}
        (folder / _INPUTS).write_text(json.dumps(steady | read))

    def serve(self, rows: Rows) -> Rows:
        """Return the dataset's corpus or one of its epochs, as read from the cache."""
        wanted = rows.identities(np.arange(len(rows)))
        found = self._identities.searchsorted(wanted).clip(max=len(self._order) - 1)
        if len(missing := np.flatnonzero(self._identities[found] != wanted)):
            raise DataError(
                "this sequence is in an epoch but not among the stored ones, so it cannot be "
                "cached. Cache the datasets inside instead.",
                dataset=self._name,
                tag=rows.tags(missing[:1])[0],
            )
        return _StoredRows(rows, self, self._order[found])


def _recipe_of(dataset: Dataset) -> Provenance:
    try:
        return Provenance(dataset)
    except _OPAQUE as error:
        raise ToolkitTypeError(
            f"CachedDataset cannot tell when {dataset.name!r} has changed, since it holds "
            f"something that cannot be looked into ({error}). Pass key='...', and change that "
            "text whenever the sequences change."
        ) from error


def _data_versions(dataset: Dataset) -> list[Any]:
    """A key stands for code and settings, and not for the files that the sources read."""
    versions = []
    for each in descendants(dataset):
        if not isinstance(each, Wrapper) and type(each).__module__.startswith("toolkit."):
            with contextlib.suppress(*_OPAQUE):
                versions += Provenance(each).versions
    return versions


class _StoredRows(View):
    def __init__(self, source: Rows, store: DiskStore, places: Indices) -> None:
        super().__init__(source)
        self.exact_lengths = True
        self._store = store
        self._places = places

    def read(self, index: int) -> dict[str, Array]:
        return self._store.read(self._places.item(index))

    read_many = read_by_gathering

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        places, stored = self._places[indices], self._store.keys
        return {key: stored[key].gather(places, value) for key, value in pad_values.items()}

    def lengths(self, key: str) -> Indices:
        return self._store.keys[key].lengths(self._places)

    def sort_lengths(self) -> Indices:
        return self.lengths(sort_key(self.spec))


class _Piece(NamedTuple):
    seqs: int
    keys: list[_EncodedKey]
    files_read: Stamps
    files_named: Stamps


def _default_workers(count: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return min(cores, _MAX_DEFAULT_WORKERS) if cores > 1 and count >= _WORTH_PROCESSES else 0


def _read_all(rows: Rows, workers: int) -> Iterator[_Piece]:
    size = min(max(len(rows) // (max(workers, 1) * _PIECES_PER_WORKER), 1), _MAX_PIECE)
    spans = [range(at, min(at + size, len(rows))) for at in range(0, len(rows), size)]
    read = functools.partial(_read_piece, rows, FileTracer())
    if workers and not multiprocessing.current_process().daemon:  # A daemon may have no children.
        return _in_processes(read, spans, workers)
    return map(read, spans)


def _read_piece(rows: Rows, tracer: FileTracer, span: range) -> _Piece:
    before = global_states()
    seqs, files_read, files_named = tracer.trace(functools.partial(read_noting_tag, rows), span)
    if keeps_drawing(before, lambda: rows.read_many(np.array(span))):
        raise VariesError("draws random numbers")
    tags = rows.tags(np.array(span))
    keys = [_encode([seq[key] for seq in seqs], one, key, tags) for key, one in rows.spec.items()]
    return _Piece(len(span), keys, files_read, files_named)


def _in_processes(
    read: Callable[[range], _Piece], spans: list[range], workers: int
) -> Iterator[_Piece]:
    # Forked, so that the user's function need not be picklable.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (read, os.getpid()))
    try:
        coming: collections.deque[Future[_Piece | None]] = collections.deque()
        for number, span in enumerate(spans):
            for ahead in spans[number + len(coming) : number + 2 * workers]:
                coming.append(pool.submit(_read_in_worker, ahead))
            # What failed there is read again here, so that the error is the user's own.
            yield coming.popleft().result() or read(span)
    except BrokenProcessPool:
        raise ToolkitRuntimeError(
            "A process that was filling a CachedDataset died, perhaps for lack of memory. Try "
            "fewer num_workers; with 0, this process does the work."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(read: Callable[[range], _Piece], parent: int) -> None:
    global _inherited
    _inherited = read
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # A forked OpenMP pool would hang.
    exit_with_parent(parent)


def _read_in_worker(span: range) -> _Piece | None:
    try:
        return _inherited(span)
    except Exception:
        return None
