"""Holding frames on disk until their count is known.

A contiguous array, which is the fastest to read, needs its size up front. The spools are
nameless files, so a process that is killed leaves none behind.
"""

import io
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from toolkit.datasets._base._spec import Array

if TYPE_CHECKING:
    import h5py

_BLOCK_BYTES = 1 << 24
_TEXT_BLOCK_BYTES = 1 << 20


class Spool:
    """Frames of numbers, in the order of arrival."""

    def __init__(self, folder: Path, dtype: np.dtype[Any], frame_shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.frame_shape = frame_shape
        self.frames = 0
        unbuffered = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._file = io.BufferedRandom(unbuffered, 1 << 18)

    def append(self, encoded: bytes, frames: int) -> None:
        self._file.write(encoded)
        self.frames += frames

    def store(self, h5: "h5py.File", name: str) -> None:
        stored = h5.create_dataset(name, (self.frames, *self.frame_shape), self.dtype)
        if not stored.size:
            return
        frame_bytes = math.prod(self.frame_shape) * self.dtype.itemsize
        step = max(_BLOCK_BYTES // frame_bytes, 1)
        # Last block first: the spool shrinks as the file grows, so the data is on disk once.
        for start in reversed(range(0, self.frames, step)):
            self._file.seek(start * frame_bytes)
            block = np.frombuffer(self._file.read(), self.dtype).reshape(-1, *self.frame_shape)
            stored[start : start + len(block)] = block
            self._file.truncate(start * frame_bytes)

    def close(self) -> None:
        # Closing the buffer would flush it, which fails again on a disk that is full.
        self._file.raw.close()


class TextSpool(Spool):
    """Frames of text, as UTF-8 with a NUL after each string."""

    def store(self, h5: "h5py.File", name: str, width: int | None = None) -> None:
        """Write the text with variable length, or in `width` bytes each."""
        import h5py

        dtype = h5py.string_dtype(length=width)
        stored = h5.create_dataset(name, (self.frames, *self.frame_shape), dtype)
        start = 0
        for block in self._blocks(dtype) if stored.size else ():
            stored[start : start + len(block)] = block
            start += len(block)

    def _blocks(self, dtype: np.dtype[Any]) -> Iterator[Array]:
        per_frame = math.prod(self.frame_shape)
        self._file.seek(0)
        texts: list[bytes] = []
        rest = b""
        while data := self._file.read(_TEXT_BLOCK_BYTES):
            *finished, rest = (rest + data).split(b"\0")
            texts += finished
            if whole := len(texts) - len(texts) % per_frame:
                yield np.array(texts[:whole], dtype).reshape(-1, *self.frame_shape)
                del texts[:whole]
