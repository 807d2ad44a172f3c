"""A file that must stay as it was when its index was read."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from toolkit.datasets._errors import DataError, MissingFileError
from toolkit.datasets._files import FilePath, absolute, open_file

_TOO_LATE = (
    "after its index was read. A dataset's files must not change while it is in use: "
    "restore the file, and build the dataset again."
)


class Stamp(NamedTuple):
    """What tells one version of a file from another."""

    inode: int
    size: int
    modified: int


class PinnedFile:
    """Holds no descriptor between reads, so it can be pickled and forked, and there can be many.

    Attributes:
        name: The path as the user gave it, for messages.
        path: The absolute path, since the working folder may change.
    """

    def __init__(self, path: FilePath, *, dataset: str | None) -> None:
        with open_file(path, dataset=dataset) as file:
            self.stamp = Stamp(*_stamp(os.fstat(file.fileno())))
        self.name = os.fspath(path)
        self.path = absolute(path)
        self.dataset = dataset

    @property
    def size(self) -> int:
        return self.stamp.size

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Yield a descriptor for `read`, or raise a `DataError` if the file has changed."""
        descriptor = self._open()
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def check(self) -> None:
        """Raise a `DataError` if the file has changed."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._gone(error) from None
        if _stamp(status) != self.stamp:
            raise self._changed(status)

    def read_ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """Return ranges that are known to lie inside the file."""
        descriptor = self._open()
        try:
            contents = list(map(os.pread, itertools.repeat(descriptor), sizes, starts))
            if sum(map(len, contents)) < sum(sizes):
                raise self._changed(os.fstat(descriptor))
        finally:
            os.close(descriptor)
        return contents

    def read(self, descriptor: int, start: int, size: int) -> bytes:
        """Return exactly `size` bytes from `start` on."""
        # The bounds come first: a damaged index could ask for more than memory holds.
        inside = start >= 0 and start + size <= self.size
        content = os.pread(descriptor, size, start) if inside else b""
        if len(content) < size:
            raise self.error(
                f"its index promises {size} bytes at offset {start}, but the file has "
                f"{self.size} bytes. It is truncated or damaged."
            )
        return content

    def error(self, problem: str) -> DataError:
        """Return an error that names the dataset and this file."""
        return DataError(problem, dataset=self.dataset, file=self.name)

    def _open(self) -> int:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError as error:
            raise self._gone(error) from None
        if _stamp(status := os.fstat(descriptor)) != self.stamp:
            os.close(descriptor)
            raise self._changed(status)
        return descriptor

    def _gone(self, error: OSError) -> DataError:
        problem = f"the file has gone ({error.strerror}) {_TOO_LATE}"
        return MissingFileError(problem, dataset=self.dataset, file=self.name)

    def _changed(self, status: os.stat_result) -> DataError:
        if status.st_size >= self.size:
            return self.error(f"the file was replaced or modified {_TOO_LATE}")
        sizes = f"{status.st_size} of {self.size} bytes are left"
        return self.error(f"the file was truncated or replaced ({sizes}) {_TOO_LATE}")


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
