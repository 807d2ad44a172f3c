"""A file that must stay as it was when its index was read."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from toolkit.datasets._errors import DataError, MissingFileError
from toolkit.datasets._files import FilePath, open_file


class PinnedFile:
    """Holds no descriptor between reads, so it can be pickled and forked, and there can be many."""

    __slots__ = ("_identity", "dataset", "path", "size")

    def __init__(self, path: FilePath, *, dataset: str) -> None:
        with open_file(path, dataset=dataset) as file:
            status = os.fstat(file.fileno())
        self.path = os.path.abspath(path)
        self.dataset = dataset
        self.size = status.st_size
        self._identity = _identity(status)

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
        os.close(self._open())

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
        return DataError(problem, dataset=self.dataset, file=self.path)

    def _open(self) -> int:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            problem = "the file was removed after the dataset was opened."
            raise MissingFileError(problem, dataset=self.dataset, file=self.path) from None
        if _identity(status := os.fstat(descriptor)) != self._identity:
            os.close(descriptor)
            raise self._changed(status)
        return descriptor

    def _changed(self, status: os.stat_result) -> DataError:
        how = "truncated" if status.st_size < self.size else "changed or replaced"
        return self.error(
            f"the file was {how} after the dataset was opened (it had {self.size} bytes, "
            f"and has {status.st_size}). Build the dataset again."
        )


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
