"""Open files: few at a time, and only while they are what was indexed."""

import contextlib
import errno
import functools
import importlib
import mmap
import os
import resource
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from toolkit.datasets._base._errors import DataError, blame
from toolkit.datasets._bytes import PinnedFile, open_file

if TYPE_CHECKING:
    import h5py

_MAX_HANDLES = 128
# A handle takes up to three descriptors, and most of the process's limit is the user's.
_LIMIT_PER_HANDLE = 8
# How file systems say that they cannot lock. The last is ENOTSUPP, of Lustre and of NFS.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, 524)
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class DataFile(PinnedFile):
    """An HDF file as it was when its index was read."""

    def handle(self) -> "Handle":
        """Return the open file. Touching a mapped page that was cut off would kill the process."""
        reference = weakref.ref(self)
        try:
            self.check()
        except DataError:
            _handles.pop(reference, None)
            raise
        handle = _handles.get(reference)
        if handle is None:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _LIMIT_PER_HANDLE
            if len(_handles) >= (min(limit, _MAX_HANDLES) if limit > 0 else _MAX_HANDLES):
                with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # Another thread.
                    del _handles[next(iter(_handles))]
            handle = _handles[weakref.ref(self, _forget)] = Handle(self.path)
        return handle

    @contextlib.contextmanager
    def open(self) -> Iterator["h5py.File"]:
        """Open with h5py for a moment, turning its failures into a `DataError`."""
        path = self.path
        # HDF5 would answer from what it remembers of a version that is still open.
        for reference in list(_handles):
            other = reference()
            if other and other.stamp.inode == self.stamp.inode and other.stamp != self.stamp:
                _handles.pop(reference, None)
        try:
            with open_hdf(path) as h5:
                yield h5
        except DataError as error:
            blame(error, dataset=self.dataset, file=self.name)
            raise
        except (OSError, KeyError, RuntimeError) as error:
            raise self.error(self._diagnose(error)) from None

    def _diagnose(self, error: Exception) -> str:
        with open_file(self.path, dataset=self.dataset) as file:
            start = file.read(len(_SIGNATURE))
        if not start:
            return "expected an HDF5 file, found an empty file. Write or copy it again."
        if not _SIGNATURE.startswith(start):
            return f"not an HDF5 file: expected it to start with {_SIGNATURE!r}, found {start!r}."
        if isinstance(error, BlockingIOError):
            return "the file is locked, because another process has it open for writing."
        if isinstance(error, OSError) and error.errno:
            return f"the system cannot read the file: {os.strerror(error.errno)}."
        if "already open" in str(error):
            return f"a writer has the file open, or died before it closed it. HDF5 says: {error}"
        return f"the HDF5 file is truncated or damaged. Write or copy it again. HDF5 says: {error}"


class Handle:
    """Three ways into one file, each opened at first use. Dropping the handle closes them."""

    descriptor = -1

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self._path = path
        self._arrays: dict[str, h5py.Dataset] = {}
        self.descriptor = os.open(path, os.O_RDONLY) if descriptor is None else descriptor

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone at shutdown.
        if self.descriptor >= 0:
            close(self.descriptor)

    @functools.cached_property
    def mapped(self) -> mmap.mmap | None:
        """None on a file system that cannot map files."""
        try:
            return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        except OSError:
            return None

    def array(self, name: str) -> "h5py.Dataset":
        if name not in self._arrays:
            self._arrays[name] = open_hdf(self._path)[name]
            missing_filter(self._arrays[name])  # A spawned worker has yet to load the plug-ins.
        return self._arrays[name]


def open_hdf(path: str) -> "h5py.File":
    """Open to read, also where files cannot be locked: a pinned file's stamp shows a writer."""
    import h5py

    try:
        return h5py.File(path, "r")
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return h5py.File(path, "r", locking=False)


def missing_filter(stored: "h5py.Dataset") -> str | None:
    """Name the compression that `stored` needs and HDF5 lacks, after trying `hdf5plugin`."""
    import h5py

    creation = stored.id.get_create_plist()
    for number, _, _, name in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(number):
            return f"{number} ({name.decode(errors='replace')[:60]!r})" if name else str(number)
    return None


# Shared by all datasets, as the limit on open files is. The oldest goes first.
_handles: dict["weakref.ref[DataFile]", Handle] = {}
# It holds the dict itself, since this module's globals may be gone when it is called at exit.
_forget = functools.partial(lambda handles, reference: handles.pop(reference, None), _handles)
# HDF5's open files are not meant to be used on both sides of a fork.
os.register_at_fork(after_in_child=_handles.clear)
