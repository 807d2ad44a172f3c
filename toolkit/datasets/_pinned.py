"""A file that must stay as it was when its index was read."""

import contextlib
import os
from collections.abc import Iterator

from toolkit.datasets._errors import DataError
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
        with open_file(self.path, dataset=self.dataset, buffering=0) as file:
            self._compare(os.fstat(file.fileno()))
            yield file.fileno()

    def check(self) -> None:
        """Raise a `DataError` if the file has changed."""
        with self.opened():
            pass

    def read(self, descriptor: int, start: int, size: int) -> bytes:
        """Return exactly `size` bytes from `start` on."""
        # The bounds come first: a damaged index could ask for more than memory holds.
        inside = start >= 0 and start + size <= self.size
        content = os.pread(descriptor, size, start) if inside else b""
        if len(content) < size:
            self._compare(os.fstat(descriptor))
            raise self.error(
                f"its index promises {size} bytes at offset {start}, but the file has "
                f"{self.size} bytes. It is truncated or damaged."
            )
        return content

    def error(self, problem: str) -> DataError:
        """Return an error that names the dataset and this file."""
        return DataError(problem, dataset=self.dataset, file=self.path)

    def _compare(self, status: os.stat_result) -> None:
        if _identity(status) != self._identity:
            how = "truncated" if status.st_size < self.size else "changed or replaced"
            raise self.error(
                f"the file was {how} after the dataset was opened (it had {self.size} bytes, "
                f"and has {status.st_size}). Build the dataset again."
            )


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
