"""The short sequences of many files, copied side by side so that a batch is one gather.

Read where they lie, they cost several system calls each, far more than their few bytes do.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Mapping

import numpy as np

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._hdf._handles import Handle
from toolkit.datasets._hdf._index import Index
from toolkit.datasets._hdf._storage import Contiguous, largest

_MAX_BYTES = 2 << 30
_MAX_SHARE_OF_FREE_SPACE = 0.25
_MAX_MEAN_BYTES = 4096
_BYTES_PER_COPY = 1 << 22
_ALIGNMENT = 64
# Looking for changed files may take this share of the time.
_CHECKING_SHARE = 0.03


class Pool:
    """A nameless temporary file, which forked workers share and the system frees at exit.

    It starts with a byte for each file that says whether it has been copied, which happens when a
    batch first needs it. Two processes that do so at once write the same bytes. After any failure
    the pool stands aside, and the files themselves are read.
    """

    def __init__(self, index: Index, least_files: int) -> None:
        self._index, self._least_files = index, least_files
        self._storages: dict[str, Contiguous] = {}
        self._size = len(index.parts)
        for key, spec in index.spec.items() if len(index.parts) >= least_files else ():
            model, frames = index.parts[0].storages[key], index.offsets[key].item(-1)
            start, size = self._size + -self._size % _ALIGNMENT, frames * model.frame_bytes
            is_short = 0 < size <= _MAX_MEAN_BYTES * len(index.tags)
            if is_short and not spec.dtype.hasobject and start + size <= _MAX_BYTES:
                self._storages[key] = Contiguous((frames, *model.frame_shape), key, spec, start)
                self._size = start + size
        self._is_complete = False
        self._next_check = 0.0
        try:
            if self._storages:
                with tempfile.TemporaryFile() as file:
                    self._handle = Handle("", os.dup(file.fileno()))
        except OSError:
            self._storages = {}

    def __reduce__(self) -> tuple[type, tuple[Index, int]]:
        return Pool, (self._index, self._least_files)

    def gather(
        self, indices: Indices, starts: Mapping[str, Indices], lengths: Mapping[str, Indices]
    ) -> dict[str, Array]:
        """Return those of the keys in `starts` that the pool holds, padded with zeros."""
        if self._storages.keys().isdisjoint(starts):
            return {}
        self._look_for_changes(indices)
        if not self._is_complete:
            try:
                self._copy(self._parts_of(indices))
            except (DataError, OSError):  # The fault may lie in a sequence that nobody asks for.
                self._storages = {}
        return {
            key: storage.gather(self._handle, starts[key], lengths[key], largest(lengths[key]))
            for key, storage in self._storages.items()
            if key in starts
        }

    def _parts_of(self, indices: Indices) -> list[int]:
        return list(set((self._index.firsts.searchsorted(indices, "right") - 1).tolist()))

    def _look_for_changes(self, indices: Indices) -> None:
        """The copy stays right whatever happens to a file, so this is only to tell the user."""
        if (began := time.perf_counter()) >= self._next_check:
            for number in self._parts_of(indices):
                self._index.parts[number].file.check()
            self._next_check = began + (time.perf_counter() - began) / _CHECKING_SHARE

    def _copy(self, numbers: list[int]) -> None:
        descriptor = self._handle.descriptor
        if os.fstat(descriptor).st_size < self._size:
            if (
                self._size
                > shutil.disk_usage(tempfile.gettempdir()).free * _MAX_SHARE_OF_FREE_SPACE
            ):
                raise OSError("too little room")
            # Without the space in hand, a full disk would be a bus error in the mapping.
            getattr(os, "posix_fallocate", _extend)(descriptor, 0, self._size)
        copied = os.pread(descriptor, len(self._index.parts), 0)
        self._is_complete = 0 not in copied
        for number in numbers:
            if not copied[number]:
                self._copy_part(number)
                _write(descriptor, b"\1", number)

    def _copy_part(self, number: int) -> None:
        file, storages = self._index.parts[number]
        handle = file.handle()
        for key, pooled in self._storages.items():
            first, end = [*self._index.bases[key][number : number + 2].tolist(), pooled.frames][:2]
            step = max(_BYTES_PER_COPY // pooled.frame_bytes, 1)
            for at in range(first, end, step):
                block = np.empty((min(step, end - at), *pooled.frame_shape), pooled.dtype)
                storages[key].read_into(handle, at - first, block)
                file.check()  # Before the write, as others may already be reading this place.
                place = pooled.offset + at * pooled.frame_bytes
                _write(self._handle.descriptor, block.tobytes(), place)


def _extend(descriptor: int, start: int, size: int) -> None:
    os.ftruncate(descriptor, start + size)  # macOS cannot reserve space.


def _write(descriptor: int, content: bytes, place: int) -> None:
    if os.pwrite(descriptor, content, place) < len(content):
        raise OSError("a short write")
