"""A place for text that cannot be read at an offset where it is stored, such as gzip."""

import os
import tempfile
import weakref
from typing import IO

from toolkit._errors import add_note

_IN_MEMORY_BYTES = 1 << 20


class Spool:
    """Bytes that are written once, then read anywhere, also after a fork.

    A small amount stays in memory and costs no descriptor. More goes to a file without a name,
    which nothing has to clean up, however the process ends.
    """

    def __init__(self) -> None:
        self.size = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, block: bytes) -> None:
        """Add bytes at the end."""
        self.size += len(block)
        self._memory += block
        if self.size <= _IN_MEMORY_BYTES:
            return
        try:
            if self._file is None:
                # Unbuffered, or closing it on a full disk would fail a second time.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while self._memory:
                del self._memory[: self._file.write(self._memory)]
        except OSError as error:
            add_note(
                error,
                f"While unpacking a corpus into {tempfile.tempdir or 'a temporary file'}. "
                "Set TMPDIR to a folder with room for it, or unpack the corpus yourself.",
            )
            raise

    def read(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """Return several ranges."""
        spans = zip(starts, sizes, strict=True)
        if self._file is None:
            return [bytes(self._memory[start : start + size]) for start, size in spans]
        descriptor = self._file.fileno()
        return [os.pread(descriptor, size, start) for start, size in spans]
