"""Reading one key's frames: straight from the file where its layout is plain, else by h5py.

h5py costs about 15 µs a slice, which is more than copying a short sequence. So it is asked once
where the bytes lie, and a batch is then one NumPy gather from the mapped file.
"""

import array
import math
import os
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from toolkit.datasets._errors import DataError
from toolkit.datasets._hdf._handles import DataFile, Handle
from toolkit.datasets._spec import Array, Indices, Spec

if TYPE_CHECKING:
    import h5py

# From this size on, a call per sequence costs less than the padding that a gather drags along.
_LONG_BYTES = 8192
# Listing more chunks than this takes seconds, so it waits for the first read.
_CHUNKS_LISTED_AT_OPEN = 1_000_000


class Storage:
    """One key's frames in one file, end to end. This class reads any layout, through h5py."""

    def __init__(self, stored: "h5py.Dataset", name: str, spec: Spec) -> None:
        self.name = name
        self.dtype = spec.dtype
        self.frames: int = stored.shape[0]
        self.frame_shape: tuple[int, ...] = stored.shape[1:]
        self.frame_bytes = math.prod(self.frame_shape) * self.dtype.itemsize
        self.blank = "" if self.dtype.hasobject else self.dtype.type(0)

    def is_short(self, length: int) -> bool:
        """Whether rows of `length` frames are best fetched all at once."""
        return 0 < length * self.frame_bytes < _LONG_BYTES

    def blank_rows(self, shape: tuple[int, ...]) -> Array:
        return np.full(shape, "", object) if self.dtype.hasobject else np.zeros(shape, self.dtype)

    def read_into(self, handle: Handle, start: int, out: Array) -> None:
        """Fill `out`, which is contiguous and not empty, with the frames from `start` on."""
        frames = handle.array(self.name)[start : start + len(out)]
        if self.dtype.hasobject:
            out.reshape(-1)[:] = [text.decode() for text in frames.ravel().tolist()]
        else:
            out[...] = frames

    def gather(self, handle: Handle, starts: Indices, lengths: Indices, longest: int) -> Array:
        """Return several sequences as rows of `longest` frames, padded with `blank`."""
        values = np.empty((len(starts), longest, *self.frame_shape), self.dtype)
        for row, start, length in zip(values, starts.tolist(), lengths.tolist(), strict=True):
            if length and self.frame_bytes:
                self.read_into(handle, start, row[:length])
            row[length:] = self.blank
        return values


class Contiguous(Storage):
    """Frames that lie in one piece, from the byte `offset` on."""

    def __init__(self, stored: "h5py.Dataset", name: str, spec: Spec, offset: int) -> None:
        super().__init__(stored, name, spec)
        self.offset = offset

    def read_into(self, handle: Handle, start: int, out: Array) -> None:
        at = self.offset + start * self.frame_bytes
        done = os.preadv(handle.descriptor, [out.data], at)
        while done < out.nbytes:  # One call stops at 2 GB.
            rest = out.reshape(-1).view(np.uint8)[done:]
            more = os.preadv(handle.descriptor, [rest.data], at + done)
            if not more:
                raise OSError("the file ends early")
            done += more

    def gather(self, handle: Handle, starts: Indices, lengths: Indices, longest: int) -> Array:
        windows = self.frames - longest + 1
        if not self.is_short(longest) or starts.max() >= windows:
            return super().gather(handle, starts, lengths, longest)
        # Every run of `longest` frames is one element of this array, so each row is one copy.
        runs = _elements(handle, longest * self.frame_bytes, windows, self.offset, self.frame_bytes)
        values = runs[starts].view(self.dtype).reshape(len(starts), longest, *self.frame_shape)
        return _clear_padding(values, lengths)


