"""Keeping sequences in memory or on disk."""

import contextlib
import fcntl
import math
import os
import pickle
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Unpack

import numpy as np

from toolkit._errors import ToolkitValueError, contextmanager, warn
from toolkit.datasets._base._options import whole_number
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._bytes._paths import FilePath
from toolkit.datasets._core._rows import Rows, Stream, read_noting_tag
from toolkit.datasets._core._views import View
from toolkit.datasets._dataset import Dataset, DatasetLike, DatasetOptions
from toolkit.datasets._order import Inherited, Order
from toolkit.datasets._wrappers._disk_cache import DiskStore
from toolkit.datasets._wrappers._sample import Sample, VariesError, global_states
from toolkit.datasets._wrappers._wrapper import Wrapper

# A sequence's identity, the size of its arrays, and the size of its pickle, which follows.
_HEADER = struct.Struct("qqq")


class CachedDataset(Wrapper):
    """The same epochs as `dataset`, with each sequence read only once.

    With `max_bytes`, sequences are kept in memory as they are read, and forked workers share them.
    Otherwise all are written to disk now, unless an earlier run or another rank has done so; then
    lengths are exact. Order options given here act on the dataset's epoch.

    It never changes what is yielded. It warns and keeps nothing if the dataset is a stream or
    varies: if a `map_seq` takes `rng`, `epoch`, `seq_idx` or `**kwargs` (`**_` is fine), if reading
    draws random numbers, or if a sequence comes out differently. To see that, it reads 12 sequences
    when it is built, half of them twice, and two again before each epoch.

    On disk, one process builds while the others wait. It is built again if one of those 12 differs,
    or if one of these changes:

    - the dataset's files, settings and data in memory, but not its order;
    - your functions and classes, and the variables, objects and environment variables that they
      use;
    - the toolkit's version, or the version or source of a library that your code names;
    - the size or time of a file that your code names or reads, also through a compiled library.

    Args:
        dataset: If its sequences vary between epochs, nothing is cached; so augment outside.
        max_bytes: The most array data to keep in memory. When it is reached, nothing is added. It
            may be infinite. Each sequence takes a few hundred bytes more. Spawned workers each
            start empty.
        dir: The folder for a cache on disk. By default, the toolkit's cache.
        num_workers: Processes that fill it; 0 means this one. By default one for each core, 16 at
            most, but 0 for under 256 sequences or with `key`.
        key: Stands for the dataset's code and settings, which are then not looked at. Change it
            whenever those change. It is needed if the dataset holds what cannot be pickled. A
            server's answers are checked by the 12 sequences alone, so put its data's version here.
    """

    dataset: Dataset
    max_bytes: int | None

    def __init__(
        self,
        dataset: DatasetLike,
        max_bytes: int | float | None = None,
        *,
        dir: FilePath | None = None,
        num_workers: int | None = None,
        key: str | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        self.max_bytes = None
        if max_bytes is not None:
            if (dir, num_workers, key) != (None, None, None):
                raise ToolkitValueError(
                    f"Dataset {self.name!r}: max_bytes is for a cache in memory, and dir, "
                    "num_workers and key are for one on disk. Give only one kind."
                )
            limit = sys.maxsize if max_bytes == math.inf else max_bytes
            self.max_bytes = whole_number(limit, "max_bytes", dataset=self.name)
        if num_workers is not None:
            num_workers = whole_number(num_workers, "num_workers", dataset=self.name)
        self.dataset = self._wrap(dataset)
        self._store: MemoryStore | DiskStore | None = None
        self._checked_epoch = 0
        with self._caching_unless_it_varies():
            if self.dataset._varies_by_epoch:
                raise VariesError("is a stream, or takes rng, epoch or seq_idx")
            if self.max_bytes is None:
                self._store = DiskStore(self.dataset, dir, key, num_workers)
            else:
                self._store = MemoryStore(self.max_bytes, Sample(self.dataset._stored_rows()))

    @contextmanager
    def _caching_unless_it_varies(self) -> Iterator[None]:
        try:
            yield
        except VariesError as error:
            self._store = None
            warn(
                f"Dataset {self.name!r}: {self.dataset.name!r} {error}, so nothing is cached, and "
                "every epoch reads it anew. Cache the steps before the one that varies."
            )

    def _own_types(self) -> Mapping[str, Spec]:
        return self.dataset.spec

    def _rows_in_epoch(self, epoch: int, order: Order) -> Rows:
        return self._cached(self._stored_in("dataset", epoch, order))

    def _arrange_epoch(self, epoch: int, order: Order) -> Rows | Stream:
        if self._store is not None and epoch != self._checked_epoch:
            self._checked_epoch = epoch
            with self._caching_unless_it_varies():
                self._store.sample.check_again(self.dataset._stored_rows(), epoch)
        if order.is_of_old_run and order.given():
            rows = self._cached_epoch(epoch, order.handed_down(shard=False))
            return order.select(rows, epoch) if isinstance(rows, Rows) else rows
        return self._ordered(epoch, order, self._cached_epoch)

    def _options_idle_in_old_runs(self) -> list[str]:
        changed = ("partition_epoch", "fixed_random_seed")
        return [option for option in self._order_options.given() if option in changed]

    def _cached_epoch(self, epoch: int, handed: Inherited) -> Rows | Stream:
        rows = self.dataset._epoch(epoch, handed)
        return self._cached(rows) if isinstance(rows, Rows) else rows

    def _cached(self, rows: Rows) -> Rows:
        return rows if self._store is None else self._store.serve(rows)


class MemoryStore:
    """An unnamed file in memory, to which any process may append, so that it outlives workers.

    Nothing is evicted: every epoch reads each sequence once, so a newcomer is of no more use than
    what it would replace. A pickled store is a new, empty one.
    """

    def __init__(self, max_bytes: int, sample: Sample) -> None:
        self.sample = sample
        self.is_full = False
        self._max_bytes = self._room = max_bytes
        self._places: dict[int, tuple[int, int]] = {}
        self._end = 0
        self._thread_lock = threading.Lock()
        self._descriptor = _unnamed_file()
        weakref.finalize(self, os.close, self._descriptor)

    def serve(self, rows: Rows) -> Rows:
        return _CachedRows(rows, self)

    def get(self, identity: int) -> dict[str, Array] | None:
        if identity not in self._places:
            with self._locked():
                self._catch_up()
        if identity not in self._places:
            return None
        arrays: dict[str, Array] = pickle.loads(os.pread(self._descriptor, *self._places[identity]))
        return arrays

    def offer(self, identity: int, arrays: dict[str, Array]) -> None:
        size = max(sum(map(_size, arrays.values())), 1)
        with self._locked():
            self._catch_up()
            self.is_full = self.is_full or self._room < size <= self._max_bytes
            if size <= self._room and identity not in self._places:
                content = pickle.dumps(arrays)
                record = _HEADER.pack(identity, size, len(content)) + content
                os.ftruncate(self._descriptor, self._end)  # Drops a record that was cut short.
                os.pwrite(self._descriptor, record, self._end)

    def __reduce__(self) -> tuple[type, tuple[int, Sample]]:
        return MemoryStore, (self._max_bytes, self.sample)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Unlike a multiprocessing lock, a file's is released when its holder is killed."""
        with self._thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _catch_up(self) -> None:
        """Note the whole records that were added since the last call, by any process."""
        file_size = os.fstat(self._descriptor).st_size
        while (start := self._end + _HEADER.size) <= file_size:
            header = os.pread(self._descriptor, _HEADER.size, self._end)
            identity, size, stored = _HEADER.unpack(header)
            if start + stored > file_size:
                break
            self._places[identity] = stored, start
            self._room -= size
            self._end = start + stored


class _CachedRows(View):
    def __init__(self, source: Rows, store: MemoryStore) -> None:
        super().__init__(source)
        self._store = store

    def read(self, index: int) -> dict[str, Array]:
        indices = np.array([index])
        return self._store.get(self.source.identities(indices).item()) or self.read_many(indices)[0]

    def read_many(self, indices: Indices) -> list[dict[str, Array]]:
        store, identities = self._store, self.source.identities(indices).tolist()
        seqs = {at: seq for at, seq in enumerate(map(store.get, identities)) if seq is not None}
        missing = [at for at in range(len(indices)) if at not in seqs]
        before = global_states() if missing and not store.is_full else None
        seqs |= {at: read_noting_tag(self.source, indices.item(at)) for at in missing}
        # An augmentation may draw only for some sequences, of which the sample had none.
        if before and (store.sample.reseeds or global_states() == before):
            for at in missing:
                store.offer(identities[at], seqs[at])
        return [seqs[at] for at in range(len(indices))]


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("toolkit-cache")
    with tempfile.TemporaryFile() as file:  # macOS
        return os.dup(file.fileno())


def _size(array: Array) -> int:
    objects = array.flat if array.dtype.hasobject else ()
    stored = (one if isinstance(one, str | bytes) else pickle.dumps(one) for one in objects)
    return array.nbytes + sum(map(len, stored))