class Chunked(Storage):
    """Frames cut into uncompressed chunks: bands of `rows` frames, each split into columns."""

    def __init__(self, stored: "h5py.Dataset", name: str, spec: Spec, file: DataFile) -> None:
        super().__init__(stored, name, spec)
        self.file = file
        self.rows: int = stored.chunks[0]
        self.piece_bytes = math.prod(stored.chunks[1:]) * self.dtype.itemsize
        self.columns = -(-self.frame_bytes // self.piece_bytes)
        self.bands = -(-self.frames // self.rows)
        if self.bands * self.columns <= _CHUNKS_LISTED_AT_OPEN:
            self.table = self._list_chunks(stored)

    @cached_property
    def table(self) -> Indices | None:
        """Each chunk's place in the file, by band and column; None if any is amiss."""
        with self.file.open() as h5:
            return self._list_chunks(h5[self.name])

    def read_into(self, handle: Handle, start: int, out: Array) -> None:
        if self.table is None:
            return super().read_into(handle, start, out)
        chunk_bytes = self.rows * self.piece_bytes
        if chunk_bytes * self.columns > out.nbytes + _LONG_BYTES * self.columns * 2:
            out[...] = self._pick(handle, self.table, np.arange(start, start + len(out)))
            return
        # The chunks are small beside the sequence: copy them whole, then sort their pieces.
        band, skip = divmod(start, self.rows)
        places = self.table[band : (start + len(out) - 1) // self.rows + 1]
        chunks = self._anywhere(handle, chunk_bytes)[places]
        pieces = chunks.view(f"V{self.piece_bytes}").reshape(-1, self.columns, self.rows)
        by_frame = pieces.transpose(0, 2, 1).reshape(-1, self.columns)[skip : skip + len(out)]
        out[...] = self._join(np.ascontiguousarray(by_frame))

    def gather(self, handle: Handle, starts: Indices, lengths: Indices, longest: int) -> Array:
        if self.table is None or not self.is_short(longest):
            return super().gather(handle, starts, lengths, longest)
        frames = starts[:, None] + np.arange(longest)
        if starts.max() + longest > self.frames:
            np.minimum(frames, self.frames - 1, out=frames)
        values = self._pick(handle, self.table, frames.ravel())
        return _clear_padding(values.reshape(len(starts), longest, *self.frame_shape), lengths)

    def _pick(self, handle: Handle, table: Indices, frames: Indices) -> Array:
        """Fetch any frames, piece by piece."""
        bands = frames // self.rows
        within = (frames - bands * self.rows) * self.piece_bytes
        places = table.take(bands, axis=0) + within[:, None]
        return self._join(self._anywhere(handle, self.piece_bytes)[places])

    def _anywhere(self, handle: Handle, size: int) -> Array:
        """Return the file as an array whose element `i` is the `size` bytes from byte `i` on."""
        return _elements(handle, size, self.file.stamp.size - size + 1, 0, 1)

    def _join(self, pieces: Array) -> Array:
        """Turn (frames, columns) pieces into frames. The last column may be partly unused."""
        used = pieces.view(self.dtype)[:, : self.frame_bytes // self.dtype.itemsize]
        return np.ascontiguousarray(used).reshape(len(pieces), *self.frame_shape)

    def _list_chunks(self, stored: "h5py.Dataset") -> Indices | None:
        # HDF5 visits the chunks that were written, in row-major order.
        places = array.array("q")
        add = places.append
        stored.id.chunk_iter(lambda chunk: add(chunk[2]))
        table = np.array(places, np.int64)
        last_place = self.file.stamp.size - self.rows * self.piece_bytes
        if len(table) != self.bands * self.columns or table.max() > last_place:
            return None
        return table.reshape(self.bands, self.columns)


def choose_storage(h5: "h5py.File", name: str, spec: Spec, file: DataFile) -> Storage:
    """Return the fastest reader that is sure to give the bytes that h5py would."""
    stored = h5[name]
    if _holds_plain_bytes(h5, stored, spec):
        if stored.chunks is not None:
            if _has_plain_chunks(stored):
                return Chunked(stored, name, spec, file)
        elif (offset := stored.id.get_offset()) and offset + stored.nbytes <= file.stamp.size:
            return Contiguous(stored, name, spec, offset)
    return Storage(stored, name, spec)


def _holds_plain_bytes(h5: "h5py.File", stored: "h5py.Dataset", spec: Spec) -> bool:
    """Whether the values lie in this very file, unfiltered, as NumPy keeps them in memory."""
    import h5py

    if spec.dtype.hasobject or not stored.size or h5.userblock_size:
        return False
    creation = stored.id.get_create_plist()
    return (
        creation.get_layout() in (h5py.h5d.CONTIGUOUS, h5py.h5d.CHUNKED)
        and not creation.get_nfilters()
        and not creation.get_external_count()
        and stored.id.fileno == h5.id.fileno
        and stored.id.get_type() == h5py.h5t.py_create(spec.dtype, logical=True)
    )


def _has_plain_chunks(stored: "h5py.Dataset") -> bool:
    # If only a later axis is unlimited, newer files list their chunks along that one.
    return (
        hasattr(stored.id, "chunk_iter")
        and stored.chunks[2:] == stored.shape[2:]
        and (stored.maxshape[0] is None or None not in stored.maxshape)
    )


def _elements(handle: Handle, size: int, count: int, offset: int, stride: int) -> Array:
    """View the file as overlapping elements of `size` bytes. Index it; `take` would copy it all."""
    try:
        return np.ndarray(count, f"V{size}", handle.mapped, offset, (stride,))
    except (TypeError, ValueError):
        raise DataError("the file was truncated while it was being read.") from None


def _clear_padding(values: Array, lengths: Indices) -> Array:
    """Zero what a gather took from the sequences that follow."""
    shortest, longest = int(lengths.min()), values.shape[1]
    if shortest < longest:
        values[:, shortest:][np.arange(shortest, longest) >= lengths[:, None]] = 0
    return values
